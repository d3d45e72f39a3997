"""The thin serializer. It handles one field, `payload`; the generated code handles the rest.

Generated code copies a `bytes` field on every set, read, parse and serialization. Protobuf lets
fields come in any order, so the payload is written first, by hand, and read as a view.
"""

from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from advantaged.model.arrays import Array, contiguous
from advantaged.model.errors import InvalidRolloutError

M = TypeVar("M", bound=Message)

_TAG = 0x0A  # Field 1, length-delimited.
_PREFIX_BYTES = 6  # The tag, and a length that always takes five bytes.
_ALIGNMENT = 8


class Payload:
    """Collects arrays, each aligned in the finished message."""

    def __init__(self) -> None:
        self._parts: list[bytes | Array] = []
        self.size = 0

    def add(self, array: Array) -> int:
        """Append the array, and return its offset."""
        padding = -(_PREFIX_BYTES + self.size) % _ALIGNMENT
        offset = self.size + padding
        self._parts += (bytes(padding), contiguous(array))
        self.size = offset + array.nbytes
        return offset

    def frame(self, rest: bytes) -> bytes:
        """The whole message, given its other fields serialized."""
        if not self._parts:
            return rest
        n = self.size
        length = (n & 127 | 128, n >> 7 & 127 | 128, n >> 14 & 127 | 128, n >> 21 & 127 | 128)
        return b"".join([bytes((_TAG, *length, n >> 28)), *self._parts, rest])  # type: ignore[list-item]


def split_frame(data: bytes) -> tuple[memoryview, bytes]:
    """A leading payload, if there is one, and the rest of the message."""
    if data and data[0] == _TAG:
        size = 0
        for count, byte in enumerate(data[1:_PREFIX_BYTES]):
            size |= (byte & 127) << 7 * count
            if byte < 128:
                stop = count + 2 + size
                if stop <= len(data):
                    return memoryview(data)[count + 2 : stop], data[stop:]
                break
    return memoryview(b""), data


def parse(kind: type[M], data: bytes) -> tuple[M, memoryview]:
    """The message, and its payload."""
    payload, rest = split_frame(data)
    try:
        message = kind.FromString(rest)
    except DecodeError:
        raise InvalidRolloutError("message", f"is not a valid {kind.__name__}") from None
    later: bytes = message.payload  # type: ignore[attr-defined]
    return message, memoryview(later) if later else payload
