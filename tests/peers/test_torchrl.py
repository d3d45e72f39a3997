"""GAE and V-trace against TorchRL, whose tensors are [B, T, 1]."""

import numpy as np
import pytest
import torch
from torchrl.objectives.value import functional

from advantaged.client import GAE, Rollout, VTrace
from tests.peers.samples import DISCOUNTS, SHAPES, Sample

pytestmark = [
    pytest.mark.parametrize("shape", SHAPES, ids=str),
    pytest.mark.parametrize("dtype", [np.float32, np.float64]),
]


def tensor(array):
    return torch.tensor(array.T.copy())[..., None]


def transitions(sample):
    return {
        "state_value": tensor(sample.values),
        "next_state_value": tensor(sample.next_values),
        "reward": tensor(sample.rewards),
        "done": tensor(sample.done),
        "terminated": tensor(sample.terminated),
    }


def rollout_of(batch, **fields):
    return Rollout.from_next_values(
        rewards=batch["reward"],
        values=batch["state_value"],
        next_values=batch["next_state_value"],
        terminated=batch["terminated"],
        truncated=batch["done"],
        autoreset="same_step",
        time_axis=1,
        **fields,
    )


@pytest.mark.parametrize(("gamma", "lam"), DISCOUNTS)
def test_loop_gae(client, assert_agrees, shape, dtype, gamma, lam):
    batch = transitions(Sample.of(shape, dtype))
    settings = torch.tensor([gamma, lam], dtype=batch["reward"].dtype)
    advantages, returns = functional.generalized_advantage_estimate(*settings, **batch)
    result = client.compute(rollout_of(batch), GAE(gamma, lam))
    assert_agrees(result.advantages, advantages)
    assert_agrees(result.returns, returns)


def test_gae_from_unrelated_next_values(api, assert_agrees, shape, dtype):
    sample = Sample.of(shape, dtype)
    batch = transitions(sample) | {"next_state_value": tensor(sample.final_values)}
    settings = torch.tensor([0.99, 0.95], dtype=batch["reward"].dtype)
    advantages, returns = functional.generalized_advantage_estimate(*settings, **batch)
    result = api.compute(rollout_of(batch), GAE(0.99, 0.95))
    assert_agrees(result.advantages, advantages)
    assert_agrees(result.returns, returns)


def test_vectorized_gae(api, assert_agrees, shape, dtype):
    batch = transitions(Sample.of(shape, dtype))
    settings = torch.tensor([0.99, 0.95], dtype=batch["reward"].dtype)
    advantages, returns = functional.vec_generalized_advantage_estimate(*settings, **batch)
    result = api.compute(rollout_of(batch), GAE(0.99, 0.95))
    # It drops terms that weigh under 1e-7, whatever the dtype.
    assert_agrees(result.advantages, advantages, tolerance=1e-5)
    assert_agrees(result.returns, returns, tolerance=1e-5)


def test_a_flattened_batch_with_truncated_seams(client, assert_agrees, shape, dtype):
    batch = transitions(Sample.of(shape, dtype))
    settings = torch.tensor([0.99, 0.95], dtype=batch["reward"].dtype)
    advantages, _ = functional.generalized_advantage_estimate(*settings, **batch)
    batch["done"][:, -1] = True
    flat = {name: value.reshape(1, -1) for name, value in batch.items()}
    result = client.compute(rollout_of(flat), GAE(0.99, 0.95))
    assert_agrees(result.advantages, advantages.reshape(1, -1))


@pytest.mark.parametrize(("rho_clip", "c_clip"), [(1.0, 1.0), (2.0, 0.75)])
def test_v_trace(client, assert_agrees, shape, dtype, rho_clip, c_clip):
    sample = Sample.of(shape, dtype)
    batch, log_ratios = transitions(sample), tensor(sample.log_ratios)
    advantages, returns = functional.vtrace_advantage_estimate(
        torch.tensor(0.99, dtype=log_ratios.dtype),
        log_pi=log_ratios,
        log_mu=torch.zeros_like(log_ratios),
        rho_thresh=rho_clip,
        c_thresh=c_clip,
        **batch,
    )
    estimator = VTrace(0.99, rho_clip=rho_clip, c_clip=c_clip, pg_rho_clip=rho_clip)
    result = client.compute(rollout_of(batch, log_ratios=log_ratios), estimator)
    assert_agrees(result.advantages, advantages)
    assert_agrees(result.returns, returns)
