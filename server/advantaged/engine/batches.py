"""One batch from end to end: resolve, estimate, prove finite."""

import math
from collections.abc import Iterable

import numpy as np

from advantaged.engine.diagnosis import diagnose
from advantaged.engine.formulas import formula
from advantaged.engine.steps import Steps
from advantaged.model import Estimator, InvalidRolloutError, Moments, Result, Rollout
from advantaged.model.batch import Batch, Estimate
from advantaged.model.bundle import Bundle
from advantaged.model.checks import check
from advantaged.model.pieces import Assembly, split

_PIECE_STEPS = 1 << 17
_SAFE_TO_ADD = 1e30  # Less than half the gap between the largest float32 and its neighbour.


def compute(rollout: Rollout, estimator: Estimator, *, normalize: bool = False) -> Result:
    """The advantages and returns of one batch."""
    batch, layout = check(rollout, estimator)
    try:
        return estimate(batch).result(layout, batch.per_step.get("values"), normalize)
    except InvalidRolloutError as error:
        raise layout.locate(error) from None


def compute_episodes(
    rollouts: Iterable[Rollout], estimator: Estimator, *, normalize: bool = False
) -> list[Result]:
    """Rollouts of different lengths in one pass. Groups and normalization span them all."""
    bundle = Bundle.of_episodes(rollouts, estimator)
    if bundle is None:
        return []
    try:
        return bundle.results(estimate(bundle.batch), normalize)
    except InvalidRolloutError as error:
        raise bundle.locate(error) from None


def estimate(batch: Batch) -> Estimate:
    """The answer to a checked batch. An error is indexed by step and trajectory."""
    size = batch.size
    if not size:
        return Estimate.empty(batch)
    if size <= 2 * _PIECE_STEPS or (batch.lengths is None and "mask" not in batch.per_step):
        return estimate_steps(Steps(batch))
    # Leaving out masked steps takes several working arrays; in pieces they stay in cache.
    assembly = Assembly(batch)
    for piece in split(batch, _PIECE_STEPS, size):
        try:
            assembly.add(piece, estimate_steps(Steps(piece.batch())))
        except InvalidRolloutError as error:
            raise piece.locate(error) from None
    return assembly.estimate()


def estimate_steps(steps: Steps) -> Estimate:
    dtype = steps.batch.dtype
    with np.errstate(all="ignore"):
        advantages, returns = formula(steps.batch.estimator, steps)
        advantages = advantages.astype(dtype, copy=False)
        moments = Moments.of(steps.only_valid(advantages))
        # Every input that is used reaches an output, so finite outputs prove finite inputs.
        finite = math.isfinite(moments.m2)
        if returns is not None:
            returns = returns.astype(dtype, copy=False)
            finite = finite and bool(np.isfinite(returns).all())
        elif finite and max(moments.maximum, -moments.minimum) > _SAFE_TO_ADD:
            finite = bool(np.isfinite((advantages + steps["values"]).astype(dtype)).all())
        if not finite:
            raise diagnose(steps)
    return Estimate(
        steps.restore(advantages),
        None if returns is None else steps.restore(returns),
        None if steps.valid is None else steps.unpack(steps.valid),
        moments,
    )
