"""Registers the service with verl, as the advantage estimator "advantaged_grpo".

Put this file on the PYTHONPATH of verl's processes, and set
VERL_USE_EXTERNAL_MODULES=verl_estimator and ADVANTAGED_TARGET=host:50051 in their environment.
Then train with algorithm.adv_estimator=advantaged_grpo.

Needs a running `advantaged serve`, and verl 0.9.
"""

import os
from functools import cache

import numpy as np
from torch import Tensor
from verl.trainer.config import AlgoConfig
from verl.trainer.ppo.core_algos import register_adv_est

from advantaged.client import GRPO, Client, Rollout


@cache
def client() -> Client:
    """Made on first use, because every worker imports this file and only the driver calls it."""
    return Client(os.environ.get("ADVANTAGED_TARGET", "localhost:50051"))


@register_adv_est("advantaged_grpo")
def advantaged_grpo(
    token_level_rewards: Tensor, response_mask: Tensor, index: np.ndarray, config: AlgoConfig, **_
) -> tuple[Tensor, Tensor]:
    # verl puts a score on the last attended token, which the response mask may hide. Summing each
    # row finds it wherever it is.
    scores = token_level_rewards.sum(dim=-1)
    rollout = Rollout.from_responses(mask=response_mask, scores=scores, groups=index)
    result = client().compute(rollout, GRPO(scale=config.norm_adv_by_std_in_grpo))
    advantages = scores.new_tensor(result.advantages)
    return advantages, advantages
