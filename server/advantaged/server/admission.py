"""Who is served now and who is told to come back, so that memory stays bounded."""

import asyncio
import time

import grpc

from advantaged.server import metrics
from advantaged.server.peers import disconnect
from advantaged.server.runs.names import Caller
from advantaged.server.settings import MIB, Limits
from advantaged.server.turns import ReadTurns

WINDOW_BYTES = 2 * MIB
"""What gRPC lets a client send ahead of our reads, on each stream."""
COPIES = 3
"""How many times over a message or its answer is held, between gRPC and us."""

_STALLED_SECONDS = 2.0


class Refusal(Exception):
    """Ends a call with a status. A `reason` has it counted and logged."""

    def __init__(self, code: grpc.StatusCode, why: str, reason: str | None = None) -> None:
        super().__init__(why)
        self.code = code
        self.reason = reason


def _busy(limit: str) -> Refusal:
    why = f"the server is busy ({limit}); try again"
    return Refusal(grpc.StatusCode.UNAVAILABLE, why, "busy")


def leaving() -> Refusal:
    return Refusal(grpc.StatusCode.UNAVAILABLE, "the server is shutting down; try again")


class Call:
    """One call: what it holds, and what it is waiting for."""

    def __init__(self, peer: str, caller: Caller, may_send_large: bool) -> None:
        self.task = asyncio.current_task()
        self.peer = peer
        self.caller = caller
        self.may_send_large = may_send_large
        self.held_bytes = 0
        self.reading = False
        self.writing_since: float | None = None


class Admission:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._calls: set[Call] = set()
        self._held_bytes = 0
        self._short_of_memory = False
        turns = limits.max_buffer_bytes // ((COPIES + 1) * limits.max_message_bytes)
        self.reads = ReadTurns(max(turns, 1))
        self.draining = False
        metrics.buffer_limit_bytes.set(limits.max_buffer_bytes)

    def enter(self, call: Call) -> None:
        if len(self._calls) >= self._limits.max_streams:
            raise _busy("max_streams")
        self._calls.add(call)
        metrics.active_streams.set(len(self._calls))

    def leave(self, call: Call) -> None:
        self.hold(call, 0)
        self._calls.discard(call)
        self.report()
        metrics.active_streams.set(len(self._calls))

    def admit(self, call: Call, message_bytes: int) -> None:
        """Count a message that has arrived, or refuse it. A call that is alone always gets in."""
        call.may_send_large = message_bytes > 4 * WINDOW_BYTES
        limit = self._limits.max_buffer_bytes
        if call.held_bytes or message_bytes > WINDOW_BYTES:
            limit -= limit // 8  # The rest is kept for ordinary batches, which pass quickly.
        needed = COPIES * message_bytes
        if self._held_bytes + needed > limit and self._held_bytes > call.held_bytes:
            self._short_of_memory = True
            raise _busy("max_buffer_bytes")
        self.hold(call, call.held_bytes + needed)

    def hold(self, call: Call, nbytes: int) -> None:
        self._held_bytes += nbytes - call.held_bytes
        call.held_bytes = nbytes

    def report(self) -> None:
        metrics.buffered_bytes.set(self._held_bytes)

    def evict_stalled(self) -> None:
        """If others were turned away, disconnect the clients that leave responses unread."""
        if not self._short_of_memory:
            return
        self._short_of_memory = False
        cutoff = time.monotonic() - _STALLED_SECONDS
        stalled = [c for c in self._calls if c.writing_since and c.writing_since < cutoff]
        for call in stalled:
            call.writing_since = None
            why = "it does not read its responses, and the server is short of memory"
            metrics.record_refusal("stalled", call.peer, why, call.caller)
        if stalled:
            disconnect({call.peer for call in stalled})

    def drain(self) -> None:
        """Let each call finish the message that it has, then send it elsewhere."""
        self.draining = True
        for call in self._calls:
            if call.reading and call.task:
                call.task.cancel()
