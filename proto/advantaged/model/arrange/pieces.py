"""Splitting a batch into pieces that can be answered apart, and putting the answers together."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from advantaged.model.arrays import Array, copy_into, id_codes
from advantaged.model.batch import Batch, Estimate
from advantaged.model.episodes import ends_and_filler
from advantaged.model.errors import InvalidRolloutError
from advantaged.model.moments import Moments
from advantaged.model.result import GroupStats

PIECE_STEPS = 1 << 17
"""Small enough to stay in cache, and large enough to be worth a message."""
OVERLAP_STEPS = 80_000
"""From here on, sending while receiving saves a network far more than a message costs."""
_CACHE_LINE_COLUMNS = 16


class Piece:
    """Some whole trajectories of a batch, or some whole episodes of one trajectory."""

    def __init__(
        self, whole: Batch, trajectories: slice | Array, steps: Any, first_step: int = 0
    ) -> None:
        """`trajectories` and `steps` select it from the batch's arrays."""
        self._whole = whole
        self.trajectories = trajectories
        self.steps = steps
        self._first_step = first_step

    def batch(self) -> Batch:
        whole = self._whole
        per_step = {name: array[self.steps] for name, array in whole.per_step.items()}
        per_trajectory = {name: a[self.trajectories] for name, a in whole.per_trajectory.items()}
        if self._first_step and "starts_with_reset" in per_trajectory:
            per_trajectory["starts_with_reset"] = np.zeros(1, bool)
        lengths = None if whole.lengths is None else whole.lengths[self.trajectories]
        if per_step:
            shape = next(iter(per_step.values())).shape
        else:
            assert lengths is not None
            shape = (int(lengths.sum()),)
        if lengths is not None and len(lengths) == 1:
            lengths = np.array(shape)
        return Batch(
            whole.inputs,
            per_step,
            per_trajectory,
            whole.options,
            whole.estimator,
            shape,
            whole.dtype,
            lengths,
        )

    def locate(self, error: InvalidRolloutError) -> InvalidRolloutError:
        """The error in the whole batch's coordinates."""
        if not error.index:
            return error
        *steps, trajectory = error.index
        numbers = np.arange(self._whole.trajectories)[self.trajectories]
        return error.at([*(self._first_step + step for step in steps), numbers[trajectory]])

    def cut_at_episode_ends(self, size: int) -> Iterator["Piece"]:
        """A piece that is one trajectory, as pieces of about `size` steps where its flags allow."""
        batch = self.batch()
        ended, filler = ends_and_filler(batch)
        last_rows = ended if filler is None else filler
        cuts = np.empty(0, int) if last_rows is None else np.flatnonzero(last_rows[:-1]) + 1
        cuts = np.concatenate([[0], cuts, [batch.size]])
        for start, stop in pairwise(cuts[_choose(cuts, size)].tolist()):
            if batch.lengths is None:
                yield Piece(self._whole, self.trajectories, np.s_[start:stop, self.steps[1]], start)
            else:
                steps = slice(self.steps.start + start, self.steps.start + stop)
                yield Piece(self._whole, self.trajectories, steps, start)


