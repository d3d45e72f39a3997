"""Masks, episode ends and bootstraps, resolved once for every estimator."""

from typing import Any, NamedTuple

import numpy as np

from advantaged.engine.fillers import end_flags, filler_rows
from advantaged.model.arrays import FLOAT64, Array, contiguous
from advantaged.model.batch import Batch

# Rounding errors grow as 1 / (1 - decay). Beyond this, float32 would be off by more than 1e-5.
_FLOAT32_DECAY = 0.99 + 1e-9


class Bootstrap(NamedTuple):
    """Steps that end a trace and take their next value from a field of the batch."""

    steps: Array | slice
    field: str
    entries: Array | slice


class Steps:
    """A batch's valid steps as [T, N] arrays in which each step is followed by the one below it.

    Rows with no mask stay as they are. Anything else becomes one column, with trajectories end to
    end and masked steps left out. A single index is into the flat array.
    """

    def __init__(self, batch: Batch) -> None:
        self._batch_shape = batch.shape
        mask = batch.per_step.get("mask")
        if mask is not None and mask.all():
            mask = None
        self.batch = batch = batch if mask is None else batch.packed()
        self.dtype = FLOAT64 if batch.estimator.decay > _FLOAT32_DECAY else batch.dtype
        self.valid = None if mask is None else batch.per_step["mask"].copy()
        self.kept: Array | None = None
        """The batch's index of each step, if some were left out."""
        self._fillers: Array | None = None

        ended = end_flags(batch)
        if batch.autoreset == "next_step":
            real = ~filler_rows(batch, ended)
            ended = None if ended is None else ended & real
            self.valid = real if self.valid is None else self.valid & real
            if mask is None:
                # Nothing passes through filler, so it can stay, as one-step episodes of zeros.
                self._fillers = np.flatnonzero(~real)
        if mask is not None and self.valid is not None:
            self.kept = np.flatnonzero(self.valid)

        self.offsets: Array | None = None
        """Where each trajectory starts, if they are end to end."""
        if batch.lengths is None:
            self.shape = batch.shape
            self._tails = Bootstrap(slice(-batch.shape[1], None), "last_values", slice(None))
        else:
            offsets = batch.offsets if self.kept is None else self.kept.searchsorted(batch.offsets)
            present = np.flatnonzero(offsets[1:] > offsets[:-1])
            self.offsets, self.shape = offsets, (int(offsets[-1]), 1)
            self._tails = Bootstrap(offsets[present + 1] - 1, "last_values", present)
        self.bootstraps = [self._tails]
        """In rising precedence, and all below `_terminal`."""
        self._terminal = [] if self._fillers is None else [self._fillers]
        if ended is not None:
            self._add_episode_ends(ended.reshape(-1).nonzero()[0])
        self._arrays: dict[str, Array] = {}

    def _add_episode_ends(self, flags: Array) -> None:
        batch, steps = self.batch, flags
        if self.kept is not None and self.offsets is not None:
            # A flag ends the valid step at or before it, in its trajectory. The first flag wins.
            steps = self.kept.searchsorted(flags, "right") - 1
            counts = steps >= self.offsets[batch.offsets.searchsorted(flags, "right") - 1]
            flags, steps = flags[counts], steps[counts]
            first = np.diff(steps, prepend=-1) > 0
            flags, steps = flags[first], steps[first]
        if "truncated" not in batch.per_step:
            self._terminal.append(steps)
            return
        if "terminated" in batch.per_step:
            terminal = batch.per_step["terminated"].take(flags)
            self._terminal.append(steps[terminal])
            flags, steps = flags[~terminal], steps[~terminal]
        if batch.autoreset != "next_step":
            self.bootstraps.append(Bootstrap(steps, "final_values", flags))
            return
        # The final observation is on the filler row. After the last row, that is `last_values`.
        fillers = flags + self.shape[1]
        if batch.lengths is None:
            arrived = fillers < batch.size
        else:
            arrived = fillers < batch.offsets[batch.offsets.searchsorted(flags, "right")]
        self.bootstraps.append(Bootstrap(steps[arrived], "values", fillers[arrived]))

    def __getitem__(self, field: str) -> Array:
        """A per-step field at the valid steps. Do not write to it."""
        if field not in self._arrays:
            array = self._gather(self.batch.per_step[field])
            if self._fillers is not None:
                array = array.copy()
                array.reshape(-1)[self._fillers] = 0
            self._arrays[field] = array
        return self._arrays[field]

    def __setitem__(self, field: str, array: Array) -> None:
        self._arrays[field] = array

    def __contains__(self, field: str) -> bool:
        return field in self.batch.per_step

    def setting(self, name: str) -> Any:
        """A γ or λ, as a scalar or an array that broadcasts against the steps."""
        value = getattr(self.batch.estimator, name)
        return value if type(value) is float else self._gather(value)

    def _gather(self, array: Array) -> Array:
        array = contiguous(array) if self.kept is None else array.take(self.kept)
        array = array.astype(self.dtype, copy=False)
        return array if self.offsets is None else array[:, None]

    def decay(self, factor: Any) -> Array:
        """`factor` at each step that passes credit back from the next, and 0 where a trace ends."""
        decay = np.empty(self.shape, self.dtype)
        decay[...] = factor
        flat = decay.reshape(-1)
        for bootstrap in self.bootstraps:
            flat[bootstrap.steps] = 0
        for steps in self._terminal:
            flat[steps] = 0
        return decay

    def bootstrap_values(self, bootstrap: Bootstrap) -> Any:
        """NaN stands in for an absent field, so that needing it shows in the answer."""
        _, field, entries = bootstrap
        array = self.batch.per_step.get(field, self.batch.per_trajectory.get(field))
        return np.nan if array is None else array.reshape(-1)[entries]

    def discounted_next(self, values: Array | None, gamma: float | Array) -> Array:
        """γ times the next step's entry of `values`, or times the bootstrap where a trace ends."""
        early = gamma if isinstance(gamma, float) else 1.0  # A scalar needs no pass of its own.
        if values is None:
            after = np.zeros(self.shape, self.dtype)
        else:
            after = np.empty(self.shape, self.dtype)
            np.multiply(values[1:], early, after[:-1])
        flat = after.reshape(-1)
        for bootstrap in self.bootstraps:
            flat[bootstrap.steps] = np.multiply(
                self.bootstrap_values(bootstrap), early, dtype=self.dtype
            )
        for steps in self._terminal:
            flat[steps] = 0
        if not isinstance(gamma, float):
            after *= gamma
        return after

    def episode_ends(self) -> Array:
        """The steps that end an episode whose bootstrap is known, in no order."""
        ends: list[Any] = [*self._terminal, *(other.steps for other in self.bootstraps[1:])]
        return np.concatenate([np.empty(0, int), *ends])

    def in_force(self, bootstrap: Bootstrap) -> Bootstrap:
        """The part of a bootstrap that no episode end overrides, with plain indices."""
        if bootstrap is not self._tails:
            return bootstrap
        steps, field, entries = bootstrap
        if isinstance(steps, slice) or isinstance(entries, slice):
            entries = np.arange(self.shape[1])
            steps = self.batch.size - self.shape[1] + entries
        ended = np.zeros(self.shape, bool).reshape(-1)
        ended[self.episode_ends()] = True
        running = ~ended[steps]
        return Bootstrap(steps[running], field, entries[running])

    def coordinates(self, step: int) -> tuple[int, int]:
        """The row and trajectory that a step came from."""
        return self.batch.coordinates(int(step if self.kept is None else self.kept[step]))

    def only_valid(self, array: Array) -> Array:
        """An output without the filler rows that stayed."""
        return array if self._fillers is None else array[self.valid]

    def restore(self, array: Array) -> Array:
        """An output in the form of the batch, with 0 at steps that were left out."""
        if self.kept is None:
            return array.reshape(self._batch_shape)
        spread = np.zeros(self.batch.size, array.dtype)
        spread[self.kept] = array.reshape(-1)
        return self.unpack(spread)

    def unpack(self, array: Array) -> Array:
        """Undo the packing of rows that had a mask."""
        if array.shape == self._batch_shape:
            return array
        return np.ascontiguousarray(array.reshape(self._batch_shape[::-1]).T)
