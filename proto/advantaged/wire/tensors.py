"""The one tensor codec."""

import math
from collections.abc import Sequence
from enum import Enum, auto
from functools import lru_cache

import numpy as np

from advantaged.model.arrays import (
    BOOL,
    FLOAT32,
    FLOAT64,
    Array,
    DType,
    Shape,
    as_counts,
    as_floats,
    contiguous,
)
from advantaged.model.errors import InvalidRolloutError, TooLargeError
from advantaged.v1 import advantage_pb2 as pb
from advantaged.wire.frames import Fields, Payload, Plan

MAX_AXES = 16

_STORED: dict[int, DType] = {
    pb.DTYPE_FLOAT32: np.dtype("<f4"),
    pb.DTYPE_FLOAT64: np.dtype("<f8"),
    pb.DTYPE_FLOAT16: np.dtype("<f2"),
    pb.DTYPE_BFLOAT16: np.dtype("<u2"),
    pb.DTYPE_INT32: np.dtype("<i4"),
    pb.DTYPE_INT64: np.dtype("<i8"),
    pb.DTYPE_UINT8: np.dtype("u1"),
    pb.DTYPE_BITS: np.dtype("u1"),
}
# Only these are written. They are little-endian, as every machine that gRPC ships for is.
_WRITTEN = {
    BOOL: pb.DTYPE_UINT8,
    **{
        _STORED[code]: code
        for code in (
            pb.DTYPE_FLOAT32,
            pb.DTYPE_FLOAT64,
            pb.DTYPE_INT32,
            pb.DTYPE_INT64,
            pb.DTYPE_UINT8,
        )
    },
}
_SAMPLE = 512


class Style(Enum):
    """Where a written tensor keeps its elements."""

    PAYLOAD = auto()
    DATA = auto()
    NUMBERS = auto()


class TensorWriter(Payload):
    """Describes the tensors of one message."""

    def __init__(self, style: Style = Style.PAYLOAD) -> None:
        super().__init__()
        self.style = style

    def write(self, array: Array) -> Fields:
        code, shape = _WRITTEN[array.dtype], array.shape
        if self.style is Style.PAYLOAD:
            if array.dtype == BOOL:
                code, array = pb.DTYPE_BITS, np.packbits(contiguous(array), None, "little")
            return _in_payload(code, shape, self.add(array))
        elements: tuple[str, object] = "data", array.tobytes()
        if self.style is Style.NUMBERS:
            elements = "numbers", array.astype(FLOAT64).ravel().tolist()
        return Fields((("dtype", code), ("shape", shape), elements))

    def write_maybe_sparse(self, array: Array) -> Fields:
        """Only the floats that are not 0, with their positions, if they are under a quarter."""
        if 2 * np.count_nonzero(array.flat[:_SAMPLE]) > _SAMPLE:
            return self.write(array)
        array = contiguous(array)
        nonzero = array.reshape(-1).view(f"i{array.itemsize}") != 0  # As bits, -0.0 is kept.
        if 4 * np.count_nonzero(nonzero) > array.size:
            return self.write(array)
        positions = nonzero.nonzero()[0]
        dtype, _, elements = self.write(array.take(positions))
        where = "positions", self.write(positions.astype(np.int32))
        return Fields((dtype, ("shape", array.shape), elements, where))


@lru_cache(4096)
def _in_payload(code: int, shape: Shape, offset: int) -> Fields:
    return Fields((("dtype", code), ("shape", shape), ("payload_offset", offset)))


