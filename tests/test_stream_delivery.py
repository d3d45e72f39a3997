"""A stream's results do not depend on timing, and are not lost to a later error."""

import asyncio
import signal
import time
from dataclasses import replace

import numpy as np
import pytest

from advantaged import engine
from advantaged.client import (
    GAE,
    AdvantagedError,
    AsyncClient,
    Client,
    InvalidRolloutError,
    NonFiniteError,
    Result,
    Rollout,
)
from tests.support.problems import plain_rollout, rows
from tests.support.reference import assert_same
from tests.support.servers import Server, wait_until

RUNNING = plain_rollout(3, 2, ends=0)
FINISHED = replace(RUNNING, terminated=[[0, 0], [0, 0], [1, 1]])


@pytest.mark.parametrize("lookahead", [4, None])
def test_the_same_pushes_give_the_same_bits_whatever_the_timing(lookahead):
    rollout, rng = plain_rollout(1500, 4, ends=0.001), np.random.default_rng(0)

    def bits(before_push):
        results = []
        with client.stream(GAE(), batch_shape=4, lookahead=lookahead) as stream:
            for t in range(0, 1500, 5):
                before_push(t)
                results += stream.push(rows(rollout, t, t + 5))
            return Result.concat(results + stream.flush()).advantages.tobytes()

    def kill_twice(t):
        time.sleep(0.001)
        if t in (400, 1005):
            server.stop(signal.SIGKILL)
            server.start()

    with Server() as server, Client(server.address) as client:
        quick = bits(lambda t: None)
        assert bits(lambda t: time.sleep(rng.choice([0, 0, 0.004]))) == quick
        assert bits(kill_twice) == quick


def test_arrays_may_be_reused_before_the_server_has_seen_them():
    rollout = plain_rollout(40, 2)
    expected = engine.compute(rollout, GAE())
    with Server() as server, Client(server.address) as client:
        server.process.send_signal(signal.SIGSTOP)
        with client.stream(GAE(), batch_shape=2) as stream:
            assert stream.push(rollout) == []
            rollout.rewards[:] = rollout.values[:] = rollout.last_values[:] = 100
            rollout.terminated[:] = True
            server.process.send_signal(signal.SIGCONT)
            assert_same(*stream.flush(), expected)


def test_finished_episodes_before_a_nan_reach_the_caller(client):
    results = []
    refusal = pytest.raises(NonFiniteError, match="chunk 5")
    with refusal as caught, client.stream(GAE(), batch_shape=2) as stream:
        for chunk in [FINISHED] * 5 + [replace(FINISHED, rewards=np.full((3, 2), np.nan))]:
            results += stream.push(chunk)
        stream.flush()
    results += caught.value.results
    assert len(results) == 5
    assert_same(results[-1], engine.compute(FINISHED, GAE()))


@pytest.mark.parametrize("first_try", [None, [0, np.nan], [1, 2, 3]])
def test_a_flush_with_bad_last_values_can_be_tried_again(client, first_try):
    chunks = [FINISHED] * 5 + [replace(RUNNING, last_values=None)]
    with client.stream(GAE(), batch_shape=2) as stream:
        results = [result for chunk in chunks for result in stream.push(chunk)]
        with pytest.raises(InvalidRolloutError, match="last_values") as caught:
            stream.flush(first_try)
        results += [*caught.value.results, *stream.flush(RUNNING.last_values)]
    assert len(results) == 6
    assert_same(results[-1], engine.compute(RUNNING, GAE()))


@pytest.mark.parametrize(
    "bad",
    [plain_rollout(3, 5), Rollout(rewards=np.ones((3, 2))), None],
    ids=["shape", "values", "type"],
)
def test_a_chunk_that_is_refused_before_it_is_sent_leaves_the_stream_usable(client, bad):
    rollout = plain_rollout(6, 2, ends=0)
    with client.stream(GAE(), batch_shape=2) as stream:
        results = stream.push(rows(rollout, 0, 3))
        with pytest.raises(InvalidRolloutError, match="chunk 1"):
            stream.push(bad)
        results += stream.push(rows(rollout, 3, 6)) + stream.flush()
    assert_same(Result.concat(results), engine.compute(rollout, GAE()))


def test_a_refusal_that_leaves_the_block_carries_the_finished_results(client):
    results = []
    refusal = pytest.raises(InvalidRolloutError, match="chunk 5")
    with refusal as caught, client.stream(GAE(), batch_shape=2) as stream:
        for chunk in [FINISHED] * 5 + [plain_rollout(3, 5)]:
            results += stream.push(chunk)
    assert len([*results, *caught.value.results]) == 5


def test_an_outage_while_the_caller_is_away_costs_nothing():
    with Server() as server, Client(server.address, timeout=1) as client:
        server.stop(signal.SIGKILL)
        with client.stream(GAE(), batch_shape=2) as stream:
            stream.push(FINISHED)
            time.sleep(1.5)
            server.start()
            wait_until(lambda: server.metric("advantaged_steps_total"))
            time.sleep(0.3)
            assert len(stream.flush()) == 1


def test_a_cancelled_call_ends_the_stream():
    async def run(server):
        async with AsyncClient(server.address) as client:
            server.process.send_signal(signal.SIGSTOP)
            async with client.stream(GAE(), batch_shape=2) as stream:
                await stream.push(RUNNING)
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(stream.flush(), 0.05)
                server.process.send_signal(signal.SIGCONT)
                with pytest.raises(AdvantagedError, match="interrupted"):
                    await stream.push(RUNNING)

    with Server() as server:
        asyncio.run(run(server))