def split(batch: Batch, size: int, max_size: int, short_last: bool = False) -> Iterator[Piece]:
    """Pieces of about `size` steps. Only what cannot be cut is over `max_size`.

    With `short_last`, a last piece of any great size is cut once more. Its answer is the only one
    that cannot travel while a later piece does.
    """
    size, longest = min(size, max_size), min(4 * size, max_size)
    count = batch.trajectories
    if batch.lengths is None:
        length = max(batch.shape[0], 1)
        # Columns are read a cache line at a time, so take whole lines while that stays moderate.
        lines = max(round(size / length / _CACHE_LINE_COLUMNS), 1)
        width = max(min(lines * _CACHE_LINE_COLUMNS, longest // length), 1)
        cuts = np.append(np.arange(0, count, min(width, _CACHE_LINE_COLUMNS)), count)
        for start, stop in pairwise(
            cuts[_choose(cuts * length, width * length, short_last)].tolist()
        ):
            piece = Piece(batch, slice(start, stop), np.s_[:, start:stop])
            yield from piece.cut_at_episode_ends(size) if length > longest else [piece]
        return

    # Rows that share a group or a trajectory stay together.
    ids = batch.per_trajectory.get("groups", batch.per_trajectory.get("trajectories"))
    order, cuts, offsets = None, np.arange(count + 1), batch.offsets()
    weights = batch.lengths + 1  # Even an empty trajectory takes room.
    if ids is not None:
        codes = id_codes(ids)
        cuts = np.concatenate([[0], np.cumsum(np.bincount(codes))])
        if (np.diff(codes) < 0).any():
            order = np.argsort(codes, kind="stable")
            weights = weights[order]
    before = np.concatenate([[0], np.cumsum(weights)])[cuts]
    chosen = _choose(before, min(size + size // 8, max_size), short_last)
    for start, stop in pairwise(cuts[chosen].tolist()):
        if order is not None:
            yield Piece(batch, order[start:stop], steps_of(batch, order[start:stop], offsets))
            continue
        piece = Piece(batch, slice(start, stop), slice(offsets[start], offsets[stop]))
        too_long = offsets[stop] - offsets[start] > longest and "rewards" in batch.per_step
        yield from piece.cut_at_episode_ends(size) if too_long and stop == start + 1 else [piece]


def _choose(positions: Array, room: int, short_last: bool = False) -> list[int]:
    """The first, the last and the fewest between that keep them within `room`, where any can."""
    chosen = [0]
    while chosen[-1] < len(positions) - 1:
        furthest = int(positions.searchsorted(positions[chosen[-1]] + room, "right")) - 1
        chosen.append(max(furthest, chosen[-1] + 1))
    if short_last and len(chosen) > 1:
        start, stop = positions[chosen[-2:]]
        cut = int(positions.searchsorted(stop - (stop - start) // 3))
        if stop - start >= OVERLAP_STEPS and cut < chosen[-1]:
            chosen.insert(-1, cut)
    return chosen


def steps_of(batch: Batch, trajectories: Array, offsets: Array | None = None) -> Array:
    """The indices of these trajectories' steps in a packed batch."""
    assert batch.lengths is not None
    lengths = batch.lengths[trajectories]
    starts = (batch.offsets() if offsets is None else offsets)[trajectories]
    jumps: Array = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    return jumps + np.arange(len(jumps))


class Assembly:
    """The answer to a batch, filled in piece by piece in any order."""

    def __init__(self, batch: Batch, pieces: list[Piece]) -> None:
        self._batch = batch
        self._pieces = pieces
        self._whole = Estimate(np.empty(batch.shape, batch.dtype), None, None, Moments())
        self._moments = [Moments()] * len(pieces)

    def add(self, number: int, part: Estimate) -> None:
        if not part.advantages.size:  # It says nothing about how returns are derived.
            return
        piece, whole = self._pieces[number], self._whole
        self._moments[number] = part.moments
        _put(whole.advantages, piece.steps, part.advantages)
        if part.returns is not None:
            if whole.returns is None:
                whole.returns = np.empty_like(whole.advantages)
            _put(whole.returns, piece.steps, part.returns)
        if part.mask is not None:
            if whole.mask is None:
                whole.mask = np.ones(whole.advantages.shape, bool)
            _put(whole.mask, piece.steps, part.mask)
        if part.groups is not None:
            if whole.groups is None:
                whole.groups = part.groups.map(
                    lambda x: np.empty(self._batch.trajectories, x.dtype)
                )
            for name in GroupStats.__dataclass_fields__:
                getattr(whole.groups, name)[piece.trajectories] = getattr(part.groups, name)

    def estimate(self) -> Estimate:
        return replace(self._whole, moments=Moments.merge(self._moments))


def _put(target: Array, steps: Any, source: Array) -> None:
    if isinstance(steps, np.ndarray):
        target[steps] = source
    else:
        copy_into(target[steps], source)
