"""Too many, too large and stalled clients. Memory stays bounded and others are served."""

import asyncio
import itertools
import multiprocessing
import resource
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from advantaged import engine
from advantaged.client import GAE, Client, Rollout
from tests.support import raw
from tests.support.problems import plain_rollout
from tests.support.reference import assert_same
from tests.support.servers import MIB, Server, wait_until
from tests.support.streams import parts

STREAM = "/advantaged.v1.AdvantageService/ComputeStream"
NO_PROXY = "grpc.enable_http_proxy", 0
SMALL = plain_rollout(128, 8)
EXPECTED = engine.compute(SMALL, GAE())


@contextmanager
def bystander(server):
    """A well-behaved client and a health probe, which must be served all along."""
    stop, calls, probes = threading.Event(), [], []

    def watch():
        with Client(server.address, actor="bystander") as client, server.channel() as channel:
            health = health_pb2_grpc.HealthStub(channel)
            while not stop.wait(0.05):
                began = time.monotonic()
                status = health.Check(health_pb2.HealthCheckRequest(), timeout=30)
                assert status.status == status.SERVING
                probes.append(time.monotonic() - began)
                assert_same(client.compute(SMALL, GAE()), EXPECTED)
                calls.append(time.monotonic() - began - probes[-1])

    with ThreadPoolExecutor() as pool:
        watcher = pool.submit(watch)
        try:
            yield
        finally:
            stop.set()
        watcher.result()
    assert "bystander" not in server.log(), "it was refused"
    assert "ending all connections" not in server.log()
    print(
        f"\nserver peak {server.peak_mib():.0f} MiB; slowest of {len(calls)} health checks "
        f"{max(probes):.2f} s, slowest call beside them {max(calls):.2f} s"
    )


def in_processes(function, *arguments, count):
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool:
        return [
            future.result() for future in [pool.submit(function, *arguments) for _ in range(count)]
        ]


def chatty_actors(address, count, seconds):
    def act(number):
        time.sleep(number / count)
        with Client(address) as client:
            for _ in range(seconds):
                assert_same(client.compute(SMALL, GAE()), EXPECTED)
                time.sleep(1)

    with ThreadPoolExecutor(count) as pool:
        list(pool.map(act, range(count)))


def test_a_thousand_actors_on_their_own_connections(request):
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    seconds = 60 if request.config.getoption("--full") else 12
    with Server() as server:
        with bystander(server), ThreadPoolExecutor() as pool:
            crowd = pool.submit(in_processes, chatty_actors, server.address, 125, seconds, count=8)
            wait_until(lambda: time.sleep(0.3) or server.metric("process_open_fds") > 1000, 60)
            crowd.result()
        assert server.metric("advantaged_errors_total") == 0
        assert server.peak_mib() < 500


def greedy_actors(address, count):
    rollout = plain_rollout(2048, 4096)  # 64 MiB of rewards and values.
    expected = engine.compute(rollout, GAE()).moments

    def act(_):
        with Client(address) as client:
            moments = client.compute(rollout, GAE()).moments
        assert moments.m2 == pytest.approx(expected.m2, rel=1e-6)

    with ThreadPoolExecutor(count) as pool:
        list(pool.map(act, range(count)))


def messages_of(length, width, message_bytes=4 * MIB - 32):
    request = raw.request(plain_rollout(length, width), GAE()).SerializeToString()
    return [request] if len(request) <= message_bytes else list(parts(request, message_bytes))


def stall(stack, server, count, width):
    """Open streams that send without end and never read."""
    messages = messages_of(1024, width)
    for _ in range(count):
        call = stack.enter_context(server.channel()).stream_stream(STREAM)
        stack.callback(call(itertools.chain.from_iterable([messages] * 100)).cancel)


@pytest.mark.parametrize("width", [128, 400, 3400], ids=["1 MiB", "3.5 MiB", "30 MiB"])
def test_50_clients_that_never_read_and_40_with_64_mib_each(width):
    with Server() as server, ExitStack() as stack:
        with bystander(server):
            stall(stack, server, 50, width)
            wait_until(lambda: server.metric("advantaged_buffered_bytes") > 100e6)
            in_processes(greedy_actors, server.address, 20, count=2)
        assert server.peak_mib() < 1536
        stack.close()
        wait_until(lambda: server.metric("advantaged_buffered_bytes") == 0)


