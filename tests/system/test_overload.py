"""Too many, too large and stalled clients. Memory stays bounded and others are served."""

import itertools
import multiprocessing
import resource
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from advantaged import engine
from advantaged.client import GAE, Client
from advantaged.v1 import advantage_pb2 as pb
from tests.support import raw
from tests.support.problems import plain_rollout
from tests.support.reference import assert_same
from tests.support.servers import Server, wait_until

SMALL = plain_rollout(128, 8)
EXPECTED = engine.compute(SMALL, GAE())


@contextmanager
def bystander(server):
    """A well-behaved client and a health probe, which must be served all along."""
    stop, calls, probes = threading.Event(), [], []

    def watch():
        with Client(server.address) as client, server.channel() as channel:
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


def stall(stack, server, count, width):
    """Open streams that send without end and never read."""
    request = raw.request(plain_rollout(1024, width), GAE(), pb.ComputeStreamRequest)
    message = request.SerializeToString()
    for _ in range(count):
        channel = stack.enter_context(server.channel())
        call = channel.stream_stream("/advantaged.v1.AdvantageService/ComputeStream")
        stack.callback(call(itertools.repeat(message, 100)).cancel)


@pytest.mark.parametrize("width", [128, 800, 3400], ids=["1 MiB", "7 MiB", "30 MiB"])
def test_50_clients_that_never_read_and_40_with_64_mib_each(width):
    with Server() as server, ExitStack() as stack:
        with bystander(server):
            stall(stack, server, 50, width)
            wait_until(lambda: server.metric("advantaged_buffered_bytes") > 200e6)
            in_processes(greedy_actors, server.address, 20, count=2)
        assert server.peak_mib() < 1024
        stack.close()
        wait_until(lambda: server.metric("advantaged_buffered_bytes") == 0)


@pytest.mark.parametrize("unix", [False, True], ids=["TCP", "Unix socket"])
def test_stalled_clients_are_disconnected_when_others_need_the_memory(unix, tmp_path):
    flags = ["--unix-socket", tmp_path / "s"] if unix else []
    with Server("--max-buffer-bytes=20000000", *flags) as server, ExitStack() as stack:
        stall(stack, server, 3, 128)  # They fit, and leave no room for another large message.
        wait_until(lambda: server.metric("advantaged_buffered_bytes") > 16e6)
        with Client(server.address) as client:
            wait_until(
                lambda: (
                    client.compute(plain_rollout(200_000, 1), GAE())
                    and server.metric("advantaged_errors_total", reason="stalled")
                )
            )
            wait_until(lambda: server.metric("advantaged_buffered_bytes") < 16e6)
