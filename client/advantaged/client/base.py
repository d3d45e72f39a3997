"""What the blocking and the asyncio client have in common: their settings."""

import math
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

from advantaged.client.connection import Connection
from advantaged.client.settings import FilePath, Settings
from advantaged.client.targets import checked_target


class BaseClient:
    def __init__(
        self,
        target: str | Sequence[str],
        *,
        timeout: float | None = 30.0,
        tls: bool = False,
        tls_ca: FilePath | None = None,
        tls_cert: FilePath | None = None,
        tls_key: FilePath | None = None,
        tls_server_name: str | None = None,
        token: str | None = None,
        token_file: FilePath | None = None,
        run: str | None = None,
        actor: str | None = None,
    ) -> None:
        """Check the settings. The connection is made on first use.

        Args:
            target: A gRPC target such as "host:50051" or "unix:/path", or a list of "host:port".
            timeout: Seconds without an answer before `UnavailableError`. None waits for ever.
            tls: Use TLS with the default roots. Each other `tls_` setting implies it.
            tls_ca: A PEM file of the authorities to trust instead.
            tls_cert: A PEM file with this client's certificate, for mutual TLS.
            tls_key: A PEM file with that certificate's key.
            tls_server_name: The name to expect in the server's certificate, if not the target's.
            token: A bearer token. The default is ADVANTAGED_TOKEN_FILE, or else ADVANTAGED_TOKEN.
            token_file: A file whose first line, comments aside, is the token.
            run: The training run, for the server's figures. The default is ADVANTAGED_RUN.
            actor: This caller. The default is ADVANTAGED_ACTOR, or else host name and process id.

        Raises:
            ValueError: The target or the timeout is malformed.
            AuthenticationError: A token or a TLS file is unusable.
        """
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout is {timeout}; pass a number of seconds above 0, or None")
        self._settings = Settings(
            checked_target(target),
            math.inf if timeout is None else timeout,
            tls=tls,
            tls_ca=tls_ca,
            tls_cert=tls_cert,
            tls_key=tls_key,
            tls_server_name=tls_server_name,
            token=token,
            token_file=token_file,
            run=run,
            actor=actor,
        )
        self._connection = Connection(self._settings)
        # The garbage collector may run on any thread, under any lock, so this must not wait.
        weakref.finalize(self, self._connection.close, wait=False).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **vars(self._settings)), ()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._settings.target!r})"
