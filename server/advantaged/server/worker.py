"""One event loop that serves gRPC, from binding its address to draining."""

import asyncio
import os
import signal
import threading
from collections.abc import Callable

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from advantaged.server import metrics
from advantaged.server.admission import WINDOW_BYTES, Admission
from advantaged.server.handlers import Handlers
from advantaged.server.security import Security
from advantaged.server.settings import Settings, StartupError
from advantaged.wire.allocator import reuse_large_buffers
from advantaged.wire.protocol import KEEPALIVE_MS, SERVICE

_HOUSEKEEPING_SECONDS = 0.5
_NOTICE_SHARE = 1 / 16  # Of the grace period: health says NOT_SERVING while calls still succeed.
_DRAIN_SHARE = 11 / 16  # Then calls may finish.
_EXIT_SHARE = 14 / 16  # By now the process is gone, whatever is still being computed.


def run_worker(
    settings: Settings,
    security: Security,
    on_serving: Callable[[], None] = lambda: None,
    on_stopping: Callable[[], None] = lambda: None,
    parent_fd: int | None = None,
) -> None:
    """Serve until SIGTERM or SIGINT, or until `parent_fd` closes."""
    reuse_large_buffers()
    uvloop.run(_serve(settings, security, on_serving, on_stopping, parent_fd))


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
        ("grpc.http2.min_ping_interval_without_data_ms", KEEPALIVE_MS // 4),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.keepalive_time_ms", 60_000),
        ("grpc.http2.max_pings_without_data", 0),
        # Calls that arrive together wait for admission, not for gRPC's smaller queue.
        ("grpc.server.max_pending_requests", 2 * settings.limits.max_streams + 1000),
        ("grpc.server.max_pending_requests_hard_limit", 2 * settings.limits.max_streams + 3000),
    ]


async def _serve(
    settings: Settings,
    security: Security,
    on_serving: Callable[[], None],
    on_stopping: Callable[[], None],
    parent_fd: int | None,
) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    if parent_fd is not None:
        loop.add_reader(parent_fd, stop.set)

    admission = Admission(settings.limits)
    server = grpc.aio.server(
        handlers=[Handlers(settings.limits, admission).generic_handler()],
        interceptors=security.interceptors(),
        options=_options(settings),
    )
    status = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    await status.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
    reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME], server)
    try:
        security.listen(server, settings.address)
    except RuntimeError:
        raise StartupError(f"gRPC cannot listen on {settings.address}") from None
    await server.start()
    metrics.heartbeat.set_to_current_time()
    metrics.workers.set(1)
    on_serving()

    housekeeping = asyncio.create_task(_keep_house(admission))
    await stop.wait()
    if parent_fd is not None:
        loop.remove_reader(parent_fd)
    on_stopping()
    _exit_within(settings.grace_seconds * _EXIT_SHARE)
    await status.enter_graceful_shutdown()
    await asyncio.sleep(settings.grace_seconds * _NOTICE_SHARE)
    stopping = asyncio.create_task(server.stop(settings.grace_seconds * _DRAIN_SHARE))
    await asyncio.sleep(0)  # Close the port first, so that no call is sent back here.
    admission.drain()
    await stopping
    housekeeping.cancel()


def _exit_within(seconds: float) -> None:
    timer = threading.Timer(seconds, os._exit, [0])
    timer.daemon = True
    timer.start()


async def _keep_house(admission: Admission) -> None:
    while True:
        await asyncio.sleep(_HOUSEKEEPING_SECONDS)
        metrics.heartbeat.set_to_current_time()
        admission.report()
        admission.evict_stalled()
