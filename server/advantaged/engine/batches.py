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
from advantaged.model.pieces import PIECE_STEPS, Assembly, split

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
    if size <= 2 * PIECE_STEPS or (batch.lengths is None and "mask" not in batch.per_step):
        return _estimate_whole(batch)
    # Leaving out masked steps takes several working arrays; in pieces they stay in cache.
    assembly = Assembly(batch)
    for piece in split(batch, size):
        try:
            assembly.add(piece, _estimate_whole(piece.batch()))
        except InvalidRolloutError as error:
            raise piece.locate(error) from None
    return assembly.estimate()


def _estimate_whole(batch: Batch) -> Estimate:
    return estimate_steps(Steps(batch)) if batch.size else Estimate.empty(batch)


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
