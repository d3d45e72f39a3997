"""What both ends agree on beside the messages."""

from typing import Any, NamedTuple, Self

SERVICE = "advantaged.v1.AdvantageService"

REVISION = 2
"""Of the schema. Release 0.1.0 is revision 1, and does not say so."""

_LIMIT_HEADERS = (
    "advantaged-max-message-bytes",
    "advantaged-max-request-steps",
    "advantaged-max-request-bytes",
    "advantaged-revision",
)

# Request headers that name the caller, in percent-encoded UTF-8.
RUN_HEADER = "advantaged-run"
ACTOR_HEADER = "advantaged-actor"

# A request header of any value. While the server waits for that stream's next message, it sends an
# empty one this often. On a slow link, nothing else shows a client that its upload is awaited.
HEARTBEAT_HEADER = "advantaged-heartbeat"
HEARTBEAT_SECONDS = 3.0

# The trailer of a call that the server itself refused. INTERNAL without it is a transport fault.
REASON_TRAILER = "advantaged-reason"

MAX_SEQUENCE_REQUESTS = 1024


class MessageLimits(NamedTuple):
    """The response headers that start a streaming call, so that a client can size its messages."""

    message_bytes: int
    request_steps: int
    request_bytes: int
    """The largest request, which is sent in parts if it is over `message_bytes`."""
    revision: int = REVISION

    def headers(self) -> tuple[tuple[str, str], ...]:
        return tuple(zip(_LIMIT_HEADERS, map(str, self), strict=True))

    @classmethod
    def from_headers(cls, headers: Any) -> Self | None:
        """None if they are not a server's, as when a call is refused at once."""
        match [int(headers[name]) for name in _LIMIT_HEADERS if name in headers]:
            case [message_bytes, request_steps]:
                return cls(message_bytes, request_steps, message_bytes, revision=1)
            case [message_bytes, request_steps, request_bytes, revision]:
                return cls(message_bytes, request_steps, request_bytes, revision)
        return None

    def excess(self, nbytes: int, steps: int) -> str | None:
        """How a request of this size breaks a limit, if it does."""
        if nbytes > self.request_bytes:
            name = "max_request_bytes" if self.revision > 1 else "max_message_bytes"
            size, limit = f"{nbytes} bytes", self.request_bytes
        elif steps > self.request_steps:
            size, limit, name = f"{steps} steps", self.request_steps, "max_request_steps"
        else:
            return None
        return f"has {size}, over the server's limit of {limit} ({name})"


def is_token(text: str) -> bool:
    """Whether `text` can travel in an authorization header."""
    return bool(text) and all("!" <= character <= "~" for character in text)


def tokens_in(text: str) -> list[str]:
    """The lines of a token file, without the blank ones and those that start with `#`."""
    lines = (line.strip() for line in text.splitlines())
    return [line for line in lines if line and not line.startswith("#")]
