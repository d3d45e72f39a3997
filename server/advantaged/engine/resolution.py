"""A rollout's batch as Steps.

A batch with no masked step keeps its arrays. Otherwise the valid steps become one column, with the
trajectories end to end. Filler rows alone do not need that: nothing passes through one, so it stays
as a one-step episode of zeros that does not count.
"""

from typing import Any

import numpy as np

from advantaged.engine.steps import End, Steps
from advantaged.model import Rollout
from advantaged.model.arrays import FLOAT64, Array, DType, Shape, contiguous
from advantaged.model.batch import Batch
from advantaged.model.episodes import episodes_of
from advantaged.model.fields import fields_of

# Rounding errors grow as 1 / (1 - decay). Beyond this, float32 would be off by more than 1e-5.
_FLOAT32_DECAY = 0.99 + 1e-9
_AT_VALID_STEPS = [name for name, field in fields_of(Rollout).items() if field.at_valid_steps]
_NO_STEPS = np.empty(0, np.int64)


def resolve(batch: Batch) -> Steps:
    masked = "mask" in batch.per_step and not batch.per_step["mask"].all()
    if masked:
        batch = batch.packed()
    ended, filler, valid, rewards = episodes_of(batch)
    origins = valid.nonzero()[0] if masked and valid is not None else None
    fillers = None if masked or filler is None else np.flatnonzero(filler)
    dtype = FLOAT64 if batch.estimator.decay > _FLOAT32_DECAY else batch.dtype
    shape, tails, running = _form(batch, origins)

    def gather(array: Array) -> Array:
        if origins is None and fillers is None and array.shape == shape and array.dtype == dtype:
            return contiguous(array)
        array = contiguous(array) if origins is None else array.take(origins)
        array = array.astype(dtype, copy=fillers is not None).reshape(shape)
        if fillers is not None:
            array.reshape(-1)[fillers] = 0
        return array

    given = batch.per_step | {"rewards": rewards}
    inputs = {name: gather(given[name]) for name in _AT_VALID_STEPS if name in given}
    inputs |= batch.estimator.settings
    for name in batch.estimator.arrays:
        if name in given:
            inputs[name] = gather(given[name])
        elif batch.lengths is None:
            inputs[name] = batch.per_trajectory[name].astype(dtype)
        else:
            inputs[name] = gather(batch.spread(batch.per_trajectory[name]))

    flags = _NO_STEPS if ended is None else ended.reshape(-1).nonzero()[0]
    flags, flagged = (flags, flags) if origins is None else _ended_steps(batch, origins, flags)
    terminated, flags, truncated = _by_kind(batch, flags, flagged)
    following: Array | None
    if "next_values" in given:
        following = next_values = gather(given["next_values"])
        ends = [_next_values_end(next_values, steps, origins) for steps in (tails, truncated)]
    else:
        following = inputs["values"][1:] if "values" in inputs else None
        ends = [_end(batch, tails, "last_values", running, dtype)]
        if len(truncated):
            ends.append(_truncations(batch, flags, truncated, shape, dtype))
    if len(terminated):
        ends.append(End(terminated))

    counts = given.get("loss_mask")
    if counts is not None:
        counts = (counts if origins is None else counts.take(origins)).reshape(shape)
    if fillers is not None and valid is not None:
        ends.append(End(fillers))
        counts = valid.reshape(shape) if counts is None else counts * valid.reshape(shape)
    return Steps(shape, dtype, inputs, following, tuple(ends), batch, origins, counts, flagged)


def _form(batch: Batch, origins: Array | None) -> tuple[Shape, Array | slice, Array | slice]:
    """The steps' shape, the last step of each trajectory that has any, and whose those are."""
    if batch.lengths is None:
        return batch.shape, slice(-batch.shape[1], None), slice(None)
    offsets = batch.offsets() if origins is None else origins.searchsorted(batch.offsets())
    present = np.flatnonzero(offsets[1:] > offsets[:-1])
    return (int(offsets[-1]), 1), offsets[present + 1] - 1, present


def _ended_steps(batch: Batch, origins: Array, flags: Array) -> tuple[Array, Array]:
    """The flags that count, and the step that each ends: the valid one at or before it."""
    steps = origins.searchsorted(flags, "right") - 1
    first_steps = origins.searchsorted(flags - batch.coordinates(flags)[0])
    flags, steps = flags[steps >= first_steps], steps[steps >= first_steps]
    first = np.diff(steps, prepend=-1) > 0  # Of several flags that end one step, the first counts.
    return flags[first], steps[first]


def _by_kind(batch: Batch, flags: Array, steps: Array) -> tuple[Array, Array, Array]:
    """The terminated steps; and the flags and steps of those that are only truncated."""
    if "truncated" not in batch.per_step:
        return steps, _NO_STEPS, _NO_STEPS
    if "terminated" not in batch.per_step:
        return _NO_STEPS, flags, steps
    terminal = batch.per_step["terminated"].take(flags)
    return steps[terminal], flags[~terminal], steps[~terminal]


def _truncations(batch: Batch, flags: Array, steps: Array, shape: Shape, dtype: DType) -> End:
    if batch.options["autoreset"] != "next_step":
        return _end(batch, steps, "final_values", flags, dtype)
    # The final observation is on the filler row. After the last row, that is `last_values`.
    rows, trajectories = batch.coordinates(flags)
    arrived = rows + 1 < (shape[0] if batch.lengths is None else batch.lengths[trajectories])
    return _end(batch, steps[arrived], "values", flags[arrived] + shape[1], dtype)


def _end(batch: Batch, steps: Any, field: str, entries: Array | slice, dtype: DType) -> End:
    array = batch.per_step.get(field, batch.per_trajectory.get(field))
    if array is None:
        return End(steps, np.nan, field, entries)
    bootstraps = array[entries] if array.ndim == 1 else array.flat[entries]
    return End(steps, bootstraps.astype(dtype, copy=False), field, entries)


def _next_values_end(following: Array, steps: Array | slice, origins: Array | None) -> End:
    entries = steps if origins is None else origins[steps]
    return End(steps, following.reshape(-1)[steps], "next_values", entries)
