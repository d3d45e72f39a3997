"""Futures, and many calls at once."""

import asyncio
import gc
import signal
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from queue import SimpleQueue

import numpy as np
import pytest

from advantaged import engine
from advantaged.client import GAE, AsyncClient, Client, InvalidRolloutError, NonFiniteError
from tests.support.problems import plain_rollout
from tests.support.reference import assert_same
from tests.support.servers import Server, wait_until

ROLLOUT = plain_rollout(16, 4)
EXPECTED = engine.compute(ROLLOUT, GAE())


def bits(result):
    return result.advantages.tobytes(), result.returns.tobytes(), result.moments


@pytest.fixture
def frozen():
    """A server that has stopped, and a client that was connected to it."""
    with Server() as server, Client(server.address) as client:
        client.compute(ROLLOUT, GAE())
        server.process.send_signal(signal.SIGSTOP)
        yield server, client
        server.process.send_signal(signal.SIGCONT)


def test_compute_submit_and_pipeline_give_the_same_bits(client):
    shapes = [(128, 8)] * 80 + [(37, 1), (512, 700), (128, 3), (300, 5)] * 3
    rollouts = [plain_rollout(*shape, seed=i) for i, shape in enumerate(shapes)]
    alone = [bits(client.compute(rollout, GAE())) for rollout in rollouts]
    assert [*map(bits, client.pipeline(rollouts, GAE()))] == alone
    futures = [client.submit(rollout, GAE()) for rollout in rollouts]
    assert [bits(future.result()) for future in futures] == alone


def test_submit_returns_at_once_with_its_own_copy(frozen):
    server, client = frozen
    rollout = plain_rollout(512, 700)
    expected = engine.compute(rollout, GAE(), normalize=True)
    future = client.submit(rollout, GAE(), normalize=True)
    rollout.rewards[:] = rollout.values[:] = rollout.last_values[:] = np.nan
    assert isinstance(future, Future) and not future.done()
    server.process.send_signal(signal.SIGCONT)
    assert_same(future.result(), expected)


def test_a_bad_rollout_costs_the_others_nothing(client):
    bad = replace(ROLLOUT, last_values=np.nan)
    futures = [client.submit(bad if i % 7 == 3 else ROLLOUT, GAE()) for i in range(100)]
    for i, future in enumerate(futures):
        if i % 7 == 3:
            assert isinstance(future.exception(), NonFiniteError)
        else:
            assert_same(future.result(), EXPECTED)
    with pytest.raises(InvalidRolloutError, match="values"):
        client.submit(replace(ROLLOUT, values=None), GAE())


def test_submit_blocks_over_64_mib_until_some_is_answered_or_cancelled(frozen):
    _, client = frozen
    rollout, futures = plain_rollout(1024, 1024), []  # It has 9 MiB.

    def submit_nine():
        for _ in range(9):
            futures.append(client.submit(rollout, GAE()))

    submitting = threading.Thread(target=submit_nine)
    submitting.start()
    wait_until(lambda: len(futures) == 8)
    submitting.join(0.3)
    assert len(futures) == 8
    assert futures[5].cancel()
    submitting.join()
    assert wait(futures, 0).done == {futures[5]}


def test_a_callback_may_call_the_client(frozen):
    server, client = frozen
    results = SimpleQueue()

    def call_again(future):
        results.put(client.compute(ROLLOUT, GAE()))
        results.put(client.submit(ROLLOUT, GAE()).result())

    client.submit(ROLLOUT, GAE()).add_done_callback(call_again)
    server.process.send_signal(signal.SIGCONT)
    for _ in range(2):
        assert_same(results.get(timeout=20), EXPECTED)


def test_futures_outlive_the_block_and_the_last_reference_to_their_client(server):
    with Client(server.address) as client:
        futures = [client.submit(ROLLOUT, GAE()) for _ in range(50)]
    futures.append(Client(server.address).submit(ROLLOUT, GAE()))
    gc.collect()
    for future in futures:
        assert_same(future.result(), EXPECTED)


def test_a_small_call_does_not_wait_for_a_large_one(client):
    large = client.submit(plain_rollout(2048, 8192), GAE())
    assert_same(client.compute(ROLLOUT, GAE()), EXPECTED)
    assert not large.done()
    assert large.result().moments.count == 2048 * 8192


def test_20_000_tasks_share_a_few_streams_and_far_fewer_messages():
    async def run(address):
        async with AsyncClient(address) as client:
            return await asyncio.gather(*(client.compute(ROLLOUT, GAE()) for _ in range(20_000)))

    with Server("--max-streams=8") as server:
        results = asyncio.run(run(server.address))
        assert server.metric("advantaged_errors_total") == 0
        assert server.metric("advantaged_request_duration_seconds_count") < 2000
    assert {result.advantages.tobytes() for result in results} == {results[0].advantages.tobytes()}
    assert_same(results[0], EXPECTED)


def test_200_threads_share_a_few_streams(server):
    rollouts = [plain_rollout(20 + i, 3, seed=i) for i in range(200)]
    together = threading.Barrier(200)

    def act(rollout):
        together.wait()
        return [client.compute(rollout, GAE()) for _ in range(5)][-1]

    before = server.metric("grpc_server_started_total")
    with Client(server.address) as client, ThreadPoolExecutor(200) as pool:
        for rollout, result in zip(rollouts, pool.map(act, rollouts), strict=True):
            assert_same(result, engine.compute(rollout, GAE()))
    assert server.metric("grpc_server_started_total") - before < 8
