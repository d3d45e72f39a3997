"""The Prometheus metrics of one worker. Every label value comes from a fixed list."""

import grpc
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    disable_created_metrics,
)

from advantaged.server.logs import log_refusal
from advantaged.server.runs.names import Caller
from advantaged.wire.protocol import SERVICE

disable_created_metrics()  # type: ignore[no-untyped-call]

REGISTRY = CollectorRegistry()
METHOD_TYPES = {
    "Compute": "unary",
    "ComputeStream": "bidi_stream",
    "ContinueRollout": "bidi_stream",
    "GetInfo": "unary",
}
REASONS = ("invalid", "non_finite", "too_large", "busy", "stalled", "unauthenticated", "internal")

_BUCKETS_MS = (0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75, 1, 1.5, 2.5, 5, 10, 25, 50, 100, 250, 500)
_BUCKETS = (*(round(ms / 1000, 6) for ms in _BUCKETS_MS), 1, 2.5, 10)
_GRPC_LABELS = ["grpc_type", "grpc_service", "grpc_method"]


def _histogram(name: str, help_text: str) -> Histogram:
    name = f"advantaged_{name}_duration_seconds"
    return Histogram(name, help_text, ["method"], buckets=_BUCKETS, registry=REGISTRY)


def _total_gauge(name: str, help_text: str) -> Gauge:
    return Gauge(name, help_text, registry=REGISTRY, multiprocess_mode="livesum")


_request = _histogram("request", "From reading a message to handing gRPC its last response.")
_queue = _histogram("queue", "From reading a message to starting work on it.")
_compute = _histogram("compute", "Decoding, checking, estimating and encoding a message.")
_errors = Counter("advantaged_errors", "Refusals and failures.", ["reason"], registry=REGISTRY)
_started = Counter("grpc_server_started", "Calls started.", _GRPC_LABELS, registry=REGISTRY)
_handled = Counter(
    "grpc_server_handled", "Calls ended.", [*_GRPC_LABELS, "grpc_code"], registry=REGISTRY
)
steps = Counter("advantaged_steps", "Steps answered, masked ones included.", registry=REGISTRY)
active_streams = _total_gauge("advantaged_active_streams", "Open calls that carry rollouts.")
buffered_bytes = _total_gauge("advantaged_buffered_bytes", "Bytes held for open calls.")
buffer_limit_bytes = _total_gauge("advantaged_buffer_limit_bytes", "Where calls are told busy.")
workers = _total_gauge("advantaged_workers", "Workers that are serving.")
heartbeat = Gauge(
    "advantaged_heartbeat_timestamp_seconds",
    "When an event loop last ran its housekeeping.",
    registry=REGISTRY,
    multiprocess_mode="livemax",
)

for _reason in REASONS:  # A series that starts at 0 shows its first increase.
    _errors.labels(_reason)


class MethodMetrics:
    """The series of one RPC."""

    def __init__(self, method: str) -> None:
        self._labels = METHOD_TYPES[method], SERVICE, method
        self.request = _request.labels(method)
        self.queue = _queue.labels(method)
        self.compute = _compute.labels(method)
        self.started = _started.labels(*self._labels)
        self.handled(grpc.StatusCode.OK)

    def handled(self, code: grpc.StatusCode) -> Counter:
        name = "Canceled" if code.name == "CANCELLED" else code.name.title().replace("_", "")
        return _handled.labels(*self._labels, "OK" if name == "Ok" else name)


def record_refusal(reason: str, peer: str, why: str, caller: Caller | None = None) -> None:
    _errors.labels(reason).inc()
    log_refusal(reason, peer, why, caller or Caller())
