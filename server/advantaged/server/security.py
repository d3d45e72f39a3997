"""TLS and bearer tokens. A setting that is half given or unreadable stops the start."""

import hashlib
import hmac
import ssl
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import grpc

from advantaged.server.metrics import METHOD_TYPES, MethodMetrics, record_refusal
from advantaged.server.settings import Settings, StartupError
from advantaged.wire.protocol import SERVICE, is_token


class Security:
    """The secrets that the settings point to, read once and checked."""

    def __init__(self, settings: Settings) -> None:
        self._tls = _read_tls(settings)
        self._digests = [_digest(token) for token in _read_tokens(settings)]

    def describe(self) -> str:
        transport = (
            "mutual TLS" if self._tls and self._tls[2] else "TLS" if self._tls else "plaintext"
        )
        return f"{transport}, {'token required' if self._digests else 'no token'}"

    def listen(self, server: grpc.aio.Server, address: str) -> None:
        if self._tls is None:
            server.add_insecure_port(address)
        else:
            key, chain, client_ca = self._tls
            credentials = grpc.ssl_server_credentials([(key, chain)], client_ca, bool(client_ca))
            server.add_secure_port(address, credentials)

    def interceptors(self) -> list[grpc.aio.ServerInterceptor]:
        return [_TokenCheck(self._digests)] if self._digests else []


class _TokenCheck(grpc.aio.ServerInterceptor):
    """Refuses every call but health that has no known token, before reading any message."""

    def __init__(self, digests: list[bytes]) -> None:
        self._digests = digests
        self._metrics = {f"/{SERVICE}/{name}": MethodMetrics(name) for name in METHOD_TYPES}

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        method = handler_call_details.method
        header = dict(handler_call_details.invocation_metadata).get("authorization", "")
        scheme, _, token = str(header).partition(" ")
        digest = _digest(token)
        known = sum(hmac.compare_digest(digest, other) for other in self._digests)
        if (known and scheme.lower() == "bearer") or method.startswith("/grpc.health.v1.Health/"):
            return await continuation(handler_call_details)
        why = "the bearer token is wrong" if header else "a bearer token is required"

        async def refuse(_: object, context: "grpc.aio.ServicerContext[bytes, bytes]") -> None:
            record_refusal("unauthenticated", context.peer(), why)
            if metrics := self._metrics.get(method):
                metrics.started.inc()
                metrics.handled(grpc.StatusCode.UNAUTHENTICATED).inc()
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, why)

        return grpc.stream_stream_rpc_method_handler(refuse)


def _digest(token: str) -> bytes:
    """Tokens are compared as digests, so that not even their length shows in the timing."""
    return hashlib.sha256(token.encode(errors="replace")).digest()


def _read(flag: str, path: Path) -> bytes:
    # The path stays out of the message: it may be a secret pasted in the wrong place.
    try:
        return path.read_bytes()
    except OSError as error:
        raise StartupError(f"cannot read the file given as {flag}: {error.strerror}") from None


def _read_tls(settings: Settings) -> tuple[bytes, bytes, bytes | None] | None:
    cert, key, client_ca = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    if not (cert or key or client_ca):
        return None
    if not (cert and key):
        raise StartupError("TLS needs both --tls-cert and --tls-key")
    contents = (
        _read("--tls-key", key),
        _read("--tls-cert", cert),
        _read("--tls-client-ca", client_ca) if client_ca else None,
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(cert, key, password="")
    except ssl.SSLError:
        raise StartupError(
            "--tls-cert and --tls-key are not a PEM certificate and its unencrypted key"
        ) from None
    try:
        if client_ca:
            context.load_verify_locations(client_ca)
    except ssl.SSLError:
        raise StartupError("--tls-client-ca holds no PEM certificate") from None
    return contents


def _read_tokens(settings: Settings) -> list[str]:
    if settings.token_file and settings.token is not None:
        raise StartupError("set --token-file or ADVANTAGED_TOKEN, not both")
    if settings.token_file:
        source = "--token-file"
        text = _read(source, settings.token_file).decode("utf-8-sig", errors="replace")
    elif settings.token is not None:
        source, text = "ADVANTAGED_TOKEN", settings.token
    else:
        return []
    tokens = [line.strip() for line in text.splitlines() if line.strip()]
    if not tokens or not all(map(is_token, tokens)):
        raise StartupError(f"{source} must hold one token a line, in ASCII with no spaces")
    return tokens
