"""What a `Link` asks of the two streaming RPCs, and the rule by which requests share a message."""

from collections.abc import Callable
from typing import Any, Protocol

from advantaged.model import AdvantagedError
from advantaged.wire.protocol import MessageLimits

# A shared message stays moderate, so that several are in flight and both ends work at once.
SHARED_BYTES, SHARED_REQUESTS = 1 << 20, 64


class LeaveStream(Exception):
    """Raised by a conversation that has no more use for its present stream."""


class Conversation(Protocol):
    """Decides what to send and to send again. It has no I/O and no clock: it is told of events."""

    path: str
    lifetime_seconds: float
    """A stream stays with its replica, so it is replaced at this age, for the balancer."""

    @property
    def waiting(self) -> bool:
        """Whether anything still needs an answer."""

    @property
    def held_by_server(self) -> bool:
        """Whether the server holds input that a new stream would have to be sent again."""

    def add(self, work: Any, now: float) -> None:
        """Queue a caller's work."""

    def opened(self, limits: MessageLimits, last_try: bool) -> None:
        """A server has accepted a stream. With `last_try`, no newer server will be looked for."""

    def next_messages(self) -> list[bytes]:
        """What to write now. Raises `ServerTooOldError` to ask for another replica."""

    def received(self, response: bytes) -> bool:
        """Take the next response, and say whether it brought anything new."""

    def ended(self, refusal: AdvantagedError | None) -> None:
        """The stream is gone. What it left unanswered goes on the next, unless it was refused."""

    def overdue(self, since: float, error: AdvantagedError) -> None:
        """No server has answered since that time, which is longer ago than the timeout."""

    def fail(self, error: AdvantagedError) -> None:
        """Give up on everything."""


def as_messages(
    requests: list[bytes], nbytes: int, limits: MessageLimits, join: Callable[[list[bytes]], bytes]
) -> list[bytes]:
    """One message for all the requests if the server takes that, or else one for each.

    `nbytes` is the size of their arrays, which is never less than their number of steps.
    """
    if len(requests) > 1 and limits.revision > 1 and nbytes <= limits.request_steps:
        message = join(requests)
        if len(message) <= limits.message_bytes:
            return [message]
    return requests
