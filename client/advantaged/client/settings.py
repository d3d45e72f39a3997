"""What a client is made from, and what it pickles as."""

import os
from dataclasses import dataclass, field
from typing import TypeAlias

from advantaged.client.targets import Target

FilePath: TypeAlias = str | os.PathLike[str]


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

    @property
    def uses_tls(self) -> bool:
        return self.tls or any(
            x is not None for x in (self.tls_ca, self.tls_cert, self.tls_server_name)
        )
