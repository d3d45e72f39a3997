"""Splitting a batch by trajectory, and putting the answers together again."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from advantaged.model.arrays import Array, contiguous, copy_into, id_codes
from advantaged.model.batch import Batch, Estimate
from advantaged.model.errors import InvalidRolloutError
from advantaged.model.moments import Moments

PIECE_STEPS = 1 << 17
"""Small enough to stay in cache, and large enough to be worth a message."""
_CACHE_LINE_COLUMNS = 16


class Piece:
    """Some trajectories of a batch."""

    def __init__(self, whole: Batch, trajectories: slice | Array) -> None:
        self._whole = whole
        self._trajectories = trajectories
        self._steps: Any
        if whole.lengths is None:
            self._steps = (slice(None), trajectories)
        elif isinstance(trajectories, slice):
            self._steps = slice(whole.offsets[trajectories.start], whole.offsets[trajectories.stop])
        else:
            lengths = whole.lengths[trajectories]
            jumps = whole.offsets[trajectories] - (np.cumsum(lengths) - lengths)
            self._steps = np.repeat(jumps, lengths) + np.arange(lengths.sum())

    def batch(self) -> Batch:
        whole = self._whole
        return Batch(
            {name: array[self._steps] for name, array in whole.per_step.items()},
            {name: array[self._trajectories] for name, array in whole.per_trajectory.items()},
            None if whole.lengths is None else whole.lengths[self._trajectories],
            whole.autoreset,
            whole.estimator.with_arrays(
                lambda _, array: (
                    array if array.shape[1:] == (1,) else contiguous(array[self._steps])
                )
            ),
        )

    def put(self, target: Array, source: Array) -> None:
        if isinstance(self._trajectories, slice):
            copy_into(target[self._steps], source)
        else:
            target[self._steps] = source

    def locate(self, error: InvalidRolloutError) -> InvalidRolloutError:
        """The error in the whole batch's coordinates."""
        if not error.index:
            return error
        *step, trajectory = error.index
        numbers = np.arange(self._whole.trajectories)[self._trajectories]
        return error.at([*step, numbers[trajectory]])


def split(batch: Batch, max_steps: int) -> Iterator[Piece]:
    """Pieces of about PIECE_STEPS. Only a lone trajectory or group is over `max_steps`."""
    count = batch.trajectories
    groups = batch.per_trajectory.get("groups")
    if batch.lengths is None and groups is None:
        length = max(batch.shape[0], 1)
        # Columns are read a cache line at a time, so take whole lines while that stays moderate.
        lines = max(round(PIECE_STEPS / length / _CACHE_LINE_COLUMNS), 1)
        width = max(min(lines * _CACHE_LINE_COLUMNS, min(4 * PIECE_STEPS, max_steps) // length), 1)
        for start in range(0, count, width):
            yield Piece(batch, slice(start, min(start + width, count)))
        return

    order, cuts = None, np.arange(count + 1)
    weights = np.diff(batch.offsets) + 1  # Even an empty trajectory takes room.
    if groups is not None:
        codes = id_codes(groups)
        cuts = np.concatenate([[0], np.cumsum(np.bincount(codes))])
        if (np.diff(codes) < 0).any():
            order = np.argsort(codes, kind="stable")
            weights = weights[order]
    before = np.concatenate([[0], np.cumsum(weights)])[cuts]
    room = min(PIECE_STEPS + PIECE_STEPS // 8, max_steps)
    chosen = [0]
    while chosen[-1] < len(cuts) - 1:
        furthest = int(np.searchsorted(before, before[chosen[-1]] + room, "right")) - 1
        chosen.append(max(furthest, chosen[-1] + 1))
    for start, stop in pairwise(cuts[chosen].tolist()):
        yield Piece(batch, slice(start, stop) if order is None else order[start:stop])


class Assembly:
    """The answer to a batch, filled in piece by piece."""

    def __init__(self, batch: Batch) -> None:
        self._advantages = np.empty(batch.shape, batch.dtype)
        self._returns: Array | None = None
        self._mask: Array | None = None
        self._moments: list[Moments] = []

    def add(self, piece: Piece, estimate: Estimate) -> None:
        if not estimate.advantages.size:  # It says nothing about how returns are derived.
            return
        piece.put(self._advantages, estimate.advantages)
        if estimate.returns is not None:
            if self._returns is None:
                self._returns = np.empty_like(self._advantages)
            piece.put(self._returns, estimate.returns)
        if estimate.mask is not None:
            if self._mask is None:
                self._mask = np.ones(self._advantages.shape, bool)
            piece.put(self._mask, estimate.mask)
        self._moments.append(estimate.moments)

    def estimate(self) -> Estimate:
        return Estimate(self._advantages, self._returns, self._mask, Moments.merge(self._moments))
