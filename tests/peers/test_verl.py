"""verl's own estimators, called through its registry. Ray is imported, and never started."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from verl.trainer.config import AlgoConfig
from verl.trainer.ppo.core_algos import get_adv_estimator_fn

from advantaged.client import GAE, GDPO, GRPO, RLOO, MonteCarlo, Rollout
from tests.peers.responses import ROWS, VerlBatch

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(params=range(3))
def batch(request):
    return VerlBatch.of(request.param, hidden_scores=False)


@pytest.fixture(params=range(3))
def filtered_batch(request):
    return VerlBatch.of(request.param, hidden_scores=True)


def by_token(batch, **fields):
    return Rollout.from_responses(
        mask=batch.response_mask, scores=batch.scores, token_rewards=batch.kl_rewards, **fields
    )


def by_response(batch):
    scores = batch.token_level_rewards.sum(dim=-1)
    return Rollout.from_responses(mask=batch.response_mask, scores=scores, groups=batch.uid)


def verl_gae(batch, gamma, lam):
    arrays = batch.token_level_rewards, batch.values, batch.response_mask
    return get_adv_estimator_fn("gae")(*arrays, gamma, lam)


@pytest.mark.parametrize(("gamma", "lam"), [(1.0, 1.0), (1.0, 0.95), (0.9, 0.5)])
def test_gae(api, assert_agrees, batch, gamma, lam):
    advantages, returns = verl_gae(batch, gamma, lam)
    result = api.compute(by_token(batch, values=batch.values), GAE(gamma, lam), normalize=True)
    assert_agrees(result.advantages, advantages * batch.response_mask)
    assert_agrees(result.returns, returns * batch.response_mask)


GROUP_ESTIMATORS = {
    "grpo": ("grpo", {}, GRPO(), False),
    "grpo without std": ("grpo", {"norm_adv_by_std_in_grpo": False}, GRPO(scale=False), False),
    "grpo_vectorized": ("grpo_vectorized", {}, GRPO(), False),
    "rloo": ("rloo", {}, RLOO(), False),
    "rloo_vectorized": ("rloo_vectorized", {}, RLOO(), False),
    "opo": ("opo", {}, GRPO(baseline="length", scale=False), False),
    "reinforce++ baseline": ("reinforce_plus_plus_baseline", {}, GRPO(scale=False), True),
}


@pytest.mark.parametrize("case", GROUP_ESTIMATORS)
def test_group_estimators(api, assert_agrees, filtered_batch, case):
    name, options, estimator, normalize = GROUP_ESTIMATORS[case]
    expected, _ = get_adv_estimator_fn(name)(**filtered_batch.arguments(), **options)
    result = api.compute(by_response(filtered_batch), estimator, normalize=normalize)
    assert_agrees(result.advantages, expected)


def test_gdpo(api, assert_agrees, filtered_batch):
    batch, weights = filtered_batch, [1.0, 0.25]
    formatted = np.random.default_rng(0).integers(2, size=ROWS).astype(np.float32)
    scores = {"accuracy": batch.scores.numpy(), "format": formatted}
    expected, _ = get_adv_estimator_fn("gdpo")(
        **batch.arguments(),
        config=AlgoConfig(gdpo_reward_keys=list(scores), gdpo_reward_weights=weights),
        non_tensor_batch=scores,
        batch={"prompts": torch.zeros(ROWS, 0), "attention_mask": batch.attention_mask},
    )
    rollout = Rollout.from_responses(
        mask=batch.response_mask,
        scores=np.column_stack(list(scores.values())),
        weights=weights,
        groups=batch.uid,
    )
    assert_agrees(api.compute(rollout, GDPO(), normalize=True).advantages, expected)


@pytest.mark.parametrize("gamma", [1.0, 0.9])
def test_reinforce_plus_plus(api, assert_agrees, batch, gamma):
    estimate = get_adv_estimator_fn("reinforce_plus_plus")
    advantages, returns = estimate(**batch.arguments(), config=AlgoConfig(gamma=gamma))
    result = api.compute(by_token(batch), MonteCarlo(gamma), normalize=True)
    assert_agrees(result.advantages, advantages)
    assert_agrees(result.returns, returns)


def test_remax(api, assert_agrees, batch):
    greedy, mask = batch.values[:, 0], batch.response_mask
    estimate = get_adv_estimator_fn("remax")
    advantages, returns = estimate(**batch.arguments(), reward_baselines=greedy)
    rollout = by_token(batch, values=greedy[:, None].expand_as(mask))
    result = api.compute(rollout, MonteCarlo(gamma=1))
    assert_agrees(result.advantages, advantages * mask)
    assert_agrees(result.returns, returns * mask)


def test_a_score_on_a_masked_token_is_lost_to_verls_gae_and_not_to_ours(client, filtered_batch):
    batch, mask = filtered_batch, filtered_batch.response_mask
    hidden = mask[torch.arange(ROWS), batch.attention_mask.sum(dim=1) - 1] == 0
    _, theirs = verl_gae(batch, 1.0, 1.0)
    ours = client.compute(by_token(batch, values=batch.values), GAE(1, 1)).returns
    expected = (theirs + (batch.scores * hidden)[:, None]) * mask
    np.testing.assert_allclose(ours, expected, atol=1e-5)


@pytest.mark.parametrize("case", ["grpo", "rloo", "opo"])
def test_a_group_of_one_gets_its_score_from_verl_and_zero_from_us(client, batch, case):
    name, _, estimator, _ = GROUP_ESTIMATORS[case]
    batch.uid[0] = "alone"
    theirs, _ = get_adv_estimator_fn(name)(**batch.arguments())
    score = batch.token_level_rewards[0].sum()
    np.testing.assert_allclose(theirs[0], score * batch.response_mask[0], atol=1e-5)
    assert not client.compute(by_response(batch), estimator).advantages[0].any()


THROUGH_THE_REGISTRY = """
import torch
from verl.trainer.config import AlgoConfig
from verl.trainer.ppo.core_algos import get_adv_estimator_fn
from tests.peers.responses import VerlBatch

arguments = VerlBatch.of(0, hidden_scores=True).arguments()
for scaled in (True, False):
    config = AlgoConfig(norm_adv_by_std_in_grpo=scaled)
    ours = get_adv_estimator_fn("advantaged_grpo")(**arguments, config=config)
    theirs = get_adv_estimator_fn("grpo")(**arguments, norm_adv_by_std_in_grpo=scaled)
    torch.testing.assert_close(ours, theirs)
"""


def test_verl_loads_the_example_and_calls_the_service(server):
    path = os.pathsep.join([str(EXAMPLES), *sys.path])
    settings = {"VERL_USE_EXTERNAL_MODULES": "verl_estimator", "ADVANTAGED_TARGET": server.address}
    before = server.metric("advantaged_steps_total")
    command = [sys.executable, "-c", THROUGH_THE_REGISTRY]
    subprocess.run(command, env=os.environ | settings | {"PYTHONPATH": path}, check=True)
    assert server.metric("advantaged_steps_total") > before