def send_32_mb_at_once(address, count, message_bytes):
    """The status with which each stream ended."""
    messages = messages_of(1024, 3480, message_bytes)
    options = [
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.max_receive_message_length", -1),
        NO_PROXY,
    ]

    async def act(all_open):
        async with grpc.aio.insecure_channel(address, options) as channel:
            call = channel.stream_stream(STREAM)()
            await call.initial_metadata()
            await all_open.wait()
            with suppress(grpc.RpcError, asyncio.InvalidStateError):
                for message in messages:
                    await call.write(message)
                await call.done_writing()
                assert len(await call.read()) > 32e6
            return (await call.code()).name

    async def act_together():
        all_open = asyncio.Barrier(count)
        return await asyncio.gather(*(act(all_open) for _ in range(count)))

    return asyncio.run(act_together())


@pytest.mark.parametrize(
    ("message_bytes", "expected"),
    [(4 * MIB - 32, "OK"), (32 * MIB, "RESOURCE_EXHAUSTED")],
    ids=["in the largest parts", "as one message"],
)
def test_150_streams_that_each_send_32_mb_at_once(message_bytes, expected):
    with Server() as server:
        with bystander(server):
            [codes] = in_processes(send_32_mb_at_once, server.address, 150, message_bytes, count=1)
        print(Counter(codes))
        # grpc.aio reports INTERNAL in place of the status if a write meets the end of its call.
        assert set(codes) - {"INTERNAL", "UNAVAILABLE"} == {expected}
        if expected == "OK":  # So the server's own count shows that the rest were told "busy".
            busy = server.metric("advantaged_errors_total", reason="busy")
            assert busy >= len(codes) - codes.count("OK") > 0
        assert server.metric("advantaged_errors_total", reason="internal") == 0
        assert server.peak_mib() < 1536


def actors_with_one_long_episode(address, count):
    rollout = plain_rollout(4_000_000, 1, ends=0)  # 32 MB that cannot be split.

    def act(_):
        with Client(address, timeout=600) as client:
            assert client.compute(rollout, GAE()).moments.count == 4_000_000

    with ThreadPoolExecutor(count) as pool:
        list(pool.map(act, range(count)))


def test_actors_that_each_send_32_mb_at_once_are_all_answered(request):
    count = 150 if request.config.getoption("--full") else 20
    with Server() as server:
        with bystander(server):
            in_processes(actors_with_one_long_episode, server.address, count, count=1)
        assert server.peak_mib() < 1536


def test_thousands_of_idle_streams_hold_up_nobody():
    async def scene(server):
        async with grpc.aio.insecure_channel(server.address, [NO_PROXY]) as channel:
            idle = [channel.stream_stream(STREAM)() for _ in range(4000)]
            await asyncio.gather(*(call.initial_metadata() for call in idle))
            began = time.monotonic()
            server.stub().Compute(raw.request(SMALL, GAE()), timeout=1)
            print(f"\na call beside them took {time.monotonic() - began:.3f} s")

    with Server() as server:
        asyncio.run(scene(server))


@pytest.mark.parametrize("length", [1, 128])
@pytest.mark.parametrize(("width", "dtype"), [(32_768, "float32"), (8_192, "float64")])
def test_a_stream_as_wide_as_a_gpu_simulator_works_at_default_settings(width, dtype, length):
    ones = np.ones((length, width), dtype)
    chunk = Rollout(rewards=ones, values=0 * ones, last_values=0.0)
    with Server() as server, Client(server.address) as client:
        with client.stream(GAE(), batch_shape=(width,)) as stream:
            early = [r.advantages[:, -1] for _ in range(1536 // length) for r in stream.push(chunk)]
            late = [result.advantages[:, -1] for result in stream.flush()]
        print(f"\nserver peak {server.peak_mib():.0f} MiB")
        assert server.metric("advantaged_errors_total") == 0
    decay = 0.99 * 0.95
    expected = (1 - decay ** np.arange(1536, 0, -1)) / (1 - decay)
    np.testing.assert_allclose(np.concatenate(early + late), expected, rtol=1e-5)
