"""Consecutive rollouts of real vector environments, under each autoreset mode."""

from contextlib import closing
from dataclasses import replace
from itertools import pairwise

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from advantaged.client import GAE, Result, Rollout
from tests.peers.environments import GAMMA, LAM, LENGTH, WIDTH, expected, record

ESTIMATOR = GAE(GAMMA, LAM)


@pytest.fixture(params=["CartPole-v1", "Pendulum-v1"])
def name(request):
    return request.param


@pytest.fixture(params=AutoresetMode, ids=lambda mode: mode.value)
def mode(request):
    return request.param


@pytest.fixture
def recording(name, mode):
    return record(name, mode)


@pytest.fixture
def spans(name, recording):
    """Rollouts that end on a truncation, on the row after one, and likewise for terminations."""
    truncations = np.flatnonzero((recording.truncated & ~recording.terminated).any(axis=1))
    cuts = {0, LENGTH, truncations[0] + 1, truncations[1] + 2}
    cuts |= {truncations[3], truncations[3] + 1, truncations[3] + 2}  # Rollouts of one row.
    if name == "CartPole-v1":
        terminations = np.flatnonzero(recording.terminated.any(axis=1))
        cuts |= {terminations[0] + 1, terminations[5] + 2}
    return list(pairwise(sorted(cuts)))


@pytest.fixture
def assert_rows(assert_agrees, name, mode):
    def compare(result, start, stop):
        advantages, returns, mask = expected(name, mode, start, stop)
        np.testing.assert_array_equal(result.mask, mask, strict=True)
        assert_agrees(result.advantages, advantages)
        assert_agrees(result.returns, returns)

    return compare


def test_consecutive_rollouts(api, recording, spans, assert_rows):
    for span in spans:
        assert_rows(api.compute(recording.rollout(*span), ESTIMATOR), *span)


def test_consecutive_rollouts_in_one_call(client, recording, spans, assert_rows):
    rollouts = [recording.rollout(*span) for span in spans]
    for call in (client.compute_episodes, client.pipeline):
        for result, span in zip(call(rollouts, ESTIMATOR), spans, strict=True):
            assert_rows(result, *span)


def test_streamed_chunks_equal_the_uncut_rollout(client, recording, spans, assert_rows):
    with client.stream(ESTIMATOR, batch_shape=(WIDTH,)) as stream:
        results = [result for span in spans for result in stream.push(recording.rollout(*span))]
        results += stream.flush()
    assert [len(result.mask) for result in results] == [stop - start for start, stop in spans]
    assert_rows(Result.concat(results), 0, LENGTH)


def test_streamed_steps_track_resets_across_flushes(client, recording, spans, assert_rows):
    with client.stream(ESTIMATOR, batch_shape=(WIDTH,)) as stream:
        for start, stop in spans:
            results = []
            for row in range(start, stop):
                first = {} if row else {"starts_with_reset": False}
                results += stream.step(**recording.fields(row), **first)
            results += stream.flush(recording.values[stop])
            assert_rows(Result.concat(results), start, stop)


def test_the_oracle_notices_a_forgotten_reset_row(client, name):
    recording = record(name, AutoresetMode.NEXT_STEP)
    start = np.flatnonzero(recording.truncated.any(axis=1))[0] + 1
    rollout = replace(recording.rollout(start, LENGTH), starts_with_reset=False)
    advantages, _, _ = expected(name, AutoresetMode.NEXT_STEP, start, LENGTH)
    assert np.abs(client.compute(rollout, ESTIMATOR).advantages - advantages).max() > 0.1


def test_cartpoles_own_vector_environment_has_its_reset_rows_masked(client):
    """It is what `make_vec` gives by default, and it pays 1 for each real step and 0 otherwise."""
    actions = np.random.default_rng(0).integers(2, size=(LENGTH, WIDTH))
    with closing(gym.make_vec("CartPole-v1", WIDTH, max_episode_steps=18)) as envs:
        envs.reset(seed=0)
        steps = [[array.copy() for array in envs.step(row)[1:4]] for row in actions]
    rewards, terminated, truncated = map(np.array, zip(*steps, strict=True))
    assert terminated.any() and truncated.any()
    rollout = Rollout(
        rewards=rewards,
        values=np.zeros_like(rewards),
        last_values=0,
        terminated=terminated,
        truncated=truncated,
        autoreset="next_step",
        starts_with_reset=False,
    )
    np.testing.assert_array_equal(client.compute(rollout, ESTIMATOR).mask, rewards == 1)
