"""A checked rollout in one of two plain forms, and the answer to it in the same form."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from advantaged.model.arrays import Array, DType, snapshot
from advantaged.model.estimators import Estimator
from advantaged.model.layout import Layout
from advantaged.model.moments import Moments
from advantaged.model.result import Result, standardize


@dataclass(eq=False)
class Batch:
    """Trajectories whose shapes, dtypes and flags are known to be right.

    Per-step arrays are rows, [T, N], or, with `lengths`, packed end to end in one vector. The
    estimator's arrays broadcast against them. All may be views of the caller's memory.
    """

    per_step: dict[str, Array]
    per_trajectory: dict[str, Array]
    lengths: Array | None
    autoreset: str | None
    estimator: Estimator

    @property
    def shape(self) -> tuple[int, ...]:
        return self.per_step["rewards"].shape

    @property
    def size(self) -> int:
        return self.per_step["rewards"].size

    @property
    def dtype(self) -> DType:
        return self.per_step["rewards"].dtype

    @property
    def trajectories(self) -> int:
        return self.shape[1] if self.lengths is None else len(self.lengths)

    @property
    def nbytes(self) -> int:
        return sum(a.nbytes for a in (*self.per_step.values(), *self.per_trajectory.values()))

    @cached_property
    def offsets(self) -> Array:
        """Where each trajectory starts once packed, and then where the last one ends."""
        if self.lengths is None:
            return np.arange(self.trajectories + 1) * self.shape[0]
        return np.concatenate([[0], np.cumsum(self.lengths)])

    def coordinates(self, flat_index: int) -> tuple[int, int]:
        """The step and trajectory of an entry of a per-step array."""
        if self.lengths is None:
            return divmod(flat_index, self.shape[1])
        trajectory = int(np.searchsorted(self.offsets, flat_index, "right")) - 1
        return flat_index - int(self.offsets[trajectory]), trajectory

    def pack(self, setting: Array) -> Array:
        """One of the estimator's arrays, as the packed form has it."""
        return np.broadcast_to(setting, self.shape).T.ravel()

    def packed(self) -> "Batch":
        if self.lengths is not None:
            return self
        return Batch(
            {name: array.T.ravel() for name, array in self.per_step.items()},
            self.per_trajectory,
            np.full(self.shape[1], self.shape[0]),
            self.autoreset,
            self.estimator.with_arrays(lambda _, array: self.pack(array)),
        )

    def copy(self) -> "Batch":
        """A batch that no longer depends on the caller's memory."""
        return Batch(
            {name: snapshot(array) for name, array in self.per_step.items()},
            {name: snapshot(array) for name, array in self.per_trajectory.items()},
            self.lengths,
            self.autoreset,
            self.estimator,
        )


@dataclass(eq=False, slots=True)
class Estimate:
    """A batch's answer, without what can be derived from the batch."""

    advantages: Array
    returns: Array | None
    """None stands for advantages + values."""
    mask: Array | None
    """None stands for all True."""
    moments: Moments

    @classmethod
    def empty(cls, batch: Batch) -> "Estimate":
        """The answer to a batch with no steps."""
        nothing = np.empty(batch.shape, batch.dtype)
        return cls(nothing, nothing.copy(), None, Moments())

    def copy(self) -> "Estimate":
        """The same with writable numbers of its own."""
        returns = None if self.returns is None else self.returns.copy()
        return Estimate(self.advantages.copy(), returns, self.mask, self.moments)

    def complete(self, values: Array | None, normalize: bool = False) -> Result:
        """Derive the rest. The result takes over the arrays."""
        advantages, returns, mask = self.advantages, self.returns, self.mask
        if returns is None:
            assert values is not None
            if mask is None:
                returns = advantages + values
            else:  # Masked values may be anything.
                returns = np.add(advantages, values, out=np.zeros_like(advantages), where=mask)
        if normalize:
            standardize(advantages, mask, self.moments)
        if mask is None:
            mask = np.empty(advantages.shape, bool)
            mask.fill(True)
        return Result(advantages, returns, mask, self.moments, 0, normalize)

    def result(self, layout: Layout, values: Array | None, normalize: bool = False) -> Result:
        """The whole answer in the caller's shape."""
        result = self.complete(values, normalize)
        result.advantages = layout.restore(result.advantages)
        result.returns = layout.restore(result.returns)
        result.mask = layout.restore(result.mask)
        result.time_axis = layout.time_axis
        return result
