"""A continuing rollout equals the uncut one."""

import asyncio
import re
import time
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from advantaged import engine
from advantaged.client import (
    GAE,
    GRPO,
    TD,
    AdvantagedError,
    AsyncClient,
    Client,
    InvalidRolloutError,
    MonteCarlo,
    NStep,
    Result,
    Rollout,
    TooLargeError,
    TotalReward,
    VTrace,
)
from advantaged.engine.continuation import Continuation, Position
from advantaged.model.chunks import ChunkChecks
from tests.support.problems import STREAMING, plain_rollout, problems, rows
from tests.support.reference import assert_same, columns, episodes, reference
from tests.support.servers import Server, wait_until


@st.composite
def chunked(draw):
    rollout, estimator = draw(problems(STREAMING, max_length=40, constant_in_time=True))
    shape, axis = rollout.rewards.shape, rollout.time_axis
    cuts = sorted(draw(st.lists(st.integers(0, shape[axis]), max_size=12)))
    spans = list(pairwise([0, *cuts, shape[axis]]))
    return rollout, estimator, shape[:axis] + shape[axis + 1 :], spans


@settings(max_examples=400)
@given(chunked())
def test_any_chunking_equals_the_uncut_result(client, problem):
    rollout, estimator, batch_shape, spans = problem
    with client.stream(estimator, batch_shape=batch_shape) as stream:
        results = [r for span in spans for r in stream.push(rows(rollout, *span, last_values=None))]
        results += stream.flush(rollout.last_values)
    assert [r.mask.shape[rollout.time_axis] for r in results] == [b - a for a, b in spans]
    assert all(r.moments.count == r.mask.sum() for r in results)
    assert_same(Result.concat(results), reference(rollout, estimator))


@settings(max_examples=40)
@given(chunked())
def test_the_async_stream_does_too(server, problem):
    rollout, estimator, batch_shape, spans = problem

    async def run():
        async with (
            AsyncClient(server.address) as client,
            client.stream(estimator, batch_shape=batch_shape) as stream,
        ):
            results = [r for span in spans for r in await stream.push(rows(rollout, *span))]
            return results + await stream.flush()

    assert_same(Result.concat(asyncio.run(run())), reference(rollout, estimator))


@settings(max_examples=400)
@given(chunked(), st.integers(1, 6))
def test_a_chunk_is_released_when_it_is_ready_and_no_sooner(problem, lookahead):
    rollout, estimator, batch_shape, spans = problem
    # With next_values, a truncated step need not wait for its filler row as the reference's does.
    assume(rollout.next_values is None or rollout.autoreset != "next_step")
    continuation = Continuation(ChunkChecks(estimator, batch_shape, lookahead), Position(), 1 << 30)
    held_bytes = 0
    for number, (start, stop) in enumerate(spans, 1):
        continuation.add(rows(rollout, start, stop))
        released = len(continuation.released)
        so_far = rows(rollout, 0, stop)
        running = [
            episode.rows[-lookahead:][0]
            for index, column in columns(so_far)
            for episode in episodes(so_far, index, column)
            if episode.bootstrap == ("last_values", None)
        ]
        ready = sum(end <= min(running, default=stop) for _, end in spans[:number])
        assert released <= ready
        if released == ready:
            held_bytes = max(held_bytes, continuation.nbytes)
        assert released == ready or continuation.nbytes < 5 * held_bytes


def test_default_lookahead_loses_nothing_that_float32_can_hold(client):
    rollout = plain_rollout(3000, 4, ends=0)
    with client.stream(GAE(), batch_shape=(4,)) as stream:
        results = []
        for t in range(3000):
            results += stream.step(rewards=rollout.rewards[t], values=rollout.values[t])
        early = len(results)
        results += stream.flush(rollout.last_values)
    assert early > 0
    assert_same(Result.concat(results), engine.compute(rollout, GAE()), 1e-6)


@pytest.mark.parametrize(
    "estimator", [VTrace(c_clip=0), VTrace(c_clip=1e-4), GAE(lam=0), NStep(n=3), MonteCarlo(0.01)]
)
def test_a_short_default_lookahead_is_long_enough(estimator):
    rollout = plain_rollout(40, 2, ends=0)
    rollout.log_ratios = 0.1 * rollout.values
    continuation = Continuation(ChunkChecks(estimator, (2,), None), Position(), 1 << 30)
    for t in range(40):
        continuation.add(rows(rollout, t, t + 1))
    early = [release.estimate.advantages[0] for release in continuation.released]
    assert len(early) > 30
    expected = engine.compute(rollout, estimator).advantages[: len(early)]
    np.testing.assert_allclose(early, expected, atol=2e-6)


def test_a_stream_that_is_dropped_lets_go_of_the_server(client, server):
    stream = client.stream(GAE(), batch_shape=(2,))
    stream.push(plain_rollout(3, 2, ends=0))
    wait_until(lambda: server.metric("advantaged_buffered_bytes"))
    del stream
    wait_until(lambda: server.metric("advantaged_buffered_bytes") == 0)


