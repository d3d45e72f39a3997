"""The one tensor codec."""

import math
from collections.abc import Sequence
from enum import Enum, auto

import numpy as np

from advantaged.model.arrays import BOOL, FLOAT32, FLOAT64, Array, DType, contiguous
from advantaged.model.errors import InvalidRolloutError, TooLargeError
from advantaged.v1 import advantage_pb2 as pb
from advantaged.wire.frames import Payload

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
_WRITTEN = {
    FLOAT32: pb.DTYPE_FLOAT32,
    FLOAT64: pb.DTYPE_FLOAT64,
    np.dtype(np.int64): pb.DTYPE_INT64,
    BOOL: pb.DTYPE_UINT8,
}
_FLAGS = ("terminated", "truncated", "mask", "starts_with_reset")


class Style(Enum):
    """Where a written tensor keeps its elements."""

    PAYLOAD = auto()
    DATA = auto()
    NUMBERS = auto()


class TensorWriter(Payload):
    """Fills in the tensors of one message."""

    def __init__(self, style: Style = Style.PAYLOAD) -> None:
        super().__init__()
        self.style = style

    def write(self, tensor: pb.Tensor, array: Array) -> None:
        tensor.shape.extend(array.shape)
        dtype = _WRITTEN[array.dtype]
        if self.style is Style.NUMBERS:
            tensor.numbers.extend(array.astype(FLOAT64).ravel().tolist())
        elif self.style is Style.DATA:
            tensor.data = array.astype(_STORED[dtype], copy=False).tobytes()
        elif array.dtype == BOOL:
            dtype = pb.DTYPE_BITS
            tensor.payload_offset = self.add(np.packbits(contiguous(array), None, "little"))
        else:
            tensor.payload_offset = self.add(array.astype(_STORED[dtype], copy=False))
        tensor.dtype = dtype


class TensorReader:
    """Reads the tensors of one message. It allocates only for elements that really arrived."""

    def __init__(self, payload: memoryview, max_elements: float = math.inf) -> None:
        self._payload = payload
        self._max_elements = max_elements

    def read(self, field: str, tensor: pb.Tensor, scalar: bool = False) -> Array:
        """A read-only array. With `scalar`, one number with no shape is not a vector."""
        code, shape = tensor.dtype, self.shape(field, tensor.shape)
        data, numbers, in_payload = tensor.data, tensor.numbers, tensor.HasField("payload_offset")
        if bool(data) + bool(numbers) + in_payload > 1:
            raise InvalidRolloutError(
                field, "has more than one of data, numbers and payload_offset"
            )
        if code not in _STORED and (code or data or in_payload):
            raise InvalidRolloutError(field, f"has dtype {code}, which is not a known Dtype")
        if not data and not in_payload and (numbers or not code):
            if not shape and not (scalar and len(numbers) == 1):
                shape = (len(numbers),)
            self._require(field, shape, len(numbers), math.prod(shape), "numbers")
            with np.errstate(over="ignore"):
                dtype = FLOAT32 if code == pb.DTYPE_FLOAT32 else FLOAT64
                return np.fromiter(numbers, FLOAT64).astype(dtype, copy=False).reshape(shape)

        count = math.prod(shape)
        nbytes = count * _STORED[code].itemsize
        if code == pb.DTYPE_BITS:
            if field not in _FLAGS:
                raise InvalidRolloutError(field, "has DTYPE_BITS, which is for flags only")
            nbytes = (count + 7) // 8
        buffer: bytes | memoryview = data
        if in_payload:
            offset = tensor.payload_offset
            buffer = self._payload[offset : offset + nbytes]
        self._require(field, shape, len(buffer), nbytes, "bytes")
        array = np.frombuffer(buffer, _STORED[code])
        if code == pb.DTYPE_BITS:
            array = np.unpackbits(array, None, count, "little").view(BOOL)
        elif code == pb.DTYPE_BFLOAT16:
            array = (array.astype(np.uint32) << 16).view(FLOAT32)
        elif not array.flags.aligned:
            array = array.copy()
        return array.reshape(shape)

    @staticmethod
    def shape(field: str, sizes: Sequence[int]) -> tuple[int, ...]:
        if len(sizes) > MAX_AXES:
            raise InvalidRolloutError(field, f"has {len(sizes)} axes; the most is {MAX_AXES}")
        return tuple(sizes[:])

    def require_within_limit(self, field: str, shape: tuple[int, ...]) -> None:
        # An axis of 0 does not excuse the others: work is also done per trajectory.
        if (math.prod(shape) or math.prod(filter(None, shape))) > self._max_elements:
            raise TooLargeError(
                field,
                f"has shape {list(shape)}, over the server's limit of {self._max_elements} steps "
                "in a message (max_request_steps); send fewer trajectories at a time",
            )

    def _require(self, field: str, shape: tuple[int, ...], got: int, need: int, unit: str) -> None:
        if got != need:
            raise InvalidRolloutError(
                field, f"has {got} {unit}, but its shape {list(shape)} needs {need:.16g}"
            )
        self.require_within_limit(field, shape)
