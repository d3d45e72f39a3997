"""What an operator can set."""

from dataclasses import dataclass, field
from pathlib import Path

MIB = 1 << 20


class StartupError(Exception):
    """The server cannot start. The text says why, for an operator."""


@dataclass(frozen=True)
class Limits:
    """The fields of GetInfoResponse. Each holds per worker."""

    max_message_bytes: int = 4 * MIB
    max_request_bytes: int = 64 * MIB
    max_request_steps: int = 1 << 23
    max_streams: int = 4096
    max_stream_buffer_bytes: int = 256 * MIB
    max_buffer_bytes: int = 512 * MIB


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 50051
    unix_socket: Path | None = None
    metrics_port: int = 9464
    workers: int = 1
    limits: Limits = field(default_factory=Limits)
    max_connection_age_seconds: float = 30.0
    grace_seconds: float = 4.0
    log_format: str = "text"
    log_level: str = "info"
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    token_file: Path | None = None
    token: str | None = field(default=None, repr=False)

    def on_host(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"

    @property
    def address(self) -> str:
        return f"unix:{self.unix_socket}" if self.unix_socket else self.on_host(self.port)