def test_time_away_from_a_stream_does_not_count_against_the_server():
    with Server("--max-streams=1") as server, Client(server.address, timeout=1) as client:
        chunk = plain_rollout(3, 2)
        with client.stream(GAE(), batch_shape=(2,)) as stream:
            with client.stream(GAE(), batch_shape=(2,)) as occupant:
                occupant.push(chunk)
                occupant.flush()
                pushed = 0
                while server.metric("advantaged_errors_total", reason="busy") < 2:
                    pushed += 1 - len(stream.push(chunk))
            time.sleep(1.2)
            assert len(stream.flush()) == pushed


def test_filler_rows_are_tracked_across_a_flush_and_a_restart():
    fields = {"values": [10.0], "truncated": [1], "rewards": [1.0]}
    with Server() as server, Client(server.address) as client:
        with client.stream(TD(1), batch_shape=(1,)) as stream:
            stream.step(**fields, autoreset="next_step", starts_with_reset=False)
            [first] = stream.flush([50.0])
            server.stop()
            server.start()
            results = stream.step(**fields) + stream.step(**fields) + stream.flush([20.0])
        assert [r.returns.item() for r in (first, *results)] == [51, 0, 21]


def test_no_credit_crosses_a_flush(client):
    rewards, values = np.ones(2), np.ones(2)
    with client.stream(MonteCarlo(1), batch_shape=()) as stream:
        stream.push(Rollout(rewards=rewards, values=values, last_values=np.nan))
        stream.push(Rollout(rewards=rewards, values=values, last_values=10))
        rewards[:] = values[:] = 100
        assert [r.returns.tolist() for r in stream.flush()] == [[14, 13], [12, 11]]
        assert stream.flush() == []
        stream.push(Rollout(rewards=rewards, values=values))
        assert stream.flush(0)[0].returns.tolist() == [200, 100]


GOOD = plain_rollout(3, 2, ends=0)
NEXT_STEP = replace(GOOD, autoreset="next_step", starts_with_reset=False)


@pytest.mark.parametrize(
    ("good", "changes", "message"),
    [
        (GOOD, {"rewards": [[0, 0], [0, np.nan], [0, 0]]}, r"chunk 2: rewards\[1, 1\] is nan"),
        (GOOD, {"truncated": [[0, 0], [0, 0], [1, 0]]}, r"chunk 2: final_values\[2, 0\]"),
        (NEXT_STEP, {"starts_with_reset": [0, 1]}, r"chunk 2: starts_with_reset\[1\] contradicts"),
    ],
)
def test_a_bad_chunk_is_named_and_final(client, good, changes, message):
    with client.stream(GAE(), batch_shape=(2,)) as stream:
        with pytest.raises(InvalidRolloutError, match=message):
            for chunk in (good, good, replace(good, **changes), good):
                stream.push(chunk)
            stream.flush()
        with pytest.raises(InvalidRolloutError, match=message):
            stream.push(good)


def test_a_step_with_an_unknown_field_is_refused(client):
    with pytest.raises(InvalidRolloutError, match="dones is not a field"):
        client.stream(GAE(), batch_shape=()).step(rewards=1, values=0, dones=0)


def test_leaving_with_chunks_unanswered_raises(client, server):
    refusal = pytest.raises(AdvantagedError, match="1 chunks unanswered")
    with refusal, client.stream(GAE(), batch_shape=(2,)) as stream:
        stream.push(GOOD)
    wait_until(lambda: server.metric("advantaged_buffered_bytes") == 0)


@pytest.mark.parametrize(
    ("estimator", "settings", "field"),
    [
        (TotalReward(), {}, "estimator"),
        (GRPO(), {}, "estimator"),
        (NStep(n=2), {"lookahead": 0}, "lookahead"),
        (GAE(), {"batch_shape": (2.5,)}, "batch_shape"),
        (GAE(gamma=np.full((3, 1), 0.9)), {}, "gamma"),
    ],
)
def test_settings_that_cannot_stream_are_refused(client, estimator, settings, field):
    with pytest.raises(InvalidRolloutError) as caught:
        client.stream(estimator, **{"batch_shape": (2,)} | settings).push(GOOD)
    assert caught.value.field == field


def test_outgrowing_the_buffer_names_the_trajectory():
    ends = np.ones((50, 2, 3), bool)
    ends[:, 1, 2] = False
    chunk = Rollout(rewards=np.ones(ends.shape), terminated=ends, autoreset="same_step")
    with Server("--max-stream-buffer-bytes=50000") as server, Client(server.address) as client:
        refusal = pytest.raises(TooLargeError, match=r"trajectory\[1, 2\] .* 50000 .*flush")
        with refusal, client.stream(MonteCarlo(1), batch_shape=(2, 3)) as stream:
            for _ in range(100):
                stream.push(chunk)


def test_a_stream_that_is_too_wide_is_told_its_width_and_a_lookahead_that_works():
    chunk = plain_rollout(10, 1000, ends=0)
    with Server("--max-stream-buffer-bytes=1000000") as server, Client(server.address) as client:

        def push_all(lookahead):
            with client.stream(GAE(), batch_shape=(1000,), lookahead=lookahead) as stream:
                return [r for _ in range(60) for r in stream.push(chunk)] + stream.flush()

        with pytest.raises(TooLargeError, match="batch_shape is 1000 trajectories wide") as caught:
            push_all(None)
        assert len(push_all(int(re.search(r"lookahead=(\d+)", str(caught.value))[1]))) == 60
