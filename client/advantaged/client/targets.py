"""Targets, in the form that gRPC's resolvers take."""

import ipaddress
from collections.abc import Iterable, Sequence
from contextlib import suppress
from urllib.parse import urlsplit

Target = str | tuple[str, ...]


def checked_target(target: str | Sequence[str]) -> Target:
    addresses = (
        (target,) if isinstance(target, str) or not isinstance(target, Iterable) else tuple(target)
    )
    if not addresses or not all(isinstance(a, str) and a for a in addresses):
        raise ValueError("target must be a gRPC target such as 'host:50051', or a list of them")
    if addresses[0].startswith(("http://", "https://", "grpc://", "tcp://")):
        raise ValueError("target is a URL; pass 'host:port', and tls=True for TLS")
    if len(addresses) == 1:
        return addresses[0]
    for address in addresses:
        host_and_port(address)
    return addresses


def host_and_port(address: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address and "@" not in address:
            return parts.hostname, parts.port
    raise ValueError(f"each address in a list must be 'host:port', not {address!r:.80}")


def is_local(target: Target) -> bool:
    """Whether the target names only loopback addresses or a Unix socket."""
    if not isinstance(target, str):
        return all(map(is_local, target))
    if target.startswith(("unix:", "unix-abstract:")):
        return True
    if target.startswith(("ipv4:", "ipv6:")):
        return is_local(tuple(target[5:].lstrip("/").split(",")))
    try:
        host, _ = host_and_port(target.removeprefix("dns:///").removeprefix("dns:"))
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def may_use_proxy(target: str) -> bool:
    """Whether `http_proxy` may apply. gRPC would give a proxy "ipv4:a,b" as one host."""
    return not is_local(target) and not (target.startswith(("ipv4:", "ipv6:")) and "," in target)
