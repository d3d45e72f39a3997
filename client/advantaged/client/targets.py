"""Targets, in the form that gRPC's resolvers take."""

import asyncio
import ipaddress
import random
import socket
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


async def look_up(addresses: tuple[str, ...]) -> frozenset[str]:
    """The IP addresses behind a list, since gRPC's resolver for lists takes no names."""
    loop, found = asyncio.get_running_loop(), set()
    for host, port in map(host_and_port, addresses):
        with suppress(OSError, UnicodeError):  # One name that is gone must not take the others.
            for *_, (ip, *_) in await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM):
                found.add(f"[{ip}]:{port}" if ":" in str(ip) else f"{ip}:{port}")
    return frozenset(found)


def list_target(ips: frozenset[str]) -> str:
    shuffled = random.SystemRandom().sample(sorted(ips), len(ips))  # Actors often share a seed.
    if not any(ip.startswith("[") for ip in ips):
        return "ipv4:" + ",".join(shuffled)
    mapped = (ip if ip.startswith("[") else f"[::ffff:{ip.replace(':', ']:')}" for ip in shuffled)
    return "ipv6:" + ",".join(mapped)
