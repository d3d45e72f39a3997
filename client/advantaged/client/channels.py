"""A client's gRPC channels, one for each of its targets. They belong to the network thread."""

import asyncio
import random
from collections import deque
from typing import Any

import grpc

from advantaged.client import network
from advantaged.client.credentials import Credentials
from advantaged.client.failures import is_http_413
from advantaged.client.settings import Settings
from advantaged.client.targets import host_and_port, may_use_proxy
from advantaged.model import AdvantagedError
from advantaged.v1 import advantage_pb2 as pb
from advantaged.wire.protocol import HEARTBEAT_HEADER, SERVICE

_State = grpc.ChannelConnectivity
_OPTIONS: list[tuple[str, int | str]] = [
    ("grpc.lb_policy_name", "round_robin"),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_retries", 0),  # They stop at 256 KiB, and would keep a copy of what we send.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # A ping waits behind our data, so on a slow link it would fail a live connection. gRPC sends
    # a keepalive only when no byte has come for this long, which the server's heartbeats prevent,
    # and we turn off its other pings, those that size the window.
    ("grpc.keepalive_time_ms", 7000),
    ("grpc.http2.ping_timeout_ms", 4000),
    ("grpc.keepalive_timeout_ms", 12_000),  # This also limits how long TCP retransmits.
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 8 << 20),
    ("grpc.http2.max_frame_size", 1 << 20),
]
_GRACE_SECONDS = 60.0
_ASK_SECONDS = 5.0


class Channels:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.credentials = Credentials(settings)
        self.closed = False
        self._channels: deque[grpc.aio.Channel] = deque()
        self._pems: object = None
        self._replaced: dict[grpc.aio.Channel, asyncio.Task[None]] = {}

    def open_stream(self, path: str) -> Any:
        """A new stream on the next channel, or None while it is too early to open one."""
        if network.forking:
            return None
        channel = self.next_channel()
        metadata = *self.credentials.headers, *self.settings.name_headers(), (HEARTBEAT_HEADER, "1")
        return channel and channel.stream_stream(path)(metadata=metadata)

    def next_channel(self) -> grpc.aio.Channel | None:
        """The connected channels take turns. If all have failed, any of them will tell why."""
        if self.closed:
            raise AdvantagedError("the client is closed")
        self.credentials.refresh()
        if not self._channels or self._pems != self.credentials.pems:
            self._replace_channels()
        channels = self._channels
        if len(channels) == 1:
            return channels[0]
        channels.rotate(-1)
        states = [channel.get_state(try_to_connect=True) for channel in channels]
        if _State.READY in states:
            channels.rotate(-states.index(_State.READY))
        elif _State.IDLE in states or _State.CONNECTING in states:
            return None
        return channels[0]

    async def proxy_refuses(self, nbytes: int) -> bool:
        """Whether a proxy's limit on a request's size is below `nbytes`.

        A proxy cuts a stream that passes the limit without a word. It gives the reason, as HTTP
        status 413, only to a call that has had no headers yet, so we make a unary one of that size.
        """
        step = pb.Tensor(numbers=[1])
        rollout, estimator = (
            pb.Rollout(rewards=step, terminated=step),
            pb.Estimator(total_reward=pb.TotalReward()),
        )
        request = pb.ComputeRequest(payload=bytes(nbytes), rollout=rollout, estimator=estimator)
        if self._channels:
            compute: Any = self._channels[0].unary_unary(f"/{SERVICE}/Compute")
            headers = self.credentials.headers
            try:
                await compute(request.SerializeToString(), metadata=headers, timeout=_ASK_SECONDS)
            except grpc.aio.AioRpcError as error:
                return is_http_413(error)
        return False

    async def disconnect(self) -> None:
        channels, self._channels = [*self._channels, *self._replaced], deque()
        for channel in channels:
            await channel.close()

    def _replace_channels(self) -> None:
        for channel in self._channels:
            self._replaced[channel] = asyncio.create_task(self._retire(channel))
        target = self.settings.target
        targets = [target] if isinstance(target, str) else [*target]
        random.SystemRandom().shuffle(targets)  # Actors often share a seed.
        self._channels, self._pems = deque(map(self._open, targets)), self.credentials.pems

    async def _retire(self, channel: grpc.aio.Channel) -> None:
        await asyncio.sleep(_GRACE_SECONDS)  # By then its streams have been replaced.
        await channel.close()
        del self._replaced[channel]

    def _open(self, target: str) -> grpc.aio.Channel:
        options, name = [*_OPTIONS], self.settings.tls_server_name
        if not may_use_proxy(target):
            options.append(("grpc.enable_http_proxy", 0))
        if not isinstance(self.settings.target, str):
            name = name or host_and_port(self.settings.target[0])[0]
            target = f"dns:///{target}"
        if name:
            options.append(("grpc.default_authority", name))
        if pems := self.credentials.pems:
            return grpc.aio.secure_channel(target, grpc.ssl_channel_credentials(*pems), options)
        return grpc.aio.insecure_channel(target, options)
