"""The one form that formulas read: masks, episode ends and bootstraps, already resolved."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from advantaged.model.arrays import Array, DType, Shape
from advantaged.model.batch import Batch


class End(NamedTuple):
    """Steps that pass no credit back from the step below them, and what they bootstrap from."""

    steps: Array | slice
    bootstraps: Any = 0.0
    """NaN stands in for an absent field, so that needing it shows in the answer."""
    field: str = ""
    entries: Array | slice = slice(None)
    """Where in the batch's `field` the bootstraps are, for naming one that is bad."""


@dataclass(frozen=True, slots=True)
class Steps:
    """A batch's steps as [T, N] arrays, in which each step is followed by the one below it.

    Masked steps are left out. A single index is into the flattened array. Nothing here is ever
    written to.
    """

    shape: Shape
    dtype: DType
    inputs: Mapping[str, Any]
    """The fields that are read at valid steps, and the estimator's settings."""
    following: Array | None
    """What the first rows bootstrap from, unless an end says otherwise. None without values."""
    ends: tuple[End, ...]
    """A later one overrides an earlier. The first is every trajectory's last step."""

    # The rest leads back to the batch, and formulas do not read it.
    batch: Batch
    origins: Array | None
    """The batch's index of each step. None if they are the same."""
    counts: Array | None
    """How many times each step counts in the moments. None if each does once."""
    episode_ends: Array
    """The steps that a flag ends."""

    def __getitem__(self, name: str) -> Any:
        """A per-step field, or a setting as a scalar or an array that broadcasts against one."""
        return self.inputs[name]

    def decay(self, factor: float | Array) -> Array:
        """`factor` at each step that takes credit from the next, and 0 at each end."""
        decay = np.empty(self.shape, self.dtype)
        decay[...] = factor
        flat = decay.reshape(-1)
        for end in self.ends:
            flat[end.steps] = 0
        return decay

    def discounted_bootstraps(self, only_at_ends: bool = False) -> Array:
        """γ W_t, where W_t is the value that step t bootstraps from; or 0 away from the ends."""
        gamma = self.inputs.get("gamma", 1.0)
        scalar = gamma if type(gamma) is float else 1.0  # A scalar needs no pass of its own.
        if only_at_ends or self.following is None:
            discounted = np.zeros(self.shape, self.dtype)
        else:
            discounted = np.empty(self.shape, self.dtype)
            np.multiply(self.following, scalar, discounted[: len(self.following)])
        flat = discounted.reshape(-1)
        for end in self.ends:
            flat[end.steps] = end.bootstraps * scalar
        if scalar is not gamma:
            discounted *= gamma
        return discounted

    def ends_in_force(self) -> Array:
        """For each step, the position in `ends` of the one that holds there, or -1."""
        in_force = np.full(self.shape, -1, np.int8).reshape(-1)
        for position, end in enumerate(self.ends):
            in_force[end.steps] = position
        return in_force

    def coordinates(self, step: Any) -> tuple[Any, Any]:
        """The row and trajectory that one or more steps came from."""
        return self.batch.coordinates(step if self.origins is None else self.origins[step])

    def restore(self, array: Array, shape: Shape) -> Array:
        """An output as the batch of `shape` had its inputs, with 0 at steps that were left out."""
        if self.origins is None:
            return array.reshape(shape)
        packed = np.zeros(self.batch.size, array.dtype)
        packed[self.origins] = array.reshape(-1)
        return np.ascontiguousarray(packed.reshape(shape[::-1]).T)
