"""What both ends agree on beside the messages."""

SERVICE = "advantaged.v1.AdvantageService"

# The streaming calls start with these response headers, so that a client can size its messages.
MAX_MESSAGE_BYTES_HEADER = "advantaged-max-message-bytes"
MAX_REQUEST_STEPS_HEADER = "advantaged-max-request-steps"

# A request header from clients that split their batches. Their calls need no turn to be read.
SPLITS_HEADER = "advantaged-splits"

# The trailer of a call that the server itself refused. INTERNAL without it is a transport fault.
REASON_TRAILER = "advantaged-reason"

MAX_SEQUENCE_REQUESTS = 1024

KEEPALIVE_MS = 4000
"""How often a client pings, and how long it waits for the answer."""


def is_token(text: str) -> bool:
    """Whether `text` can travel in an authorization header."""
    return bool(text) and all("!" <= character <= "~" for character in text)
