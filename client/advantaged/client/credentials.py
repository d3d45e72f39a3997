"""A client's TLS settings and token, read and checked before it connects."""

import os
import ssl
from pathlib import Path

import grpc

from advantaged.client.settings import FilePath, Settings
from advantaged.client.targets import is_local
from advantaged.model import AuthenticationError
from advantaged.wire.protocol import is_token


class Credentials:
    def __init__(self, settings: Settings) -> None:
        if (settings.tls_cert is None) != (settings.tls_key is None):
            raise AuthenticationError("a client certificate needs both tls_cert and tls_key")
        self._pems = None
        if settings.uses_tls:
            self._pems = [
                None if path is None else _read(name, path)
                for name, path in (
                    ("tls_ca", settings.tls_ca),
                    ("tls_key", settings.tls_key),
                    ("tls_cert", settings.tls_cert),
                )
            ]
            _require_valid_pems(settings)
        self._settings = settings
        self.metadata()  # A bad token fails now, not at the first call.

    def channel_credentials(self) -> grpc.ChannelCredentials | None:
        return grpc.ssl_channel_credentials(*self._pems) if self._pems else None

    def metadata(self) -> tuple[tuple[str, str], ...]:
        """The headers of a call. The token's file is read each time, so that it can rotate."""
        token, path = self._settings.token, self._settings.token_file
        if token is not None and path is not None:
            raise AuthenticationError("pass token or token_file, not both")
        if token is None and path is None:
            path = os.environ.get("ADVANTAGED_TOKEN_FILE")
        if path is not None:
            token = _read("token_file", path).decode("utf-8-sig", errors="replace")
        if token is None:
            token = os.environ.get("ADVANTAGED_TOKEN")
        if token is None:
            return ()
        token = token.strip().partition("\n")[0].strip()
        if not is_token(token):
            raise AuthenticationError("the token must be ASCII with no spaces, and not empty")
        if not self._settings.uses_tls and not is_local(self._settings.target):
            raise AuthenticationError(
                "a token goes in the clear only to loopback or a Unix socket; set tls=True"
            )
        return (("authorization", f"Bearer {token}"),)


def _read(name: str, path: FilePath) -> bytes:
    # The path stays out of the message: it may be a secret pasted in the wrong place.
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise AuthenticationError(
            f"cannot read the file given as {name}: {error.strerror}"
        ) from None


def _require_valid_pems(settings: Settings) -> None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if settings.tls_ca is not None:
            context.load_verify_locations(settings.tls_ca)
        if settings.tls_cert is not None:
            context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except ssl.SSLError:
        raise AuthenticationError(
            "tls_ca and tls_cert must be PEM certificates, and tls_key the latter's unencrypted key"
        ) from None
