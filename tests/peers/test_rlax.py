"""The recursive estimators against rlax, where an episode end is a zero discount."""

from functools import partial

import jax
import numpy as np
import pytest
import rlax

from advantaged.client import GAE, TD, MonteCarlo, NStep, Retrace, Rollout, VTrace
from tests.peers.samples import DISCOUNTS, SHAPES, Sample


@pytest.fixture(params=SHAPES, ids=str)
def sample(request):
    return Sample.of(request.param)


def over_columns(function):
    return jax.jit(jax.vmap(function, in_axes=1, out_axes=1))


gae = over_columns(rlax.truncated_generalized_advantage_estimation)
lambda_returns = over_columns(rlax.lambda_returns)
discounted_returns = over_columns(rlax.discounted_returns)
td_errors = over_columns(jax.vmap(rlax.td_learning))


def rewards_and_discounts(sample, gamma):
    return sample.folded_rewards(gamma), (gamma * ~sample.done).astype(np.float32)


def per_step(sample, setting):
    return np.full_like(sample.rewards, setting)


def all_values(sample):
    return np.concatenate([sample.values, sample.last_values[None]])


@pytest.mark.parametrize(("gamma", "lam"), DISCOUNTS)
def test_gae_and_lambda_returns(api, assert_agrees, sample, gamma, lam):
    steps, lams = rewards_and_discounts(sample, gamma), per_step(sample, lam)
    result = api.compute(sample.rollout(), GAE(gamma, lam))
    assert_agrees(result.advantages, gae(*steps, lams, all_values(sample)))
    assert_agrees(result.returns, lambda_returns(*steps, sample.values_after, lams))


def test_gamma_lam_and_value_lam_per_step(client, assert_agrees, sample):
    shape = (3, *sample.rewards.shape)
    gamma, lam, value_lam = np.random.default_rng(0).uniform(0.7, 1, shape).astype(np.float32)
    steps = rewards_and_discounts(sample, gamma)
    result = client.compute(sample.rollout(), GAE(gamma, lam, value_lam))
    assert_agrees(result.advantages, gae(*steps, lam, all_values(sample)))
    assert_agrees(result.returns, lambda_returns(*steps, sample.values_after, value_lam))


def test_discounts_with_zeros_stand_in_for_flags(client, assert_agrees, sample):
    rewards, discounts = rewards_and_discounts(sample, 0.99)
    rollout = Rollout(rewards=rewards, values=sample.values, last_values=sample.last_values)
    result = client.compute(rollout, GAE(discounts, 0.95))
    expected = gae(rewards, discounts, per_step(sample, 0.95), all_values(sample))
    assert_agrees(result.advantages, expected)


def test_td_errors(client, assert_agrees, sample):
    expected = td_errors(sample.values, *rewards_and_discounts(sample, 0.99), sample.values_after)
    assert_agrees(client.compute(sample.rollout(), TD(0.99)).advantages, expected)


@pytest.mark.parametrize("n", [1, 5, 30])
def test_n_step_returns(client, assert_agrees, sample, n):
    n_step_returns = over_columns(partial(rlax.n_step_bootstrapped_returns, n=n))
    expected = n_step_returns(*rewards_and_discounts(sample, 0.99), sample.values_after)
    result = client.compute(sample.rollout(), NStep(0.99, n))
    assert_agrees(result.returns, expected)
    assert_agrees(result.advantages, expected - sample.values)


@pytest.mark.parametrize("gamma", [0.99, 1.0])
def test_discounted_returns(client, assert_agrees, sample, gamma):
    expected = discounted_returns(*rewards_and_discounts(sample, gamma), sample.values_after)
    result = client.compute(sample.rollout(), MonteCarlo(gamma))
    assert_agrees(result.returns, expected)
    assert_agrees(result.advantages, expected - sample.values)


@pytest.mark.parametrize(("lam", "rho_clip", "pg_rho_clip"), [(1.0, 1.0, 1.0), (0.8, 2.0, 1.5)])
def test_v_trace(client, assert_agrees, sample, lam, rho_clip, pg_rho_clip):
    v_trace = partial(
        rlax.vtrace_td_error_and_advantage,
        lambda_=lam,
        clip_rho_threshold=rho_clip,
        clip_pg_rho_threshold=pg_rho_clip,
    )
    expected = over_columns(v_trace)(
        sample.values,
        sample.values_after,
        *rewards_and_discounts(sample, 0.99),
        np.exp(sample.log_ratios),
    )
    estimator = VTrace(0.99, lam, rho_clip=rho_clip, pg_rho_clip=pg_rho_clip)
    result = client.compute(sample.rollout(), estimator)
    assert_agrees(result.advantages, expected.pg_advantage)
    assert_agrees(result.returns, expected.errors + sample.values)


@pytest.mark.parametrize(("gamma", "lam"), DISCOUNTS)
def test_retrace(api, assert_agrees, sample, gamma, lam):
    q, v_next = sample.values, sample.final_values
    traces = lam * np.minimum(1, np.exp(sample.log_ratios[1:])) * ~sample.done[:-1]
    discounts = (gamma * ~sample.terminated).astype(np.float32)
    returns = over_columns(rlax.general_off_policy_returns_from_q_and_v)
    expected = returns(q[1:], v_next, sample.rewards, discounts, traces)
    rollout = Rollout.from_next_values(
        rewards=sample.rewards,
        values=q,
        next_values=v_next,
        log_ratios=sample.log_ratios,
        terminated=sample.terminated,
        truncated=sample.truncated,
        autoreset="same_step",
    )
    result = api.compute(rollout, Retrace(gamma, lam))
    assert_agrees(result.returns, expected)
    assert_agrees(result.advantages, expected - q)
