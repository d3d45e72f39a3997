"""The caller's axes, and the way between them and a flat list of trajectories."""

import math
from functools import lru_cache

import numpy as np

from advantaged.model.arrays import Array
from advantaged.model.errors import InvalidRolloutError

Shape = tuple[int, ...]


class Layout:
    """A rectangular rollout: `length` steps in each of `trajectories`.

    Inside, per-step arrays are either rows, [length, trajectories], or packed: one vector with
    the trajectories end to end. Errors inside are indexed (step, trajectory) or (trajectory,).
    """

    def __init__(self, shape: Shape, time_axis: int, packed: bool) -> None:
        self.shape = shape
        self.time_axis = time_axis
        self.packed = packed
        self.length = shape[time_axis]
        self.batch_shape = shape[:time_axis] + shape[time_axis + 1 :]
        self.trajectories = math.prod(self.batch_shape)
        others = [axis for axis in range(len(shape)) if axis != time_axis]
        self._order = (*others, time_axis) if packed else (time_axis, *others)
        self._inverse = tuple(self._order.index(axis) for axis in range(len(shape)))
        self._ordered_shape = tuple(shape[axis] for axis in self._order)
        self._flat_shape = (-1,) if packed else (self.length, self.trajectories)
        self._as_is = not packed and time_axis == 0 and len(shape) == 2

    @staticmethod
    def of(shape: Shape, time_axis: int, packed: bool | None = None) -> "Layout":
        """The layout of `rewards`; by default in the form that needs no copy."""
        if time_axis not in (0, 1):
            raise InvalidRolloutError("time_axis", f"is {time_axis!r:.40}; pass 0 or 1")
        if len(shape) <= time_axis:
            wanted = "[B, T, ...] with time_axis=1" if time_axis else "[T] or [T, *batch]"
            raise InvalidRolloutError("rewards", f"has shape {list(shape)}; pass {wanted}")
        return _layout(shape, int(time_axis), bool(time_axis) if packed is None else packed)

    def checked(self, field: str, array: Array, like: str = "rewards") -> Array:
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
        problem = f"has shape {list(array.shape)} but {like} has {list(self.shape)}; {mend}"
        raise InvalidRolloutError(field, problem)

    def checked_batch(self, field: str, array: Array, scalar: bool = True) -> Array:
        """`array` as a vector with one entry per trajectory."""
        if array.shape == self.batch_shape:
            return array.reshape(-1)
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
                problem += "; for one score per sample, pass rewards=scores[None]"
        raise InvalidRolloutError(field, problem)

    def flatten(self, array: Array) -> Array:
        if self._as_is:
            return array
        return array.transpose(self._order).reshape(self._flat_shape)

    def flatten_setting(self, field: str, array: Array) -> Array:
        """Like `flatten` for a γ or λ, whose axes may be 1. In rows, they stay 1 if they can."""
        if array.ndim != len(self.shape) or any(
            size not in (1, full) for size, full in zip(array.shape, self.shape, strict=True)
        ):
            raise InvalidRolloutError(
                field,
                f"has shape {list(array.shape)} but rewards has {list(self.shape)}; pass a "
                "scalar, or an array of that rank whose axes are full or 1",
            )
        if self.packed:
            return self.flatten(np.broadcast_to(array, self.shape))
        rows = array.transpose(self._order)
        if set(rows.shape[1:]) <= {1}:
            return rows.reshape(len(rows), 1)
        rows = np.broadcast_to(rows, (len(rows), *self.batch_shape))
        return rows.reshape(len(rows), self.trajectories)

    def restore(self, array: Array) -> Array:
        """The inverse of `flatten`."""
        if self._as_is:
            return array
        return np.ascontiguousarray(array.reshape(self._ordered_shape).transpose(self._inverse))

    def unpack(self, packed: Array, count: int) -> Array:
        """`count` rollouts of this shape, packed end to end, as [count, *shape]."""
        stack = packed.reshape(count, *self.batch_shape, self.length)
        if self.time_axis == len(self.batch_shape):
            return stack
        return np.ascontiguousarray(np.moveaxis(stack, -1, 1 + self.time_axis))

    def locate(self, error: InvalidRolloutError) -> InvalidRolloutError:
        """The error in the caller's coordinates."""
        if not error.index:
            return error
        *step, trajectory = error.index
        index = [*map(int, np.unravel_index(trajectory, self.batch_shape))]
        index[self.time_axis : self.time_axis] = step
        return error.at(index)


class RaggedLayout(Layout):
    """Trajectories of the given lengths that arrive packed."""

    def __init__(self, shape: Shape, time_axis: int, lengths: Array) -> None:
        if len(shape) != 1 or time_axis or lengths.ndim != 1:
            raise InvalidRolloutError("lengths", "and rewards must be vectors, with time_axis 0")
        whole = ((lengths >= 0) & (lengths <= shape[0])).all() and not (lengths % 1).any()
        if not whole or lengths.astype(np.int64).sum() != shape[0]:
            raise InvalidRolloutError("lengths", f"must be whole numbers that sum to {shape[0]}")
        super().__init__(shape, 0, packed=True)
        self.batch_shape = lengths.shape
        self.trajectories = len(lengths)


_layout = lru_cache(maxsize=1024)(Layout)
