"""Checked inputs in a plain form, and the answer to them in the same form."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from advantaged.model.arrays import FLOAT64, Array, DType, Shape, snapshot
from advantaged.model.estimators import Estimator
from advantaged.model.moments import Moments
from advantaged.model.result import GroupStats, standardize


@dataclass(eq=False, slots=True)
class Batch:
    """Trajectories whose shapes, dtypes and flags are known to be right.

    Per-step arrays are rows, [T, N], or, with `lengths`, packed end to end in one vector. They may
    be views of the caller's memory. An error about a batch is indexed (step, trajectory) or
    (trajectory,).
    """

    inputs: type
    """The class that declares its fields: Rollout or PackedResponses."""
    per_step: dict[str, Array]
    per_trajectory: dict[str, Array]
    """Beside the fields, these two hold the estimator's settings that are arrays."""
    options: dict[str, Any]
    """Those that are stated."""
    estimator: Estimator
    shape: Shape
    dtype: DType
    """Of the answer."""
    lengths: Array | None = None

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1] if self.lengths is None else self.shape[0]

    @property
    def trajectories(self) -> int:
        return self.shape[1] if self.lengths is None else len(self.lengths)

    @property
    def grouped(self) -> bool:
        """Whether it is for a group estimator, the only kind for which `groups` is kept."""
        return "groups" in self.per_trajectory

    @property
    def nbytes(self) -> int:
        return sum([a.nbytes for a in (*self.per_step.values(), *self.per_trajectory.values())])

    def offsets(self) -> Array:
        """Where each trajectory starts once packed, and then where the last one ends."""
        if self.lengths is None:
            return np.arange(self.trajectories + 1) * self.shape[0]
        return np.concatenate([[0], np.cumsum(self.lengths)])

    def coordinates(self, flat_index: Any) -> tuple[Any, Any]:
        """The step and trajectory of one or more entries of a per-step array."""
        if self.lengths is None:
            return flat_index // self.shape[1], flat_index % self.shape[1]
        offsets = self.offsets()
        trajectory = offsets.searchsorted(flat_index, "right") - 1
        return flat_index - offsets[trajectory], trajectory

    def sums(self, per_step: Array) -> Array:
        """The float64 sum over each trajectory."""
        if self.lengths is None:
            return np.asarray(per_step.sum(axis=0, dtype=FLOAT64))
        sums, present = np.zeros(self.trajectories), self.lengths > 0
        sums[present] = np.add.reduceat(per_step, self.offsets()[:-1][present], dtype=FLOAT64)
        return sums

    def spread(self, per_trajectory: Array) -> Array:
        """Each trajectory's entry at each of its steps."""
        if self.lengths is None:
            return np.tile(per_trajectory, (self.shape[0], 1))
        return np.repeat(per_trajectory, self.lengths)

    def packed(self) -> "Batch":
        if self.lengths is not None:
            return self
        return replace(
            self,
            per_step={name: array.T.ravel() for name, array in self.per_step.items()},
            shape=(self.size,),
            lengths=np.full(self.shape[1], self.shape[0]),
        )

    def detach(self) -> None:
        """Stop depending on the caller's memory."""
        self.per_step = {name: snapshot(array) for name, array in self.per_step.items()}
        self.per_trajectory = {name: snapshot(a) for name, a in self.per_trajectory.items()}


@dataclass(eq=False, slots=True)
class Estimate:
    """A batch's answer, without what can be derived from the batch."""

    advantages: Array
    returns: Array | None
    """None stands for advantages + values."""
    mask: Array | None
    """None stands for all True."""
    moments: Moments
    groups: GroupStats | None = None

    @classmethod
    def empty(cls, batch: Batch) -> "Estimate":
        """The answer to a batch with no steps."""
        nothing, groups = np.empty(batch.shape, batch.dtype), None
        if batch.grouped:
            groups = GroupStats(*(np.empty(0, dtype) for dtype in (float, float, int, bool)))
        return cls(nothing, nothing.copy(), None, Moments(), groups)

    def writable(self) -> "Estimate":
        """The same with numbers of its own, where they were views of a message."""
        returns = None if self.returns is None else self.returns.copy()
        return Estimate(self.advantages.copy(), returns, self.mask, self.moments, self.groups)

    def complete(self, values: Array | None, normalize: bool) -> None:
        """Derive the returns, and then normalize the advantages in place if asked to."""
        advantages, mask = self.advantages, self.mask
        if self.returns is None:
            assert values is not None
            if mask is None:
                self.returns = advantages + values
            else:  # Masked values may be anything.
                self.returns = np.where(mask, values, 0)
                self.returns += advantages
        if normalize:
            standardize(advantages, mask, self.moments)
