"""The thin serializer. It handles one field, `payload`; the generated code handles the rest.

Generated code copies a `bytes` field on every set, read, parse and serialization. Protobuf lets
fields come in any order, so the payload is written first, by hand, and read as a view.

What follows the payload describes it, and is the same for an actor's every rollout. So both
directions remember what the generated code made of it.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, Generic, TypeAlias, TypeVar

from google.protobuf.message import DecodeError, Message

from advantaged.model.arrays import Array, contiguous
from advantaged.model.errors import InvalidRolloutError

M = TypeVar("M", bound=Message)
T = TypeVar("T")

Plan: TypeAlias = Callable[[memoryview], T]
"""A parsed message, waiting for its payload."""

_TAG = 0x0A  # Field 1, length-delimited.
_PREFIX_BYTES = 6  # The tag, and a length that always takes five bytes.
_ALIGNMENT = 8
_PADDINGS = [bytes(size) for size in range(_ALIGNMENT)]
_REMEMBERED, _REMEMBERED_BYTES, _REMEMBERED_ARRAYS = 1024, 512, 24


class Fields(tuple[tuple[str, Any], ...]):
    """A message as hashable (name, value) pairs. A value of None is left unset."""


class Payload:
    """Collects the arrays of one message, each aligned."""

    def __init__(self) -> None:
        self._parts: list[Any] = []
        self.size = 0

    def add(self, array: Array) -> int:
        """Append the array, and return its offset."""
        offset = self.size + -(_PREFIX_BYTES + self.size) % _ALIGNMENT
        self._parts += (
            _PADDINGS[offset - self.size],
            array if array.flags.c_contiguous else contiguous(array),
        )
        self.size = offset + array.nbytes
        return offset

    def frame(self, kind: type[Message], *fields: tuple[str, Any], then: bytes = b"") -> bytes:
        """The whole message, given its other fields, and `then` any that are serialized."""
        if not self._parts:
            return _serialize(kind, fields) + then
        few = len(self._parts) <= 2 * _REMEMBERED_ARRAYS
        rest = (_serialize_remembered if few else _serialize)(kind, fields)
        return b"".join([_prefix(self.size), *self._parts, rest, then])


def _serialize(kind: type[Message], fields: tuple[tuple[str, Any], ...]) -> bytes:
    return kind(**_arguments(Fields(fields))).SerializeToString()


def _arguments(value: Any) -> Any:
    if type(value) is Fields:
        return {name: _arguments(item) for name, item in value if item is not None}
    return [*map(_arguments, value)] if type(value) is tuple else value


_serialize_remembered: Callable[..., bytes] = lru_cache(_REMEMBERED)(_serialize)


class Decoder(Generic[T]):
    """Reads one kind of message with the plan that `planner` makes of it."""

    def __init__(self, kind: type[M], planner: Callable[[M], Plan[T]]) -> None:
        def plan(rest: bytes) -> Plan[T]:
            try:
                message = kind.FromString(rest)
            except DecodeError:
                raise InvalidRolloutError("message", f"is not a valid {kind.__name__}") from None
            read = planner(message)
            # As in generated code, a payload that comes later replaces the first.
            later = memoryview(message.payload)  # type: ignore[attr-defined]
            return (lambda _: read(later)) if later else read

        self._plan = plan
        self._remembered_plan = lru_cache(_REMEMBERED)(plan)

    def __call__(self, data: bytes | memoryview) -> T:
        start, stop = _payload_span(bytes(data[:_PREFIX_BYTES]))
        if stop > len(data):
            start = stop = 0  # The generated code will refuse it.
        payload, rest = memoryview(data)[start:stop], bytes(data[stop:])
        plan = self._remembered_plan if len(rest) <= _REMEMBERED_BYTES else self._plan
        return plan(rest)(payload)


@lru_cache(_REMEMBERED)
def _prefix(size: int) -> bytes:
    return bytes((_TAG, *(size >> shift & 127 | 128 for shift in (0, 7, 14, 21)), size >> 28))


@lru_cache(_REMEMBERED)
def _payload_span(prefix: bytes) -> tuple[int, int]:
    """Where a message that starts so has its payload; empty if that is not its first field."""
    if prefix and prefix[0] == _TAG:
        size = 0
        for count, byte in enumerate(prefix[1:]):
            size |= (byte & 127) << 7 * count
            if byte < 128:
                return (count + 2, count + 2 + size) if size else (0, 0)
    return 0, 0
