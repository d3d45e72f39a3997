"""What a client is made from, and what it pickles as."""

import os
import socket
from dataclasses import dataclass, field
from typing import TypeAlias
from urllib.parse import quote

from advantaged.client.targets import Target
from advantaged.wire.protocol import ACTOR_HEADER, RUN_HEADER

FilePath: TypeAlias = str | os.PathLike[str]

_NAME_CHARACTERS = 128


@dataclass(frozen=True)
class Settings:
    target: Target
    timeout: float
    tls: bool
    tls_ca: FilePath | None
    tls_cert: FilePath | None
    tls_key: FilePath | None
    tls_server_name: str | None
    token: str | None = field(repr=False)
    token_file: FilePath | None
    run: str | None
    actor: str | None

    @property
    def uses_tls(self) -> bool:
        return self.tls or any(
            x is not None for x in (self.tls_ca, self.tls_cert, self.tls_server_name)
        )

    def name_headers(self) -> list[tuple[str, str]]:
        """Who calls. Defaults are those of this process, since settings travel to others."""
        run = os.environ.get("ADVANTAGED_RUN") if self.run is None else self.run
        actor = os.environ.get("ADVANTAGED_ACTOR") if self.actor is None else self.actor
        if actor in (None, ""):
            actor = f"{socket.gethostname()}:{os.getpid()}"
        return [
            (header, quote(str(name)[:_NAME_CHARACTERS], errors="replace"))
            for header, name in ((RUN_HEADER, run), (ACTOR_HEADER, actor))
            if name not in (None, "")
        ]
