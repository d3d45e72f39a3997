"""How the client treats each of the two streaming RPCs."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from advantaged.wire.outgoing import sequence_request
from advantaged.wire.protocol import MAX_SEQUENCE_REQUESTS, SERVICE, MessageLimits

_SEQUENCE_BYTES = 1 << 20
_SEQUENCE_OVERHEAD_BYTES = _SEQUENCE_BYTES // MAX_SEQUENCE_REQUESTS


@dataclass(frozen=True)
class Method:
    path: str
    lifetime_seconds: float
    """A stream stays with its replica, so it is replaced now and then, for the balancer."""
    independent: bool
    """Whether any open stream will do for a message, whatever came before it."""
    take: Callable[[deque[bytes], MessageLimits], bytes]
    """Removes the next message to write from the requests that are waiting."""


def _take_sequence(waiting: deque[bytes], limits: MessageLimits) -> bytes:
    together = [waiting.popleft()]
    room = min(_SEQUENCE_BYTES, *limits) - len(together[0]) - _SEQUENCE_OVERHEAD_BYTES
    while waiting and (room := room - len(waiting[0]) - _SEQUENCE_OVERHEAD_BYTES) >= 0:
        together.append(waiting.popleft())
    return sequence_request(together) if len(together) > 1 else together[0]


BATCHES = Method(f"/{SERVICE}/ComputeStream", 5.0, True, lambda waiting, _: waiting.popleft())
CHUNKS = Method(f"/{SERVICE}/ContinueRollout", 30.0, False, _take_sequence)
