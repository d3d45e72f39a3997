"""A client's TLS settings and token, read again for each stream so that they can rotate."""

import math
import os
import ssl
import time
from contextlib import suppress
from pathlib import Path

from advantaged.client.settings import FilePath, Settings
from advantaged.client.targets import is_local
from advantaged.model import AuthenticationError
from advantaged.wire.protocol import is_token, tokens_in

_Pems = tuple[bytes | None, ...]
_Headers = tuple[tuple[str, str], ...]

_ROTATION_SECONDS = 15.0  # A server takes up its own changed files within 10 s.


class Credentials:
    """Raises `AuthenticationError` if they are unusable at the start."""

    def __init__(self, settings: Settings) -> None:
        if (settings.tls_cert is None) != (settings.tls_key is None):
            raise AuthenticationError("a client certificate needs both tls_cert and tls_key")
        if settings.token is not None and settings.token_file is not None:
            raise AuthenticationError("pass token or token_file, not both")
        self._settings = settings
        self._changed_at = -math.inf
        self.proven = False
        """Whether a server has ever let this client in."""
        self.pems: _Pems = ()
        """The authorities, the key and the certificate, as gRPC takes them. Empty without TLS."""
        self.pems = self._read_pems()
        self.headers = self._read_token()

    def refresh(self) -> None:
        """Take up files that have changed. One that is unusable may be half written, so wait."""
        before = self.pems, self.headers
        with suppress(AuthenticationError):
            self.pems = self._read_pems()
        with suppress(AuthenticationError):
            self.headers = self._read_token()
        if (self.pems, self.headers) != before:
            self._changed_at = time.monotonic()

    def are_rotating(self) -> bool:
        """Whether they have just changed, so that a refusal may pass when both ends agree again."""
        self.refresh()
        return time.monotonic() - self._changed_at < _ROTATION_SECONDS

    def _read_pems(self) -> _Pems:
        if not self._settings.uses_tls:
            return ()
        paths = {name: getattr(self._settings, name) for name in ("tls_ca", "tls_key", "tls_cert")}
        pems = tuple(None if path is None else _read(name, path) for name, path in paths.items())
        if pems != self.pems:
            _require_valid_pems(self._settings)
        return pems

    def _read_token(self) -> _Headers:
        text, path = self._settings.token, self._settings.token_file
        if text is None and path is None:
            path = os.environ.get("ADVANTAGED_TOKEN_FILE")
        if path is not None:
            text = _read("token_file", path).decode("utf-8-sig", errors="replace")
        if text is None:
            text = os.environ.get("ADVANTAGED_TOKEN")
        if text is None:
            return ()
        token = next(iter(tokens_in(text)), "")
        if not is_token(token):
            raise AuthenticationError(
                "the token must be ASCII with no spaces, not empty, and not start with #"
            )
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
    except OSError:
        raise AuthenticationError(
            "tls_ca and tls_cert must be PEM certificates, and tls_key the latter's unencrypted key"
        ) from None
