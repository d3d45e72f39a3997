"""One batch from end to end: resolve, estimate, prove finite."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress

import numpy as np

from advantaged.engine.diagnosis import diagnose
from advantaged.engine.formulas import FORMULAS
from advantaged.engine.groups import estimate_groups
from advantaged.engine.resolution import resolve
from advantaged.engine.scan import widest_with_same_bits
from advantaged.engine.steps import Steps
from advantaged.engine.tally import Tally, tally_of
from advantaged.model import Estimator, InvalidRolloutError, Moments, Result, Rollout
from advantaged.model.arrange.joins import SideBySide
from advantaged.model.arrange.pieces import PIECE_STEPS, Assembly, split
from advantaged.model.arrange.trajectories import Trajectories
from advantaged.model.arrays import Shape
from advantaged.model.batch import Batch, Estimate
from advantaged.model.calls import prepare, prepare_episodes

_SAFE_TO_SQUARE = 1e151  # Moments that are taken later sum such squares.
_SAFE_TO_ADD = 1e30  # Less than half the gap between the largest float32 and its neighbour.


def compute(rollout: Rollout, estimator: Estimator, *, normalize: bool = False) -> Result:
    """The advantages and returns of one batch, as `Client.compute` gives them."""
    batch, layout = prepare(rollout, estimator)
    try:
        return layout.result(estimate(batch), batch, normalize)
    except InvalidRolloutError as error:
        raise layout.locate(error) from None


def compute_episodes(
    rollouts: Iterable[Rollout], estimator: Estimator, *, normalize: bool = False
) -> list[Result]:
    """Rollouts of different lengths in one pass. Groups and normalization span them all."""
    joined = prepare_episodes(rollouts, estimator)
    if joined is None:
        return []
    try:
        return joined.results(estimate(joined.batch), normalize)
    except InvalidRolloutError as error:
        raise joined.locate(error) from None


def estimate(batch: Batch, tallies: list[Tally] | None = None) -> Estimate:
    """The answer to a checked batch. What it adds to its run's figures is appended to `tallies`."""
    if batch.grouped and batch.trajectories:  # Rows with no step have scores.
        return estimate_groups(batch, tallies)
    if not batch.size:
        return Estimate.empty(batch)
    if batch.size <= 2 * PIECE_STEPS or (batch.lengths is None and "mask" not in batch.per_step):
        return _estimate_whole(batch, tallies)
    # Packed steps take several working arrays. In pieces, those stay in cache.
    pieces = list(split(batch, PIECE_STEPS, batch.size))
    assembly = Assembly(batch, pieces)
    for number, piece in enumerate(pieces):
        try:
            if (part := piece.batch()).size:
                assembly.add(number, _estimate_whole(part, tallies))
        except InvalidRolloutError as error:
            raise piece.locate(error) from None
    return assembly.estimate()


def estimate_together(
    batches: Mapping[int, Batch], tallies: list[Tally] | None
) -> dict[int, Estimate]:
    """The answers of those batches that gain from sharing a pass. They get the bits that they would
    get alone. The rest are left out, and so are all that shared a pass with a bad one.
    """
    alike = defaultdict(list)
    for key, batch in batches.items():
        estimator, plain = batch.estimator, batch.lengths is None and "mask" not in batch.per_step
        if plain and batch.size and not estimator.arrays:
            inputs = *batch.per_step, *batch.per_trajectory, *batch.options.values()
            settings = type(estimator), *estimator.settings.values()
            alike[batch.shape, batch.dtype, inputs, settings].append(key)
    answers: dict[int, Estimate] = {}
    for ((length, width), *_), keys in alike.items():
        most = max(widest_with_same_bits(length) // width, 1)
        for some in (keys[start : start + most] for start in range(0, len(keys), most)):
            if len(some) > 1:
                joined = SideBySide([batches[key] for key in some])
                with suppress(InvalidRolloutError):
                    whole = _estimate_whole(joined.batch, tallies)
                    answers.update(zip(some, joined.estimates(whole), strict=True))
    return answers


def _estimate_whole(batch: Batch, tallies: list[Tally] | None) -> Estimate:
    if batch.inputs is not Rollout:
        trajectories = Trajectories(batch)
        try:
            return trajectories.restore(_estimate_whole(trajectories.batch, tallies))
        except InvalidRolloutError as error:
            raise trajectories.locate(error) from None
    with np.errstate(all="ignore"):
        steps = resolve(batch)
        answer = estimate_steps(steps, batch.shape)
        if tallies is not None:
            tallies.append(tally_of(steps, answer, batch.shape))
    return answer


def estimate_steps(steps: Steps, shape: Shape, with_moments: bool = True) -> Estimate:
    """The answer, for a batch of `shape`. Call it with NumPy's warnings off."""
    dtype, counts = steps.batch.dtype, steps.counts
    advantages, returns = FORMULAS[type(steps.batch.estimator)](steps)
    advantages = advantages.astype(dtype, copy=False)
    moments = Moments.of(advantages, counts) if with_moments else Moments()

    # Every input that is used reaches an output, so finite outputs prove finite inputs.
    if with_moments and counts is None:
        largest = max(moments.maximum, -moments.minimum)
    else:
        largest = float(max(advantages.max(initial=0), -advantages.min(initial=0)))
    finite = math.isfinite(moments.m2) and largest < (math.inf if with_moments else _SAFE_TO_SQUARE)
    if returns is not None:
        returns = returns.astype(dtype, copy=False)
        finite = finite and bool(np.isfinite(returns).all())
    elif finite and largest > _SAFE_TO_ADD:
        finite = bool(np.isfinite((advantages + steps["values"]).astype(dtype)).all())
    if not finite:
        raise diagnose(steps)

    mask = None
    if counts is not None:
        mask = counts > 0
        if "loss_mask" in steps.batch.per_step:
            advantages = np.where(mask, advantages, 0)
            returns = None if returns is None else np.where(mask, returns, 0)
    elif steps.origins is not None:
        mask = np.ones(steps.shape, bool)
    return Estimate(
        steps.restore(advantages, shape),
        None if returns is None else steps.restore(returns, shape),
        None if mask is None else steps.restore(mask, shape),
        moments,
    )
