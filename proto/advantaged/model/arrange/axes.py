"""The caller's axes, and the way between them and a flat list of trajectories."""

import math
from abc import ABC, abstractmethod
from functools import lru_cache

import numpy as np

from advantaged.model.arrays import Array, Shape, as_counts
from advantaged.model.batch import Batch, Estimate
from advantaged.model.errors import InvalidRolloutError
from advantaged.model.result import Result


class Layout(ABC):
    """The way back from a batch to what the caller passed."""

    time_axis = 0

    @abstractmethod
    def restore(self, estimate: Estimate) -> Estimate:
        """The answer in the caller's shape. It may share the arrays of `estimate`."""

    @abstractmethod
    def locate(self, error: InvalidRolloutError) -> InvalidRolloutError:
        """The error in the caller's coordinates."""

    def result(self, estimate: Estimate, batch: Batch, normalize: bool = False) -> Result:
        """The whole answer. It takes over the arrays of `estimate`."""
        estimate.complete(batch.per_step.get("values"), normalize)
        whole = self.restore(estimate)
        advantages, returns, mask = whole.advantages, whole.returns, whole.mask
        assert returns is not None
        if mask is None:
            mask = np.empty(advantages.shape, bool)
            mask.fill(True)
        return Result(
            advantages, returns, mask, whole.moments, self.time_axis, normalize, whole.groups
        )


class Axes(Layout):
    """A rectangular rollout: `length` steps in each of `trajectories`."""

    def __init__(self, shape: Shape, time_axis: int, packed: bool) -> None:
        self.shape = shape
        self.time_axis = time_axis
        self.packed = packed
        self.length = shape[time_axis]
        self.batch_shape = shape[:time_axis] + shape[time_axis + 1 :]
        self.trajectories = math.prod(self.batch_shape)
        self.flat_shape: Shape = (math.prod(shape),) if packed else (self.length, self.trajectories)
        others = [axis for axis in range(len(shape)) if axis != time_axis]
        self._order = (*others, time_axis) if packed else (time_axis, *others)
        self._inverse = tuple(self._order.index(axis) for axis in range(len(shape)))
        self._ordered_shape = tuple(shape[axis] for axis in self._order)
        self.is_flat = time_axis == 0 and shape == self.flat_shape
        """Whether the caller's per-step arrays have the batch's form already."""

    @staticmethod
    def of(shape: Shape, time_axis: int, packed: bool | None = None) -> "Axes":
        """The axes of `rewards`; by default in the form that needs no copy."""
        if type(time_axis) is not int and time_axis in range(-len(shape), len(shape)):
            time_axis = int(time_axis)
        return (_remembered_axes if type(time_axis) is int else _axes)(shape, time_axis, packed)

    def lengths(self) -> Array | None:
        return np.full(self.trajectories, self.length) if self.packed else None

    def checked(self, field: str, array: Array) -> Array:
        """`array`, if it has one entry per step."""
        if array.shape == self.shape:
            return array
        axis = self.time_axis
        if array.shape == (*self.shape[:axis], self.length + 1, *self.shape[axis + 1 :]):
            mend = "pass the last row as last_values" if field == "values" else "drop the extra row"
        elif np.squeeze(array).shape == tuple(size for size in self.shape if size != 1):
            mend = "add or drop the axis of length 1, since nothing is broadcast"
        elif array.shape == self.shape[::-1]:
            mend = "transpose it"
        else:
            mend = "pass one entry per step"
        problem = f"has shape {list(array.shape)} but rewards has {list(self.shape)}; {mend}"
        raise InvalidRolloutError(field, problem)

    def per_step(self, field: str, array: Array, scalar: bool = False) -> Array:
        """`array` in the batch's form."""
        if scalar and not array.ndim:
            return np.broadcast_to(array, self.flat_shape)
        return self.checked(field, array).transpose(self._order).reshape(self.flat_shape)

    def per_trajectory(self, field: str, array: Array, scalar: bool = False) -> Array:
        """`array` as a vector."""
        if array.shape == self.batch_shape:
            return array if array.ndim == 1 else array.reshape(-1)
        if scalar and not array.ndim:
            return np.full(self.trajectories, array)
        problem = (
            f"has shape {list(array.shape)}; pass one entry per trajectory, in shape "
            f"{list(self.batch_shape)}{', or a scalar' if scalar else ''}"
        )
        if array.shape == (self.length,) and self.time_axis == 0:
            if self.batch_shape:
                problem += "; if rewards is [B, T], set time_axis=1"
            elif field == "groups":
                problem += "; for one score per sample, use Rollout.from_responses(scores=...)"
        raise InvalidRolloutError(field, problem)

    def setting(self, name: str, array: Array) -> tuple[bool, Array]:
        """Whether a γ or λ varies with time, and its array per step or else per trajectory."""
        require_broadcastable(name, array, self.shape)
        if array.shape[self.time_axis] != 1:
            return True, self.per_step(name, np.broadcast_to(array, self.shape))
        return False, np.broadcast_to(array.squeeze(self.time_axis), self.batch_shape).reshape(-1)

    def unflatten(self, array: Array) -> Array:
        return np.ascontiguousarray(array.reshape(self._ordered_shape).transpose(self._inverse))

    def restore(self, estimate: Estimate) -> Estimate:
        if self.is_flat and estimate.groups is None:
            return estimate
        returns, mask, groups = estimate.returns, estimate.mask, estimate.groups
        return Estimate(
            self.unflatten(estimate.advantages),
            None if returns is None else self.unflatten(returns),
            None if mask is None else self.unflatten(mask),
            estimate.moments,
            groups and groups.map(lambda each: each.reshape(self.batch_shape)),
        )

    def locate(self, error: InvalidRolloutError) -> InvalidRolloutError:
        if not error.index:
            return error
        *step, trajectory = error.index
        index = [*map(int, np.unravel_index(trajectory, self.batch_shape))]
        index[self.time_axis : self.time_axis] = step
        return error.at(index)


