"""Which failed calls are worth another try."""

import re

import grpc

from advantaged.client.settings import Settings
from advantaged.model import AdvantagedError, AuthenticationError, TooLargeError
from advantaged.wire.protocol import REASON_TRAILER

_Code = grpc.StatusCode
_PASSING = {
    _Code.UNAVAILABLE,
    _Code.CANCELLED,
    _Code.DEADLINE_EXCEEDED,
    _Code.ABORTED,
    _Code.UNKNOWN,
}

# gRPC reports a refused certificate as UNAVAILABLE; only the text tells it from an outage.
_TLS_REFUSAL = re.compile(
    r"CERTIFICATE|ALERT|WRONG_VERSION_NUMBER|not in peer certificate|Hostname Verification"
)


def final_error(error: grpc.RpcError, settings: Settings) -> AdvantagedError | None:
    """The error to raise, or None if the call should be sent again."""
    code, details = error.code(), str(error.details())[:300]
    if code in (_Code.UNAUTHENTICATED, _Code.PERMISSION_DENIED):
        return AuthenticationError(f"{settings.target} refused the call: {details}")
    if code == _Code.UNAVAILABLE and settings.uses_tls and _TLS_REFUSAL.search(details):
        return AuthenticationError(f"TLS with {settings.target} failed: {details}")
    if code == _Code.RESOURCE_EXHAUSTED:
        return TooLargeError(
            "message", f"is over the server's limit (max_message_bytes): {details}"
        )
    ours = any(item.key == REASON_TRAILER for item in error.trailing_metadata() or ())
    if code in _PASSING or (code == _Code.INTERNAL and not ours):
        return None
    return AdvantagedError(f"{settings.target} answered {code.name}: {details}")
