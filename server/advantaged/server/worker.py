"""One event loop that serves gRPC, from binding its address to draining."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from advantaged.server import metrics
from advantaged.server.admission import WINDOW_BYTES, Admission
from advantaged.server.handlers import Handlers
from advantaged.server.logs import log
from advantaged.server.security import Security
from advantaged.server.settings import Settings, StartupError
from advantaged.wire.allocator import reuse_large_buffers
from advantaged.wire.protocol import SERVICE

if sys.platform == "win32":
    from asyncio import run
else:
    from uvloop import run

_HOUSEKEEPING_SECONDS = 0.5
_NOTICE_SHARE = 1 / 16  # Of the grace period: health says NOT_SERVING while calls still succeed.
_DRAIN_SHARE = 11 / 16  # Then calls may finish.
_EXIT_SHARE = 14 / 16  # By now the process is gone, whatever is still being computed.


def run_worker(
    settings: Settings,
    security: Security,
    on_serving: Callable[[], None] = lambda: None,
    on_stopping: Callable[[], None] = lambda: None,
    on_heartbeat: Callable[[], None] = lambda: None,
    parent_fd: int | None = None,
) -> None:
    """Serve until SIGTERM or SIGINT, or until `parent_fd` closes."""

    async def serve() -> None:
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(
                number, lambda *_: loop.is_closed() or loop.call_soon_threadsafe(stop.set)
            )
        if parent_fd is not None:
            loop.add_reader(parent_fd, stop.set)
        worker = _Worker(settings, security)
        await worker.start()
        on_serving()
        while not stop.is_set():
            on_heartbeat()
            await worker.keep_house()
            with suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), _HOUSEKEEPING_SECONDS)
        if parent_fd is not None:
            loop.remove_reader(parent_fd)
        on_stopping()
        await worker.stop()

    reuse_large_buffers()
    run(serve())


class _Worker:
    def __init__(self, settings: Settings, security: Security) -> None:
        self._settings = settings
        self._security = security
        self._tokens = security.tokens.value
        self._admission = Admission(settings.limits)
        self._handlers = Handlers(settings.limits, self._admission)

    async def start(self) -> None:
        self._server = grpc.aio.server(
            handlers=[self._handlers.generic_handler()],
            interceptors=self._security.interceptors(),
            options=_options(self._settings),
        )
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        await self._health.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME], self._server)
        try:
            self._security.listen(self._server, self._settings.address)
        except RuntimeError:
            raise StartupError(f"gRPC cannot listen on {self._settings.address}") from None
        await self._server.start()
        metrics.heartbeat.set_to_current_time()
        metrics.workers.set(1)

    async def keep_house(self) -> None:
        metrics.heartbeat.set_to_current_time()
        try:
            clogged = self._admission.review()
            self._follow_secrets()
        except Exception:
            log.exception("housekeeping failed, and will run again")
            return
        if clogged:
            # gRPC keeps an unread response whatever a handler does. Only stopping frees it.
            log.error("unread responses fill the memory; ending all connections to free them")
            await self._server.stop(None)
            await self.start()

    def _follow_secrets(self) -> None:
        self._security.refresh()
        if self._security.tokens.value is not self._tokens:
            self._tokens = self._security.tokens.value
            # The status asks for another try, as the client may have a newer token by now.
            self._admission.end_calls(
                lambda call: not self._security.accepts(call.authorization),
                "the call's bearer token was withdrawn",
            )

    async def stop(self) -> None:
        grace = self._settings.grace_seconds
        last_resort = threading.Timer(grace * _EXIT_SHARE, os._exit, [0])
        last_resort.daemon = True
        last_resort.start()
        await self._health.enter_graceful_shutdown()
        await asyncio.sleep(grace * _NOTICE_SHARE)
        stopping = asyncio.create_task(self._server.stop(grace * _DRAIN_SHARE))
        await asyncio.sleep(0)  # Close the port first, so that no call is sent back here.
        self._admission.drain()
        await stopping


def _options(settings: Settings) -> list[tuple[str, int]]:
    return [
        ("grpc.so_reuseport", int(settings.workers > 1)),
        ("grpc.max_receive_message_length", settings.limits.max_message_bytes),
        # No compression: older grpcio does not bound what a message inflates to.
        ("grpc.compression_enabled_algorithms_bitset", 1),
        # A fixed window bounds what a stalled stream holds.
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.lookahead_bytes", WINDOW_BYTES),
        ("grpc.http2.max_frame_size", WINDOW_BYTES),
        # Clients read DNS again only when a connection ends. Open calls are left to finish.
        ("grpc.max_connection_age_ms", int(settings.max_connection_age_seconds * 1000)),
        # Allow the clients' pings, and notice clients that have vanished.
        ("grpc.http2.min_ping_interval_without_data_ms", 1000),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.keepalive_time_ms", 60_000),
        ("grpc.keepalive_timeout_ms", 60_000),  # On a slow link, the answer waits behind data.
        ("grpc.http2.max_pings_without_data", 0),
        # Calls that arrive together wait for admission, not for gRPC's smaller queue.
        ("grpc.server.max_pending_requests", 2 * settings.limits.max_streams + 1000),
        ("grpc.server.max_pending_requests_hard_limit", 2 * settings.limits.max_streams + 3000),
    ]
