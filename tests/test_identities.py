"""What the estimators must satisfy between themselves, and how far float32 may stray."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from advantaged.engine import compute
from advantaged.model import GAE, TD, MonteCarlo, NStep, Retrace, Rollout, VTrace
from tests.support.problems import STREAMING, problems
from tests.support.reference import assert_same, columns, episodes

rollouts = problems([GAE], max_length=12).map(lambda problem: problem[0])
# The sums of residuals telescope only if each W is the next step's value.
telescoping = rollouts.filter(lambda rollout: rollout.next_values is None)
fractions = st.sampled_from([0.0, 0.3, 0.9, 0.99, 1.0])


@given(rollouts, fractions)
def test_lambda_0_is_the_td_residual(rollout, gamma):
    assert_same(compute(rollout, GAE(gamma, 0)), compute(rollout, TD(gamma)))


@given(telescoping, fractions)
def test_lambda_1_is_return_minus_baseline(rollout, gamma):
    assert_same(compute(rollout, GAE(gamma, 1)), compute(rollout, MonteCarlo(gamma)))


@given(telescoping, fractions, fractions)
def test_gae_and_its_returns_are_the_weighted_mean_of_the_k_step_ones(rollout, gamma, lam):
    longest = 12  # From here on all k-step estimates are equal, so it takes the remaining weight.
    weights = [(1 - lam) * lam ** (k - 1) for k in range(1, longest)] + [lam ** (longest - 1)]
    k_step = [compute(rollout, NStep(gamma, k)) for k in range(1, longest + 1)]
    mean = replace(
        k_step[0],
        advantages=sum(w * r.advantages for w, r in zip(weights, k_step, strict=True)),
        returns=sum(w * r.returns for w, r in zip(weights, k_step, strict=True)),
    )
    assert_same(compute(rollout, GAE(gamma, lam)), mean)


@given(rollouts, fractions, fractions)
def test_on_policy_v_trace_is_gae(rollout, gamma, lam):
    rollout = replace(rollout, log_ratios=np.zeros_like(rollout.rewards))
    assert_same(compute(rollout, VTrace(gamma, lam)), compute(rollout, GAE(gamma, lam)))


@given(problems([Retrace]), fractions, fractions)
def test_on_policy_retrace_is_gae(problem, gamma, lam):
    rollout = replace(problem[0], log_ratios=np.zeros_like(problem[0].rewards))
    assert_same(compute(rollout, Retrace(gamma, lam)), compute(rollout, GAE(gamma, lam)))


@given(problems(STREAMING), st.data())
def test_no_episode_moves_when_another_changes(problem, data):
    rollout, estimator = replace(problem[0], loss_mask=None), problem[1]
    found = [(c, e) for i, c in columns(rollout) for e in episodes(rollout, i, c)]
    assume(len(found) > 1)
    column, episode = data.draw(st.sampled_from(found))
    changed = np.zeros(rollout.rewards.shape, bool)
    changed[column][episode.rows] = True
    other = replace(rollout, rewards=np.where(changed, rollout.rewards + 1e9, rollout.rewards))
    if rollout.values is not None:
        other.values = np.where(changed, rollout.values - 1e7, rollout.values)
    before, after = compute(rollout, estimator), compute(other, estimator)
    assert (before.returns != after.returns)[changed].all()
    np.testing.assert_array_equal(before.advantages[~changed], after.advantages[~changed])
    np.testing.assert_array_equal(before.returns[~changed], after.returns[~changed])


@pytest.mark.parametrize("shape", [(1 << 16, 1), (2048, 16), (600, 1024)])
@pytest.mark.parametrize("gamma", [0.9, 0.9899, 0.99, 0.999, 1.0])
@pytest.mark.parametrize(("spread", "value"), [(1, 0), (0, 0), (0, 1031.7), (1, 1031.7)])
def test_float32_stays_within_1e_5_of_the_largest_magnitude(shape, gamma, spread, value):
    noise = np.random.default_rng(0).standard_normal((2, *shape)) * spread
    rewards, values = (noise + np.reshape([0.7, value], (2, 1, 1))).astype(np.float32)
    narrow = Rollout(rewards=rewards, values=values, last_values=values[-1])
    wide = replace(narrow, values=values.astype(float))
    assert_same(compute(narrow, GAE(gamma, 1)), compute(wide, GAE(gamma, 1)), 1e-5)
