"""Independent rollouts, several in flight."""

import asyncio
import threading
import time
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from advantaged import engine
from advantaged.client import GAE, AsyncClient, InvalidRolloutError
from tests.support.problems import KINDS, plain_rollout, random_estimator, random_rollout
from tests.support.reference import assert_same


def assert_all_right(results, rollouts, estimator):
    for result, rollout in zip(results, rollouts, strict=True):
        expected = engine.compute(rollout, estimator)
        assert_same(result, expected)
        assert result.advantages.dtype == expected.advantages.dtype
        assert result.moments.count == expected.moments.count
        assert result.moments.mean == pytest.approx(expected.moments.mean, rel=1e-4, abs=1e-4)


@settings(max_examples=60)
@given(st.sampled_from(KINDS), st.integers(0, 30), st.integers(0, 2**32))
def test_sharing_a_message_never_shows(client, kind, count, seed):
    rng = np.random.default_rng(seed)
    estimator = random_estimator(rng, kind, (1, 3))
    modes = rng.choice(["same_step", "next_step"], count, p=[0.8, 0.2])
    rollouts = [random_rollout(rng, estimator, rng.integers(9), (3,), 0, mode) for mode in modes]
    assert_all_right(client.pipeline(rollouts, estimator), rollouts, estimator)


def test_a_source_may_reuse_its_arrays_and_mix_sizes(client):
    rollouts = [plain_rollout(600 if i % 9 == 4 else 8, 500, seed=i) for i in range(20)]
    buffer = np.empty((600, 500), np.float32)

    def reusing():
        for rollout in rollouts:
            values = buffer[: len(rollout.values)]
            values[:] = rollout.values
            yield replace(rollout, values=values)

    assert_all_right(client.pipeline(reusing(), GAE()), rollouts, GAE())


@pytest.mark.parametrize("values", [np.full((8, 2), np.nan), np.zeros(3)], ids=["server", "client"])
@pytest.mark.parametrize("position", [0, 1, 70, 199])
def test_what_came_before_a_failure_is_yielded(client, position, values):
    rollouts = [plain_rollout(8, 2, seed=i) for i in range(200)]
    rollouts[position].values = rollouts[-1].values = values
    results = []
    with pytest.raises(InvalidRolloutError, match=f"rollout {position}: values") as caught:
        for result in client.pipeline(rollouts, GAE()):
            results.append(result)
    assert caught.value.position == position
    assert_all_right(results, rollouts[:position], GAE())


def test_the_sources_own_error_comes_after_its_results(client):
    def failing():
        yield plain_rollout(4, 2)
        raise KeyError("the environment broke")

    results = client.pipeline(failing(), GAE())
    assert next(results).moments.count == 8
    with pytest.raises(KeyError):
        next(results)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_the_async_pipeline_takes_either_kind_of_source(server, asynchronous):
    rollouts = [plain_rollout(16, 4, seed=i) for i in range(300)]

    async def produce():
        for rollout in rollouts:
            yield rollout

    async def run():
        async with AsyncClient(server.address) as client:
            return [
                r async for r in client.pipeline(produce() if asynchronous else rollouts, GAE())
            ]

    assert_all_right(asyncio.run(run()), rollouts, GAE())


@pytest.mark.parametrize("ahead", [None, 1, 3, 50])
def test_the_source_is_read_on_the_callers_thread_exactly_so_far_ahead(client, ahead):
    readers = []

    def source():
        for seed in range(10):
            readers.append(threading.current_thread())
            yield plain_rollout(4, 2, seed)

    results = client.pipeline(source(), GAE(), **{"ahead": ahead} if ahead else {})
    assert not readers
    for number, _ in enumerate(results):
        time.sleep(0.01)
        assert len(readers) == min(number + (ahead or 1), 10)
    assert set(readers) == {threading.current_thread()}


def test_an_async_source_is_read_in_the_callers_task_exactly_so_far_ahead(server):
    readers = []

    async def source():
        for seed in range(10):
            readers.append(asyncio.current_task())
            yield plain_rollout(4, 2, seed)

    async def run():
        async with AsyncClient(server.address) as client:
            counts = [len(readers) async for _ in client.pipeline(source(), GAE(), ahead=4)]
        assert set(readers) == {asyncio.current_task()}
        return counts

    assert asyncio.run(run()) == [4, 5, 6, 7, 8, 9, 10, 10, 10, 10]


def test_a_break_loses_no_rollout_of_an_iterator(client):
    rollouts = [plain_rollout(8, 2, seed) for seed in range(20)]
    source = iter(rollouts)
    first = next(client.pipeline(source, GAE()))
    assert_all_right([first, *client.pipeline(source, GAE())], rollouts, GAE())


def test_bad_arguments_are_refused_before_the_first_result_is_asked_for(client):
    with pytest.raises(ValueError, match="ahead"):
        client.pipeline([], GAE(), ahead=0)
    with pytest.raises(InvalidRolloutError, match="one Rollout"):
        client.pipeline(plain_rollout(4, 2), GAE())