class TensorReader:
    """Plans how to read tensors. It allocates only for elements that really arrived."""

    def __init__(self, max_elements: float = math.inf) -> None:
        self._max_elements = max_elements

    def plan(
        self, field: str, tensor: pb.Tensor, scalar: bool = False, flags: bool = False
    ) -> Plan[Array]:
        """The array is not to be written to. With `scalar`, a lone number is not a vector."""
        shape = self.shape(field, tensor.shape)
        if tensor.dtype == pb.DTYPE_BITS and not flags:
            raise InvalidRolloutError(field, "has DTYPE_BITS, which is for flags only")
        if tensor.HasField("positions"):
            return self._plan_sparse(field, tensor, shape)
        return self._plan_elements(field, tensor, shape, scalar)

    def _plan_sparse(self, field: str, tensor: pb.Tensor, shape: Shape) -> Plan[Array]:
        self.require_within_limit(field, shape)
        given, size = tensor.positions, math.prod(shape)
        count = tuple(given.shape) or (len(given.numbers),)
        if len(count) != 1 or given.HasField("positions") or given.dtype == pb.DTYPE_BITS:
            raise InvalidRolloutError(field, "has positions that are not a plain vector")
        read_positions = self._plan_elements(field, given, count)
        read_elements = self._plan_elements(field, tensor, count)

        def read(payload: memoryview) -> Array:
            if size > len(payload):  # A few bytes must not claim a large array.
                problem = f"has positions for {size} entries, but the payload has fewer bytes"
                raise InvalidRolloutError(field, f"{problem}; send every element")
            positions, elements = as_counts(field, read_positions(payload)), read_elements(payload)
            if (np.diff(positions, append=size) <= 0).any():
                raise InvalidRolloutError(field, f"has positions that do not rise, below {size}")
            dense = np.zeros(size, elements.dtype)
            dense[positions] = elements
            return dense.reshape(shape)

        return read

    def _plan_elements(
        self, field: str, tensor: pb.Tensor, shape: Shape, scalar: bool = False
    ) -> Plan[Array]:
        code = tensor.dtype
        data, numbers, in_payload = tensor.data, tensor.numbers, tensor.HasField("payload_offset")
        if bool(data) + bool(numbers) + in_payload > 1:
            raise InvalidRolloutError(
                field, "has more than one of data, numbers and payload_offset"
            )
        if code not in _STORED and (code or data or in_payload):
            raise InvalidRolloutError(field, f"has dtype {code}, which is not a known Dtype")
        if in_payload:
            return self._plan_bytes(field, code, shape, tensor.payload_offset)
        if data or (code and not numbers):
            self._require(field, shape, len(data), _nbytes(code, shape), "bytes")
            array = self._plan_bytes(field, code, shape, 0)(memoryview(data))
        else:
            if not shape and not (scalar and len(numbers) == 1):
                shape = (len(numbers),)
            self._require(field, shape, len(numbers), math.prod(shape), "numbers")
            dtype = FLOAT32 if code == pb.DTYPE_FLOAT32 else FLOAT64
            array = as_floats(field, np.fromiter(numbers, FLOAT64), dtype).reshape(shape)
        return lambda _: array

    def _plan_bytes(self, field: str, code: int, shape: Shape, offset: int) -> Plan[Array]:
        dtype, nbytes, count = _STORED[code], _nbytes(code, shape), math.prod(shape)
        stop = offset + nbytes
        too_large = _extent(shape) > self._max_elements

        def read(payload: memoryview) -> Array:
            if stop > len(payload) or too_large:
                self._require(field, shape, len(payload[offset:stop]), nbytes, "bytes")
                return np.empty(shape, BOOL if code == pb.DTYPE_BITS else dtype)  # It has no entry.
            if code == pb.DTYPE_BITS:
                bits = np.ndarray(nbytes, dtype, payload, offset)
                return np.ndarray(shape, BOOL, np.unpackbits(bits, None, count, "little"))
            array: Array = np.ndarray(shape, dtype, payload, offset)
            if code == pb.DTYPE_BFLOAT16:
                return np.asarray(array.astype(np.uint32) << np.uint32(16)).view(FLOAT32)
            return array if array.flags.aligned else array.copy()

        return read

    @staticmethod
    def shape(field: str, sizes: Sequence[int]) -> Shape:
        if len(sizes) > MAX_AXES:
            raise InvalidRolloutError(field, f"has {len(sizes)} axes; the most is {MAX_AXES}")
        return tuple(sizes[:])

    def require_within_limit(self, field: str, shape: Shape) -> None:
        if _extent(shape) > self._max_elements:
            raise TooLargeError(
                field,
                f"has shape {list(shape)}, over the server's limit of {self._max_elements} steps "
                "in a message (max_request_steps); send fewer trajectories at a time",
            )

    def _require(self, field: str, shape: Shape, got: int, need: int, unit: str) -> None:
        if got != need:
            raise InvalidRolloutError(
                field, f"has {got} {unit}, but its shape {list(shape)} needs {need:.16g}"
            )
        self.require_within_limit(field, shape)


def _nbytes(code: int, shape: Shape) -> int:
    count = math.prod(shape)
    return (count + 7) // 8 if code == pb.DTYPE_BITS else count * _STORED[code].itemsize


def _extent(shape: Shape) -> int:
    """An axis of 0 does not excuse the others: work is also done per trajectory."""
    return math.prod(filter(None, shape))
