"""Claiming the gRPC address, since gRPC would share a taken port or unlink a live socket."""

import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from advantaged.server.settings import Settings, StartupError


@contextmanager
def claim(settings: Settings) -> Iterator[Settings]:
    """Check that the address is free, and give settings in which port 0 has become a port."""
    if settings.workers > 1 and sys.platform != "linux":
        raise StartupError("only Linux spreads connections over workers; use --workers 1")
    if settings.unix_socket:
        _require_unused_socket(settings)
        yield settings
        return
    try:
        found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found)  # IPv4 first.
        host = str(address[0])
        with listening_socket(host, settings.port) as probe:
            port = probe.getsockname()[1]
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or "not a host name"
        raise StartupError(
            f"cannot listen on {settings.address}: {cause.split(' (')[0]}; set --host or --port"
        ) from None
    with socket.socket(family) as reservation:
        if settings.workers > 1:  # The port stays ours even while no worker is up.
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            reservation.bind((host, port))
        yield replace(settings, host=host, port=port)


def listening_socket(host: str, port: int) -> socket.socket:
    """As for gRPC, either wildcard address means all of IPv4 and IPv6."""
    if host in ("0.0.0.0", "::") and socket.has_dualstack_ipv6():
        return socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family)


def _require_unused_socket(settings: Settings) -> None:
    if sys.platform == "win32":
        raise StartupError("--unix-socket does not work on Windows; use a port")
    if settings.workers > 1:
        raise StartupError("workers cannot share a Unix socket; use a port, or --workers 1")
    path = settings.unix_socket
    assert path is not None
    if path.exists() and not path.is_socket():
        raise StartupError(f"cannot listen on {settings.address}: it exists and is not a socket")
    with socket.socket(socket.AF_UNIX) as probe:
        try:
            probe.connect(str(path))
        except (FileNotFoundError, ConnectionRefusedError):
            return
        except OSError as error:
            raise StartupError(f"cannot listen on {settings.address}: {error}") from None
    raise StartupError(f"cannot listen on {settings.address}: Address already in use")
