"""Which failed streams are worth another try. This is the only place that reads gRPC's text."""

import re

import grpc

from advantaged.client.credentials import Credentials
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
_HUNG_UP = re.compile(r"^(?!.*[Hh]andshake).*last error: .*(Socket closed|reset|Broken pipe)")
_HANG_UPS_TO_BE_SURE = 5  # Their pauses give gRPC the time to connect again.

# The first sign that is found gives the hint.
_HINTS = {
    "Connection refused": "is `advantaged serve` running there?",
    "Expected SETTINGS frame": "is that the metrics port, not the gRPC one?",
    "WRONG_VERSION_NUMBER": "the server does not use TLS",
    "has expired": "the server's certificate has expired, or this machine's clock is wrong",
    "not yet valid": "the server's certificate is not valid yet, or this machine's clock is wrong",
    "CERTIFICATE_VERIFY_FAILED": "pass the server's authority as tls_ca",
    "Hostname Verification": "pass the name in its certificate as tls_server_name",
    "token is required": "pass token or token_file, or set ADVANTAGED_TOKEN",
}


def with_hint(details: str) -> str:
    """gRPC's account of a failure, and its likely cause."""
    hints = [f" ({hint})" for sign, hint in _HINTS.items() if sign in details]
    return details[:400] + "".join(hints[:1])


def was_reset(error: grpc.aio.AioRpcError) -> bool:
    """Whether something on the way cut the stream, rather than the server ending it."""
    return error.code() == _Code.INTERNAL and REASON_TRAILER not in (
        error.trailing_metadata() or ()
    )


def is_http_413(error: grpc.aio.AioRpcError) -> bool:
    return error.code() == _Code.UNKNOWN and "status: 413" in str(error.details())


def over_proxys_limit(nbytes: int) -> TooLargeError:
    problem = (
        f"was cut off by a proxy, which does not take {nbytes} bytes on one stream (HTTP 413); "
        "with nginx, set client_max_body_size 0"
    )
    return TooLargeError("request", problem)


class Failures:
    """The failures of one link's streams."""

    def __init__(self, settings: Settings, credentials: Credentials) -> None:
        self._settings = settings
        self._credentials = credentials
        self._hang_ups = 0
        self.last = "no answer"
        """Why the last stream ended, for the message of a timeout."""

    def accepted(self) -> None:
        self._credentials.proven = True

    def refusal(self, error: Exception) -> AdvantagedError | None:
        """The error for the caller if trying again cannot help, and otherwise None."""
        if isinstance(error, grpc.aio.AioRpcError):
            refusal = self._of_status(error)
            if isinstance(refusal, AuthenticationError) and self._credentials.are_rotating():
                return None
            return refusal
        if isinstance(error, ConnectionError):
            self.last = str(error)
            return None
        return error if isinstance(error, AdvantagedError) else AdvantagedError(repr(error))

    def _of_status(self, error: grpc.aio.AioRpcError) -> AdvantagedError | None:
        code, details, target = error.code(), str(error.details()), self._settings.target
        self.last = why = with_hint(details)
        if code in (_Code.UNAUTHENTICATED, _Code.PERMISSION_DENIED):
            return AuthenticationError(f"{target} refused the call: {why}")
        if code == _Code.RESOURCE_EXHAUSTED:
            return TooLargeError("message", f"is over a limit of the server or a proxy: {why}")
        if code == _Code.UNAVAILABLE:
            return self._of_connection(details)
        if code in _PASSING or was_reset(error):
            return None
        return AdvantagedError(f"{target} answered {code.name}: {why}")

    def _of_connection(self, details: str) -> AuthenticationError | None:
        target = self._settings.target
        self._hang_ups = self._hang_ups + 1 if _HUNG_UP.search(details) else 0
        if not self._settings.uses_tls:
            self.last += " (does the server expect TLS?)" if self._hang_ups else ""
        elif _TLS_REFUSAL.search(details):
            return AuthenticationError(f"TLS with {target} failed: {self.last}")
        elif self._hang_ups:
            self.last = (
                "the server hung up after the TLS handshake, as it does when it requires a client "
                "certificate and gets none that it trusts; check tls_cert and tls_key"
            )
            # One hang-up may be a server that stops. A lasting one on first contact is a refusal.
            if self._hang_ups >= _HANG_UPS_TO_BE_SURE and not self._credentials.proven:
                return AuthenticationError(f"{target}: {self.last}")
        return None
