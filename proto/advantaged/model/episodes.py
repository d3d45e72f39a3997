"""What a batch's flags and mask say: which steps are real, and which step a reward belongs to."""

from typing import NamedTuple

import numpy as np

from advantaged.model.arrays import Array
from advantaged.model.batch import Batch
from advantaged.model.errors import InvalidRolloutError, NonFiniteError


class Episodes(NamedTuple):
    """Per-step arrays in the form of the batch."""

    ended: Array | None
    """The steps whose flags end an episode. A filler row's own flags do not."""
    filler: Array | None
    """With next-step autoreset, the rows that follow an end."""
    valid: Array | None
    """The steps that are neither masked nor filler. None if all are."""
    rewards: Array
    """With those that `masked_rewards` carries added in."""


def episodes_of(batch: Batch) -> Episodes:
    ended, filler = ends_and_filler(batch)
    rewards, mask = batch.per_step["rewards"], batch.per_step.get("mask")
    valid = None if filler is None else ~filler
    if mask is not None and not mask.all():
        valid = mask.copy() if valid is None else mask & valid
        if batch.options.get("masked_rewards") != "drop":
            unplaced = (rewards != 0) > (mask if filler is None else mask | filler)
            if unplaced.any():
                rewards = _with_carried_rewards(batch, unplaced, valid, ended)
    return Episodes(ended, filler, valid, rewards)


def ends_and_filler(batch: Batch) -> tuple[Array | None, Array | None]:
    ended, truncated = batch.per_step.get("terminated"), batch.per_step.get("truncated")
    if truncated is not None:
        ended = truncated if ended is None else ended | truncated
    if batch.options.get("autoreset") != "next_step":
        return ended, None
    filler = _rows_after(batch, ended)
    if ended is None or not (filler & ended).any():
        return ended, filler
    # In a run of flags, real rows and filler alternate.
    stride = batch.shape[1] if batch.lengths is None else 1
    flags = ended.reshape(-1).nonzero()[0]
    flags = flags[np.argsort(flags % stride, kind="stable")]
    opens_run = (np.diff(flags, prepend=-2 * stride) != stride) | (batch.coordinates(flags)[0] == 0)
    numbers = np.arange(len(flags))
    opener = np.maximum.accumulate(numbers * opens_run)
    on_filler = (numbers - opener + filler.reshape(-1)[flags[opener]]) & 1 == 1
    ended = ended.copy()
    ended.reshape(-1)[flags[on_filler]] = False
    return ended, _rows_after(batch, ended)


def _rows_after(batch: Batch, ended: Array | None) -> Array:
    starts = batch.per_trajectory["starts_with_reset"]
    after = np.zeros(batch.shape, bool)
    if ended is not None:
        after[1:] = ended[:-1]
    if batch.lengths is None:
        after[:1] = starts
    else:
        present = batch.lengths > 0
        after[batch.offsets()[:-1][present]] = starts[present]
    return after


def _with_carried_rewards(
    batch: Batch, unplaced: Array, valid: Array, ended: Array | None
) -> Array:
    """Add each unplaced reward to the valid step before it, if that is in the same episode."""
    rewards, carry = batch.per_step["rewards"], "masked_rewards" in batch.options
    if not carry:
        unplaced = unplaced & np.isfinite(rewards)
    # Transposed, rows are in packed order, where an episode's steps are adjacent.
    sources, is_valid = np.flatnonzero(unplaced.T), valid.T.ravel()
    # Before each source comes a valid step or the start of an episode, and the nearer one decides.
    marks = np.append(is_valid, True)
    marks[batch.offsets()] = True
    if ended is not None:
        marks[1:] |= ended.T.ravel()
    targets = np.flatnonzero(marks)[np.cumsum(marks)[sources] - 1]
    waiting = is_valid[targets]
    if not waiting.any():
        return rewards

    packed = rewards.T.flatten()
    sources, targets = sources[waiting], targets[waiting]
    amounts = packed[sources]
    if not carry:
        raise InvalidRolloutError(
            "masked_rewards",
            f"must be stated: this masked step has a reward of {amounts[0]} and follows a valid "
            "step of its episode. Pass 'carry' to add it to that step, or 'drop' to ignore it. For "
            "a step that is there but not trained on, use loss_mask in place of mask",
            batch.packed().coordinates(sources[0]),
        )
    if (bad := ~np.isfinite(amounts)).any():
        problem = f"is {amounts[bad][0]} on a step that masked_rewards carries; it must be finite"
        raise NonFiniteError("rewards", problem, batch.packed().coordinates(sources[bad][0]))
    with np.errstate(all="ignore"):  # What overflows is refused later.
        packed += np.bincount(targets, amounts, len(packed))
    return packed.reshape(batch.shape[::-1]).T
