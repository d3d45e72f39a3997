"""Moments, normalization and joining."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from advantaged.engine import compute
from advantaged.model import GAE, RLOO, TD, InvalidRolloutError, Moments, Result, Rollout
from tests.support.problems import plain_rollout


@given(st.lists(st.integers(0, 50), min_size=1, max_size=6), st.sampled_from([0, 1e3, 1e9]))
def test_merged_moments_are_those_of_all_the_numbers(sizes, offset):
    parts = [
        np.random.default_rng(i).standard_normal(n) + offset for i, n in enumerate([*sizes, 5])
    ]
    merged, whole = Moments.merge(map(Moments.of, parts)), np.concatenate(parts)
    assert (merged.count, merged.minimum, merged.maximum) == (whole.size, whole.min(), whole.max())
    assert merged.mean == pytest.approx(whole.mean(), rel=1e-13, abs=1e-13)
    assert merged.std == pytest.approx((whole - offset).std(ddof=1), rel=1e-13 + 1e-15 * offset)


def test_a_learner_normalizes_across_actors_exactly(client):
    rollouts = [plain_rollout(30, n, seed=n) for n in (1, 4, 9)]
    rollouts[1].rewards += 5
    rollouts[2].loss_mask = rollouts[2].values > -1
    results = [client.compute(rollout, GAE()) for rollout in rollouts]
    moments = Moments.merge(result.moments for result in results)
    raw = np.concatenate([r.advantages[r.mask] for r in results]).astype(float)
    for result in results:
        expected = np.where(result.mask, (result.advantages - raw.mean()) / raw.std(ddof=1), 0)
        normalized = result.normalized(moments)
        np.testing.assert_allclose(normalized.advantages, expected, atol=1e-6)
        with pytest.raises(InvalidRolloutError, match="normalized already"):
            normalized.normalized(moments)


def test_a_mean_that_dwarfs_the_spread_normalizes_precisely():
    rewards = np.float32(1e6) + np.float32([0, 0.0625, 0.25])
    result = compute(
        Rollout(rewards=rewards, values=0 * rewards, last_values=0), TD(), normalize=True
    )
    wide = rewards.astype(float)
    np.testing.assert_allclose(result.advantages, (wide - wide.mean()) / wide.std(ddof=1), 1e-6)


def test_moments_do_not_follow_later_writes():
    result = compute(Rollout(rewards=[1.0, 3], values=[0.0, 0], last_values=0), TD())
    result.advantages *= 10
    assert result.moments.mean == 2


def test_groups_and_normalization_span_episodes(api):
    episodes = [
        Rollout(rewards=rewards, groups=group)
        for rewards, group in (([1.0, 2], "a"), ([5.0], "b"), ([1.0, 0, 0], "a"), ([], "a"))
    ]
    results = api.compute_episodes(episodes, RLOO())
    assert [r.advantages.tolist() for r in results] == [[2, 2], [0], [-2, -2, -2], []]
    joined = Result.concat(api.compute_episodes(episodes, RLOO(), normalize=True))
    assert joined.advantages.mean() == pytest.approx(0, abs=1e-12)
    assert joined.advantages.std(ddof=1) == pytest.approx(1)


def test_an_episode_at_fault_is_named(api):
    good = Rollout(rewards=[1.0, 1], values=[0.0, 0], terminated=[0, 1])
    for bad, message in (
        (replace(good, rewards=[1, np.nan]), r"rollout 2: rewards\[1\] is nan"),
        (replace(good, terminated=None), "rollout 2: last_values is missing"),
        (replace(good, values=[0]), "rollout 2: values has shape"),
    ):
        with pytest.raises(InvalidRolloutError, match=message):
            api.compute_episodes([good, good, bad, good], GAE())
    with pytest.raises(InvalidRolloutError, match="time axis must be 1"):
        api.compute_episodes([good], GAE(gamma=[0.9, 0.9]))


def test_results_that_do_not_fit_together_are_not_joined():
    result = compute(plain_rollout(4, 2), GAE())
    for parts in ([], [result, result.normalized()], [result, compute(plain_rollout(4, 3), GAE())]):
        with pytest.raises(InvalidRolloutError, match="results must be"):
            Result.concat(parts)
