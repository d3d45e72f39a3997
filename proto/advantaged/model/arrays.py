"""Arrays as users hold them, turned into NumPy."""

import reprlib
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from advantaged.model.errors import InvalidRolloutError, NonFiniteError

Array: TypeAlias = NDArray[Any]
ArrayLike: TypeAlias = Any
"""A NumPy or JAX array, a torch tensor, a number, or nested lists of them."""
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
BOOL: DType = np.dtype(np.bool_)


def as_numbers(field: str, value: ArrayLike) -> Array:
    """`value` as an array of booleans, integers or floats; a view where possible."""
    if type(value) is np.ndarray and value.dtype.kind in "fbiu":
        return value
    try:
        array = _to_numpy(value)
        if array.dtype.kind == "O" and not any(isinstance(x, str | bytes) for x in array.flat):
            array = array.astype(FLOAT64)
        elif array.dtype.kind == "V" and np.can_cast(array.dtype, FLOAT32):  # JAX's bfloat16
            array = array.astype(FLOAT32)
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        problem = f"is not a rectangular array of numbers ({str(error)[:160]})"
        if isinstance(error, ValueError):
            problem += (
                "; pad trajectories of different lengths and mask them, or use compute_episodes"
            )
        raise InvalidRolloutError(field, problem) from None
    if array.dtype.kind not in "fbiu":
        raise InvalidRolloutError(field, f"has dtype {array.dtype.name}; pass real numbers")
    return array


def _to_numpy(value: ArrayLike) -> Array:
    if hasattr(value, "detach"):  # torch
        value = value.detach().cpu()
        if value.is_floating_point() and value.element_size() < 4:
            value = value.float()
        return np.asarray(value.numpy(force=True))
    if hasattr(value, "filled") and value.mask.any():  # numpy.ma: what it hides is not data.
        return np.asarray(value.astype(float_dtype(value)).filled(np.nan))
    if isinstance(value, list | tuple) and not set(map(type, value)) <= {float, int, bool}:
        value = [_to_numpy(item) for item in value]
    return np.asarray(value)


def float_dtype(array: Array) -> DType:
    """The dtype of results that derive from `array`."""
    return FLOAT64 if array.dtype.kind == "f" and array.itemsize >= 8 else FLOAT32


def is_single(array: Array) -> bool:
    """Whether the numbers have been rounded to float32 or narrower. Integers are exact."""
    return array.dtype.kind == "f" and array.itemsize < 8


def has_single(value: ArrayLike) -> bool:
    """The same for any part of it, since a list's float32 items widen beside a None."""
    if isinstance(value, list | tuple):
        return any(has_single(item) for item in value if type(item) not in (float, int))
    dtype = str(getattr(value, "dtype", ""))  # NumPy, torch and JAX all name theirs alike.
    return "float" in dtype and not dtype.endswith(("64", "128"))


def as_floats(field: str, value: ArrayLike, dtype: DType) -> Array:
    if type(value) is np.ndarray and value.dtype is dtype:
        return value
    array = as_numbers(field, value)
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):  # What overflows is refused later, if it matters.
        return array.astype(dtype)


def as_flags(field: str, value: ArrayLike) -> Array:
    array = as_numbers(field, value)
    if array.dtype == BOOL:
        return array
    with np.errstate(all="ignore"):
        flags = np.asarray(array == 1)
        if np.count_nonzero(flags) != np.count_nonzero(array != 0):
            index = first_index(~flags & (array != 0))
            raise InvalidRolloutError(field, f"is {array[index]}; a flag is 0 or 1", index)
    return flags


def as_counts(field: str, value: ArrayLike) -> Array:
    """Whole numbers from 0, as int64. Flags stay as they are."""
    array = as_numbers(field, value)
    if array.dtype == BOOL:
        return array
    with np.errstate(all="ignore"):
        counts = array.astype(np.int64, copy=False)
        if (bad := (counts != array) | (counts < 0) | (counts >= 2**32)).any():
            index = first_index(bad)
            problem = f"is {array[index]}; a count is a whole number, from 0 and below 2**32"
            raise InvalidRolloutError(field, problem, index)
    return counts


def as_switch(field: str, value: ArrayLike) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise InvalidRolloutError(field, "must be True or False")
    return bool(value)


def as_ids(field: str, value: ArrayLike) -> Array:
    """Ids, as int64 or as an object array of integers and strings."""
    if hasattr(value, "filled") and value.mask.any():
        raise InvalidRolloutError(field, "is masked; pass an id", first_index(value.mask))
    # A list goes through objects, since NumPy would make 1 and "1" one string.
    array = np.array(_plain(value), object) if isinstance(value, list | tuple) else _to_numpy(value)
    if array.dtype.kind in "bi" or (array.dtype.kind == "u" and array.max(initial=0) < 2**63):
        return array.astype(np.int64, copy=False)
    ids = np.empty(array.size, object)
    for i, item in enumerate(_plain(array.ravel().tolist())):
        if isinstance(item, float) and item.is_integer() and abs(item) < 2**53:
            item = int(item)
        if not isinstance(item, int | str | bytes):
            problem = f"is {reprlib.repr(item)}; an id is an integer or a string"
            raise InvalidRolloutError(field, problem, map(int, np.unravel_index(i, array.shape)))
        ids[i] = item
    return ids.reshape(array.shape)


def _plain(value: ArrayLike) -> Any:
    """Nested lists, with Python's own numbers in place of arrays and tensors."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def id_codes(ids: Array) -> Array:
    """A vector of ids, renumbered from 0 in order of first appearance."""
    if ids.dtype.kind == "O":
        codes: dict[object, int] = {}
        return np.array([codes.setdefault(item, len(codes)) for item in ids], np.int64)
    _, first, inverse = np.unique(ids, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[inverse]


def require_finite(field: str, array: Array, used: Array) -> None:
    if (bad := ~np.isfinite(array) & used).any():
        index = first_index(bad)
        raise NonFiniteError(field, f"is {array[index]}; it must be finite", index)


def first_index(flags: Array) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(np.argmax(flags), flags.shape)))


def copy_into(target: Array, source: Array) -> None:
    """`target[...] = source`, several times faster on a few columns of a wide array."""
    if (
        source.ndim == 2
        and source.size > 4096
        and source.dtype == target.dtype
        and source.strides[1] == target.strides[1] == source.itemsize
    ):
        row = np.dtype((np.void, source.shape[1] * source.itemsize))
        target, source = target.view(row), source.view(row)
    target[...] = source


def snapshot(array: Array) -> Array:
    """A copy, not to be written to. A small one keeps the GIL, whose handover would cost more."""
    if array.size > 65536 or array.dtype.kind == "O":
        return array.copy()
    return np.ndarray(array.shape, array.dtype, array.tobytes())


def contiguous(array: Array) -> Array:
    if array.flags.c_contiguous:
        return array
    copy = np.empty(array.shape, array.dtype)
    copy_into(copy, array)
    return copy