class Ragged(Axes):
    """Trajectories of the given lengths that are packed already, as the schema allows."""

    def __init__(self, shape: Shape, time_axis: int, lengths: Array) -> None:
        if len(shape) != 1 or time_axis not in (0, -1) or lengths.ndim != 1:
            raise InvalidRolloutError("lengths", "and rewards must be vectors, with time_axis 0")
        self._lengths = as_counts("lengths", lengths).astype(np.int64, copy=False)
        if self._lengths.sum() != shape[0]:
            raise InvalidRolloutError("lengths", f"must be whole numbers that sum to {shape[0]}")
        super().__init__(shape, 0, packed=True)
        self.batch_shape = lengths.shape
        self.trajectories = len(lengths)

    def lengths(self) -> Array:
        return self._lengths

    def setting(self, name: str, array: Array) -> tuple[bool, Array]:
        if array.shape == (self.trajectories, 1):
            return False, array.reshape(-1)
        require_broadcastable(name, array, self.shape)
        return True, np.broadcast_to(array, self.shape)


class ResponseRows(Ragged):
    """Responses that are packed already. An index starts with the row."""

    def checked(self, field: str, array: Array) -> Array:
        if array.shape != self.shape:
            problem = (
                f"has shape {list(array.shape)}; pass one entry for each of {self.length} steps"
            )
            raise InvalidRolloutError(field, problem)
        return array

    def per_trajectory(self, field: str, array: Array, scalar: bool = False) -> Array:
        if array.shape != self.batch_shape:
            problem = (
                f"has shape {list(array.shape)}; pass one entry per row, {list(self.batch_shape)}"
            )
            raise InvalidRolloutError(field, problem)
        return array

    def locate(self, error: InvalidRolloutError) -> InvalidRolloutError:
        return error.at(error.index[::-1])


def require_broadcastable(name: str, array: Array, shape: Shape) -> None:
    if array.ndim != len(shape) or any(
        size not in (1, full) for size, full in zip(array.shape, shape, strict=True)
    ):
        raise InvalidRolloutError(
            name,
            f"has shape {list(array.shape)} but the steps have {list(shape)}; pass a scalar, or an "
            "array of that rank whose axes are full or 1",
        )


def _axes(shape: Shape, time_axis: int, packed: bool | None) -> Axes:
    if not shape:
        raise InvalidRolloutError("rewards", "has shape []; pass [T] or [T, *batch]")
    if time_axis not in range(-len(shape), len(shape)):
        problem = (
            f"is {time_axis!r:.40}, but rewards has shape {list(shape)}; pass its axis of time"
        )
        raise InvalidRolloutError("time_axis", problem)
    time_axis %= len(shape)
    return Axes(shape, time_axis, time_axis > 0 if packed is None else packed)


_remembered_axes = lru_cache(maxsize=1024)(_axes)
