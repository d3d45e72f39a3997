"""GAE against Stable-Baselines3's RolloutBuffer."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from stable_baselines3.common.buffers import RolloutBuffer

from advantaged.client import GAE, Rollout
from tests.peers.samples import DISCOUNTS, SHAPES, Sample


def computed_buffer(sample, gamma, lam):
    length, width = sample.rewards.shape
    buffer = RolloutBuffer(length, Discrete(2), Discrete(2), "cpu", lam, gamma, width)
    buffer.rewards[:] = sample.folded_rewards(gamma)
    buffer.values[:] = sample.values
    buffer.episode_starts[0] = np.arange(width) % 2
    buffer.episode_starts[1:] = sample.done[:-1]
    buffer.compute_returns_and_advantage(torch.tensor(sample.last_values), sample.done[-1])
    return buffer


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(("gamma", "lam"), DISCOUNTS)
def test_gae(api, assert_agrees, shape, gamma, lam):
    sample = Sample.of(shape)
    buffer = computed_buffer(sample, gamma, lam)
    result = api.compute(sample.rollout(), GAE(gamma, lam))
    assert_agrees(result.advantages, buffer.advantages)
    assert_agrees(result.returns, buffer.returns)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_buffers_own_arrays(api, assert_agrees, shape):
    sample = Sample.of(shape)
    buffer = computed_buffer(sample, 0.99, 0.95)
    rollout = Rollout.from_episode_starts(
        rewards=buffer.rewards,
        values=buffer.values,
        episode_starts=buffer.episode_starts,
        last_values=torch.tensor(sample.last_values)[:, None],
        last_dones=sample.done[-1],
        autoreset="same_step",
    )
    result = api.compute(rollout, GAE(0.99, 0.95))
    assert_agrees(result.advantages, buffer.advantages)
    assert_agrees(result.returns, buffer.returns)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_normalization_as_in_ppo(client, assert_agrees, shape):
    sample = Sample.of(shape)
    raw = torch.tensor(computed_buffer(sample, 0.99, 0.95).advantages)
    result = client.compute(sample.rollout(), GAE(0.99, 0.95), normalize=True)
    assert_agrees(result.advantages, (raw - raw.mean()) / (raw.std() + 1e-8))
