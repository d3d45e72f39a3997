"""A client's channel, and its open streams that are not in use."""

import asyncio
from collections import deque
from contextlib import suppress

import grpc

from advantaged.client import network
from advantaged.client.credentials import Credentials
from advantaged.client.link import Link
from advantaged.client.settings import Settings
from advantaged.client.targets import host_and_port, is_local, list_target, look_up
from advantaged.client.waiting import Mailbox
from advantaged.model import AdvantagedError
from advantaged.wire.protocol import KEEPALIVE_MS, MessageLimits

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
_FINISH_SECONDS = 0.2


class Connection:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.credentials = Credentials(settings)
        self.limits: MessageLimits | None = None
        """What the server that last answered allows."""
        self._idle: deque[Link] = deque()
        self._closed = False
        # The rest belongs to the network thread.
        self.running: dict[Link, asyncio.Task[None]] = {}
        self._channel: grpc.aio.Channel | None = None
        self._ips: frozenset[str] = frozenset()

    def require_usable(self) -> None:
        """Call before anything that may touch gRPC."""
        network.network_loop()
        if self._closed:
            raise AdvantagedError("the client is closed")

    async def channel(self) -> grpc.aio.Channel:
        """On the network thread, the channel. Raises OSError if no name in a list is known."""
        target = self.settings.target
        ips = self._ips if isinstance(target, str) else await look_up(target) or self._ips
        if not ips and not isinstance(target, str):
            raise OSError("no name in the list resolves")
        self.require_usable()
        if self._channel is None or ips != self._ips:
            self._channel = self._open(target if isinstance(target, str) else list_target(ips))
            self._ips = ips
        return self._channel

    def _open(self, grpc_target: str) -> grpc.aio.Channel:
        target, name, options = self.settings.target, self.settings.tls_server_name, [*_OPTIONS]
        if is_local(target):
            options.append(("grpc.enable_http_proxy", 0))
        if name or not isinstance(target, str):
            options.append(("grpc.default_authority", name or host_and_port(target[0])[0]))
        if credentials := self.credentials.channel_credentials():
            return grpc.aio.secure_channel(grpc_target, credentials, options)
        return grpc.aio.insecure_channel(grpc_target, options)

    # Any thread may call these three. Whoever removes a link from the deque owns it.

    def take_idle(self, mailbox: Mailbox) -> Link | None:
        with suppress(IndexError):
            while link := self._idle.pop():
                link.mailbox = mailbox  # First, so that an end is either seen here or posted there.
                if not link.is_stale():
                    return link
                link.finish()
        return None

    def keep_idle(self, link: Link) -> None:
        self._idle.append(link)
        if link.is_stale():
            self.finish_if_idle(link)

    def finish_if_idle(self, link: Link) -> None:
        with suppress(ValueError, IndexError):
            self._idle.remove(link)
            link.finish()

    def close(self) -> None:
        was_closed, self._closed = self._closed, True
        if was_closed or network.is_forked() or self._channel is None:
            return
        closing = asyncio.run_coroutine_threadsafe(self._close(), network.network_loop())
        if not network.is_current():  # The garbage collector may call from there.
            closing.result()

    async def _close(self) -> None:
        while link := self.take_idle(Mailbox()):
            link.finish()
        if self.running:
            await asyncio.wait([*self.running.values()], timeout=_FINISH_SECONDS)
        for link in self.running:
            link.cancel()
        channel, self._channel = self._channel, None
        if channel:
            await channel.close()
