"""What one answer adds to its run's figures."""

import math
from typing import NamedTuple

import numpy as np

from advantaged.engine.steps import Steps
from advantaged.model import Moments
from advantaged.model.arrays import Array, Shape
from advantaged.model.batch import Estimate


class Tally(NamedTuple):
    """Each figure covers the steps that `Result.moments` counts."""

    advantages: Moments
    """Their count is the number of steps."""
    episodes: int
    reward_sum: float
    returns: Moments = Moments()
    """Empty, as `errors` is, if the estimator reads no values."""
    errors: Moments = Moments()
    """Of returns − values."""
    groups: int = 0
    tied_groups: int = 0
    ratios: int = 0
    """The number of steps with an importance ratio."""
    clipped_ratios: int = 0


def tally_of(steps: Steps, estimate: Estimate, shape: Shape) -> Tally:
    """`estimate` answers the batch of `shape` that `steps` came from, or its first rows."""
    advantages, rows = estimate.advantages, len(estimate.advantages)

    def answered(per_step: Array) -> Array:
        return steps.restore(per_step, shape)[:rows]

    mask = estimate.mask
    counts = mask if steps.counts is None else answered(steps.counts)
    rewards, ends = answered(steps["rewards"]), steps.episode_ends
    episodes = (
        len(ends) if rows == shape[0] else np.count_nonzero(steps.coordinates(ends)[0] < rows)
    )
    rewards = rewards if mask is None else rewards[mask]
    if not math.isfinite(reward_sum := float(rewards.sum())):
        reward_sum = float(rewards.sum(dtype=float))

    returns = errors = Moments()
    if "values" in steps.inputs and steps.batch.estimator.uses_baseline:
        values = answered(steps["values"])
        if estimate.returns is None:
            returns, errors = Moments.roughly(advantages + values, counts), estimate.moments
        else:
            returns = Moments.roughly(estimate.returns, counts)
            errors = Moments.roughly(estimate.returns - values, counts)
    ratios = clipped = 0
    if "log_ratios" in steps.inputs:
        over = np.exp(answered(steps["log_ratios"])) > steps.inputs.get("rho_clip", 1)
        ratios, clipped = (
            estimate.moments.count,
            int((over if counts is None else over * counts).sum()),
        )
    return Tally(
        estimate.moments, int(episodes), reward_sum, returns, errors, 0, 0, ratios, clipped
    )
