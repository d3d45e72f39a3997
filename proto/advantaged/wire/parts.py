"""Requests that are larger than a message may be. Parts are the same in both streaming RPCs."""

from collections.abc import Iterator

from google.protobuf.message import DecodeError

from advantaged.model import InvalidRolloutError
from advantaged.v1 import advantage_pb2 as pb
from advantaged.wire.protocol import MessageLimits

PART_TAG = b"\xfa\x01"
"""How a message starts whose only field is `part`."""

_PART_BYTES = 1 << 20  # A busy server refuses a request at its first part, which is then wasted.
_FRAMING_BYTES = 32  # More than the tags and lengths around a part's data can take.


def in_parts(request: bytes, limits: MessageLimits) -> Iterator[bytes]:
    """The messages that carry a serialized request: itself if it fits in one, or else its parts."""
    if len(request) <= limits.message_bytes:
        yield request
        return
    size = min(limits.message_bytes - _FRAMING_BYTES, _PART_BYTES)
    for start in range(0, len(request), size):
        part = pb.Part(request_bytes=len(request), data=request[start : start + size])
        yield pb.ComputeStreamRequest(part=part).SerializeToString()


def read_part(message: bytes) -> tuple[int, bytes]:
    """The size of the whole request, and this part's bytes."""
    try:
        part = pb.ComputeStreamRequest.FromString(message).part
    except DecodeError:
        raise InvalidRolloutError("part", "is not a valid Part") from None
    return part.request_bytes, part.data
