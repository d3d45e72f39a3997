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

# A server that refuses a client's certificate, or its lack of TLS, just hangs up.
_HUNG_UP = re.compile(r"last error: .*(Socket closed|Connection reset|Broken pipe)")
_HANDSHAKE = re.compile(r"[Hh]andshake")
HUNG_UP_AFTER_TLS = (
    "the server hung up after the TLS handshake, as it does when it requires a client certificate "
    "and gets none, or one from an authority that it does not trust; check tls_cert and tls_key"
)


_HINTS = {
    "Connection refused": "is `advantaged serve` running there?",
    "Expected SETTINGS frame": "is that the metrics port, not the gRPC one?",
    "WRONG_VERSION_NUMBER": "the server does not use TLS",
    "CERTIFICATE_VERIFY_FAILED": "pass the server's authority as tls_ca",
    "Hostname Verification": "pass the name in its certificate as tls_server_name",
    "token is required": "pass token or token_file, or set ADVANTAGED_TOKEN",
}


def with_hint(details: str) -> str:
    """gRPC's account of a failure, and its likely cause."""
    return details + "".join(f" ({hint})" for sign, hint in _HINTS.items() if sign in details)


def explain(error: BaseException | None, settings: Settings) -> tuple[str, AdvantagedError | None]:
    """Why a stream ended, and the error to raise if trying again cannot help."""
    if isinstance(error, grpc.aio.AioRpcError):
        return _describe(error, settings), _final_error(error, settings)
    if error is None or isinstance(error, OSError):
        return str(error or "the stream was ended"), None
    return "", error if isinstance(error, AdvantagedError) else AdvantagedError(repr(error))


def _describe(error: grpc.aio.AioRpcError, settings: Settings) -> str:
    details = str(error.details())[:300]
    if not _HUNG_UP.search(details) or _HANDSHAKE.search(details):
        return with_hint(details)
    return HUNG_UP_AFTER_TLS if settings.uses_tls else f"{details} (does the server expect TLS?)"


def _final_error(error: grpc.aio.AioRpcError, settings: Settings) -> AdvantagedError | None:
    code, details = error.code(), str(error.details())[:300]
    if code in (_Code.UNAUTHENTICATED, _Code.PERMISSION_DENIED):
        return AuthenticationError(f"{settings.target} refused the call: {with_hint(details)}")
    if code == _Code.UNAVAILABLE and settings.uses_tls and _TLS_REFUSAL.search(details):
        return AuthenticationError(f"TLS with {settings.target} failed: {with_hint(details)}")
    if code == _Code.RESOURCE_EXHAUSTED:
        return TooLargeError(
            "message", f"is over the server's limit (max_message_bytes): {details}"
        )
    ours = REASON_TRAILER in (error.trailing_metadata() or ())
    if code in _PASSING or (code == _Code.INTERNAL and not ours):
        return None
    return AdvantagedError(f"{settings.target} answered {code.name}: {details}")
