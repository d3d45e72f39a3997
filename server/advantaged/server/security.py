"""TLS and bearer tokens, which follow their files while the server runs."""

from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

import grpc

from advantaged.server.credentials import Tls, digest, read_tls, read_tokens
from advantaged.server.logs import log
from advantaged.server.metrics import METHOD_TYPES, MethodMetrics, record_refusal
from advantaged.server.runs.names import Caller
from advantaged.server.settings import Settings, StartupError
from advantaged.wire.protocol import SERVICE

T = TypeVar("T")


class _Followed(Generic[T]):
    """The last usable value that `read` gave. Only at the start is an unusable one an error."""

    def __init__(self, name: str, read: Callable[[Settings], T], settings: Settings) -> None:
        self._name, self._read, self._settings = name, read, settings
        self._problem: str | None = None
        self.value = read(settings)

    def refresh(self) -> None:
        try:
            value = self._read(self._settings)
        except StartupError as error:
            if str(error) != self._problem:
                log.error("keeping the old %s: %s", self._name, error)
            self._problem = str(error)
            return
        self._problem = None
        if value != self.value:
            self.value = value
            log.info("took up the new %s", self._name)


class Security:
    def __init__(self, settings: Settings) -> None:
        self._tls = _Followed("certificates", read_tls, settings)
        self.tokens = _Followed("tokens", read_tokens, settings)
        if self.tokens.value == frozenset():
            raise StartupError("there is no token: a line that starts with # is a comment")

    def refresh(self) -> None:
        self._tls.refresh()
        self.tokens.refresh()

    def describe(self) -> str:
        tls = self._tls.value
        transport = "plaintext" if tls is None else "mutual TLS" if tls.client_ca else "TLS"
        return f"{transport}, {'no token' if self.tokens.value is None else 'token required'}"

    def accepts(self, authorization: str) -> bool:
        """Whether a call with this header may go on."""
        scheme, _, token = authorization.partition(" ")
        digests = self.tokens.value
        return digests is None or (scheme.lower() == "bearer" and digest(token) in digests)

    def listen(self, server: grpc.aio.Server, address: str) -> None:
        if (in_use := self._tls.value) is None:
            server.add_insecure_port(address)
            return

        def changed() -> grpc.ServerCertificateConfiguration | None:
            """gRPC asks before each handshake."""
            nonlocal in_use
            if (latest := self._tls.value) is None or latest is in_use:
                return None
            in_use = latest
            return _configuration(latest)

        credentials = grpc.dynamic_ssl_server_credentials(
            _configuration(in_use),
            changed,  # type: ignore[arg-type]
            require_client_authentication=bool(in_use.client_ca),
        )
        server.add_secure_port(address, credentials)

    def interceptors(self) -> list[grpc.aio.ServerInterceptor]:
        return [] if self.tokens.value is None else [_TokenCheck(self)]


def _configuration(tls: Tls) -> grpc.ServerCertificateConfiguration:
    return grpc.ssl_server_certificate_configuration([(tls.key, tls.chain)], tls.client_ca)


class _TokenCheck(grpc.aio.ServerInterceptor):
    """Refuses every call but health that has no known token, before reading any message."""

    def __init__(self, security: Security) -> None:
        self._security = security
        self._metrics = {f"/{SERVICE}/{name}": MethodMetrics(name) for name in METHOD_TYPES}

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        method = handler_call_details.method
        headers = dict(handler_call_details.invocation_metadata)
        header = str(headers.get("authorization", ""))
        if method.startswith("/grpc.health.v1.Health/") or self._security.accepts(header):
            return await continuation(handler_call_details)
        self._security.tokens.refresh()  # The client may have seen a new file before we have.
        if self._security.accepts(header):
            return await continuation(handler_call_details)
        why = "the bearer token is wrong" if header else "a bearer token is required"

        async def refuse(_: object, context: "grpc.aio.ServicerContext[bytes, bytes]") -> None:
            record_refusal("unauthenticated", context.peer(), why, Caller.of(headers))
            if metrics := self._metrics.get(method):
                metrics.started.inc()
                metrics.handled(grpc.StatusCode.UNAUTHENTICATED).inc()
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, why)

        return grpc.stream_stream_rpc_method_handler(refuse)
