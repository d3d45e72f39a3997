"""GAE from other libraries, each as a function of no arguments that gives NumPy advantages first.

Conversions that their users would not pay for are made before the clock starts.
"""

from collections.abc import Callable

import jax
import numpy as np
import rlax

from advantaged.model import Rollout
from benchmarks.workloads import GAMMA, LAM


def _one_trajectory(rewards, ended, values):
    discounts = GAMMA * (1 - ended)
    advantages = rlax.truncated_generalized_advantage_estimation(rewards, discounts, LAM, values)
    return advantages, advantages + values[:-1]


rlax_gae = jax.jit(jax.vmap(_one_trajectory, in_axes=1, out_axes=1))


def with_rlax(rollout: Rollout) -> Callable[[], list]:
    values = np.vstack([rollout.values, rollout.last_values])
    return lambda: [np.asarray(x) for x in rlax_gae(rollout.rewards, rollout.terminated, values)]


def with_sb3(rollout: Rollout) -> Callable[[], list]:
    import torch
    from gymnasium.spaces import Discrete
    from stable_baselines3.common.buffers import RolloutBuffer

    length, width = rollout.rewards.shape
    buffer = RolloutBuffer(length, Discrete(2), Discrete(2), "cpu", LAM, GAMMA, width)
    buffer.rewards, buffer.values = rollout.rewards, rollout.values
    buffer.episode_starts[1:] = rollout.terminated[:-1]
    last_values = torch.from_numpy(rollout.last_values)

    def run() -> list:
        buffer.compute_returns_and_advantage(last_values, rollout.terminated[-1])
        return [buffer.advantages, buffer.returns]

    return run


def with_torchrl(rollout: Rollout, vectorized: bool) -> Callable[[], list]:
    import torch
    from torchrl.objectives.value import functional

    estimate = functional.generalized_advantage_estimate
    if vectorized:
        estimate = functional.vec_generalized_advantage_estimate
    next_values = np.vstack([rollout.values[1:], rollout.last_values])
    arrays = rollout.values, next_values, rollout.rewards, rollout.terminated
    tensors = [torch.from_numpy(array.T.copy()[..., None]) for array in arrays]
    return lambda: [x.numpy()[..., 0].T for x in estimate(GAMMA, LAM, *tensors)]


def with_rlox(rollout: Rollout) -> Callable[[], list]:
    from rlox import compute_gae_batched_f32

    length, width = rollout.rewards.shape
    arrays = rollout.rewards, rollout.values, rollout.terminated
    flat = [array.T.astype(np.float32).ravel() for array in arrays]
    return lambda: [
        x.reshape(width, length).T
        for x in compute_gae_batched_f32(*flat, rollout.last_values, length, GAMMA, LAM)
    ]
