"""Who is served now and who is told to come back, so that memory stays bounded."""

import asyncio
import time

import grpc

from advantaged.server import metrics
from advantaged.server.settings import MIB, Settings

WINDOW_BYTES = 2 * MIB
"""What gRPC lets a client send ahead of our reads, on each stream."""

_STALLED_SECONDS_WHEN_BUSY = 1.0


class Refusal(Exception):
    """Ends a call with a status. A `reason` has it counted and logged."""

    def __init__(self, code: grpc.StatusCode, why: str, reason: str | None = None) -> None:
        super().__init__(why)
        self.code = code
        self.reason = reason


def _busy(limit: str) -> Refusal:
    why = f"the server is busy ({limit}); try again"
    return Refusal(grpc.StatusCode.UNAVAILABLE, why, "busy")


def _leaving() -> Refusal:
    return Refusal(grpc.StatusCode.UNAVAILABLE, "the server is shutting down; try again")


class Call:
    """One admitted call: what it holds, and what it is waiting for."""

    def __init__(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        self.held_bytes = 0
        self.reading = False
        self.writing_since: float | None = None
        self.interruption: Refusal | None = None

    def interrupt(self, refusal: Refusal) -> None:
        if self.interruption is None:
            self.interruption = refusal
            self._task.cancel()


class Admission:
    def __init__(self, settings: Settings) -> None:
        self._limits = settings.limits
        self._stall_seconds = settings.stall_seconds
        self._calls: set[Call] = set()
        self._held_bytes = 0
        self._draining = False
        metrics.buffer_limit_bytes.set(self._limits.max_buffer_bytes)

    def enter(self, call: Call) -> None:
        if len(self._calls) >= self._limits.max_streams:
            raise _busy("max_streams")
        self._calls.add(call)
        metrics.active_streams.set(len(self._calls))

    def leave(self, call: Call) -> None:
        self.hold(call, 0)
        self._calls.discard(call)
        metrics.active_streams.set(len(self._calls))

    def require_serving(self) -> None:
        if self._draining:
            raise _leaving()

    def admit(self, call: Call, message_bytes: int) -> None:
        """Count a message that has arrived, or refuse it. A call that is alone always gets in."""
        limit = self._limits.max_buffer_bytes
        if call.held_bytes or message_bytes > WINDOW_BYTES:
            limit -= limit // 8  # The rest is kept for ordinary batches, which pass quickly.
        if self._held_bytes + message_bytes > limit and self._held_bytes > call.held_bytes:
            self.end_stalled(_STALLED_SECONDS_WHEN_BUSY)
            raise _busy("max_buffer_bytes")
        self.hold(call, call.held_bytes + message_bytes)

    def hold(self, call: Call, nbytes: int) -> None:
        self._held_bytes += nbytes - call.held_bytes
        call.held_bytes = nbytes
        metrics.buffered_bytes.set(self._held_bytes)

    def end_stalled(self, seconds: float | None = None) -> None:
        """End the calls whose clients have left a response unread for too long."""
        cutoff = time.monotonic() - (seconds or self._stall_seconds)
        for call in self._calls:
            if call.writing_since is not None and call.writing_since < cutoff:
                why = "the client stopped reading its responses"
                call.interrupt(Refusal(grpc.StatusCode.UNAVAILABLE, why, "stalled"))

    def drain(self) -> None:
        """Let each call finish the message that it has, then send it elsewhere."""
        self._draining = True
        for call in self._calls:
            if call.reading:
                call.interrupt(_leaving())
