"""Dropping a client's connection.

grpc.aio gives a server no way to cancel a call, and a status waits behind the responses that the
client has not read. Only closing the connection frees what a stalled call holds.
"""

import ipaddress
import os
import socket
from contextlib import suppress
from urllib.parse import unquote


def disconnect(peers: set[str]) -> None:
    """Shut down the connections of peers named as gRPC names them, "ipv4:10.0.0.1:5000".

    Peers on a Unix socket have no names, so they all go together.
    """
    wanted = {"unix" if p.startswith("unix") else unquote(p).partition(":")[2] for p in peers}
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # Not a socket, or closed since.
            probe = socket.socket(fileno=descriptor)
            try:
                if _peer_address(probe) in wanted:
                    probe.shutdown(socket.SHUT_RDWR)
            finally:
                probe.detach()  # The descriptor stays gRPC's.


def _peer_address(connection: socket.socket) -> str | None:
    if connection.family == socket.AF_UNIX:  # Those that were accepted have both a path and a peer.
        return "unix" if connection.getsockname() and connection.getpeername() is not None else None
    if connection.family not in (socket.AF_INET, socket.AF_INET6):
        return None
    host, port = connection.getpeername()[:2]
    ip = ipaddress.ip_address(host)
    ip = getattr(ip, "ipv4_mapped", None) or ip
    return f"{ip}:{port}" if ip.version == 4 else f"[{ip}]:{port}"
