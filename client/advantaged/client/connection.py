"""A client's channel, and its open streams that are not in use."""

import os
import threading
from collections import deque
from typing import ClassVar

import grpc

from advantaged.client.credentials import Credentials
from advantaged.client.link import Limits, Link
from advantaged.client.settings import Settings
from advantaged.client.targets import host_and_port, is_local, list_target, look_up
from advantaged.model import AdvantagedError
from advantaged.wire.protocol import KEEPALIVE_MS

_OPTIONS: list[tuple[str, int | str]] = [
    ("grpc.lb_policy_name", "round_robin"),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_retries", 0),  # They stop at 256 KiB, and would keep a copy of what we send.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # It takes all four to notice a frozen server.
    ("grpc.keepalive_time_ms", KEEPALIVE_MS),
    ("grpc.keepalive_timeout_ms", KEEPALIVE_MS),
    ("grpc.http2.ping_timeout_ms", KEEPALIVE_MS),
    ("grpc.http2.max_pings_without_data", 0),
]


class Connection:
    _grpc_pid: ClassVar[int | None] = None
    """The process in which gRPC started. Its threads do not survive a fork."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.credentials = Credentials(settings)
        self.limits: Limits | None = None
        """What the server that last answered allows."""
        self._lock = threading.Lock()
        self._channel: grpc.Channel | None = None
        self._ips: frozenset[str] = frozenset()
        self._idle: deque[Link] = deque()
        self._closed = False

    def require_usable(self) -> None:
        """Call before anything that may touch gRPC."""
        if Connection._grpc_pid is None:
            Connection._grpc_pid = os.getpid()
        if Connection._grpc_pid != os.getpid():
            raise AdvantagedError(
                "this process was forked after its parent used gRPC, which cannot work; use the "
                "spawn start method, as in multiprocessing.get_context('spawn')"
            )
        if self._closed:
            raise AdvantagedError("the client is closed")

    def channel(self) -> grpc.Channel:
        """The channel. It may block on DNS, and raises OSError if no name in a list is known."""
        self.require_usable()
        target = self.settings.target
        ips = self._ips if isinstance(target, str) else look_up(target) or self._ips
        if not ips and not isinstance(target, str):
            raise OSError("no name in the list resolves")
        with self._lock:
            self.require_usable()
            if self._channel is None or ips != self._ips:
                # A channel that is replaced goes when its last call does.
                self._channel = self._open(target if isinstance(target, str) else list_target(ips))
                self._ips = ips
            return self._channel

    def _open(self, grpc_target: str) -> grpc.Channel:
        target, name, options = self.settings.target, self.settings.tls_server_name, [*_OPTIONS]
        if is_local(target):
            options.append(("grpc.enable_http_proxy", 0))
        if name or not isinstance(target, str):
            options.append(("grpc.default_authority", name or host_and_port(target[0])[0]))
        if credentials := self.credentials.channel_credentials():
            return grpc.secure_channel(grpc_target, credentials, options)
        return grpc.insecure_channel(grpc_target, options)

    def take_idle(self) -> Link | None:
        with self._lock:
            while self._idle and self._idle[0].is_stale():
                self._idle.popleft().finish()
            return self._idle.pop() if self._idle else None

    def keep_idle(self, link: Link) -> None:
        self._idle.append(link)

    def close(self) -> None:
        self._closed = True
        if Connection._grpc_pid != os.getpid():
            return
        while link := self.take_idle():
            link.finish(wait=True)
        with self._lock:
            channel, self._channel = self._channel, None
        if channel:
            channel.close()
