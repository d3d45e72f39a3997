"""What both ends agree on beside the messages."""

from typing import Any, NamedTuple, Self

SERVICE = "advantaged.v1.AdvantageService"

_LIMIT_HEADERS = ("advantaged-max-message-bytes", "advantaged-max-request-steps")

# A request header from clients that split their batches. Their calls need no turn to be read.
SPLITS_HEADER = "advantaged-splits"

# The trailer of a call that the server itself refused. INTERNAL without it is a transport fault.
REASON_TRAILER = "advantaged-reason"

MAX_SEQUENCE_REQUESTS = 1024

KEEPALIVE_MS = 4000
"""How often a client pings, and how long it waits for the answer."""


class MessageLimits(NamedTuple):
    """The response headers that start a streaming call, so that a client can size its messages."""

    message_bytes: int
    request_steps: int

    def headers(self) -> tuple[tuple[str, str], ...]:
        return tuple(zip(_LIMIT_HEADERS, map(str, self), strict=True))

    @classmethod
    def from_headers(cls, headers: Any) -> Self | None:
        """None for a call that was refused."""
        if _LIMIT_HEADERS[0] not in headers:
            return None
        return cls(*(int(headers[name]) for name in _LIMIT_HEADERS))

    def excess(self, nbytes: int, steps: int) -> str | None:
        """How a message of this size breaks a limit, if it does."""
        if nbytes > self.message_bytes:
            size, limit, name = f"{nbytes} bytes", self.message_bytes, "max_message_bytes"
        elif steps > self.request_steps:
            size, limit, name = f"{steps} steps", self.request_steps, "max_request_steps"
        else:
            return None
        return f"has {size}, over the server's limit of {limit} ({name})"


def is_token(text: str) -> bool:
    """Whether `text` can travel in an authorization header."""
    return bool(text) and all("!" <= character <= "~" for character in text)
