"""Who is served now and who is told to come back, so that memory stays bounded."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import grpc

from advantaged.server import metrics
from advantaged.server.peers import disconnect
from advantaged.server.settings import MIB, Limits

WINDOW_BYTES = 2 * MIB
"""What gRPC lets a client send ahead of our reads, on each stream."""

_STALLED_SECONDS = 2.0
_COPIES_WHILE_READING = 4
_TURN_SECONDS, _MAX_WAIT_FOR_TURN_SECONDS = 0.5, 4.0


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

    def __init__(self, peer: str, may_send_large: bool) -> None:
        self.task = asyncio.current_task()
        self.peer = peer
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
        turns = limits.max_buffer_bytes // (_COPIES_WHILE_READING * limits.max_message_bytes)
        self._turns = asyncio.Semaphore(max(turns, 1))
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
        metrics.active_streams.set(len(self._calls))

    @asynccontextmanager
    async def turn_to_read(self) -> AsyncIterator[None]:
        """Keeps large messages from all arriving at once.

        gRPC tells a message's size only once it is whole, and an idle call looks like a slow one.
        So a turn lapses, and nobody waits long for one.
        """
        granted = False
        with suppress(TimeoutError):
            async with asyncio.timeout(_MAX_WAIT_FOR_TURN_SECONDS):
                granted = await self._turns.acquire()

        def end_turn() -> None:
            nonlocal granted
            if granted:
                granted = False
                self._turns.release()

        lapse = asyncio.get_running_loop().call_later(_TURN_SECONDS, end_turn)
        try:
            yield
        finally:
            lapse.cancel()
            end_turn()

    def admit(self, call: Call, message_bytes: int) -> None:
        """Count a message that has arrived, or refuse it. A call that is alone always gets in."""
        call.may_send_large = message_bytes > 4 * WINDOW_BYTES
        limit = self._limits.max_buffer_bytes
        if call.held_bytes or message_bytes > WINDOW_BYTES:
            limit -= limit // 8  # The rest is kept for ordinary batches, which pass quickly.
        # Its answer will be about as large again.
        if self._held_bytes + 2 * message_bytes > limit and self._held_bytes > call.held_bytes:
            self._short_of_memory = True
            raise _busy("max_buffer_bytes")
        self.hold(call, call.held_bytes + 2 * message_bytes)

    def hold(self, call: Call, nbytes: int) -> None:
        self._held_bytes += nbytes - call.held_bytes
        call.held_bytes = nbytes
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
            metrics.record_refusal("stalled", call.peer, why)
        if stalled:
            disconnect({call.peer for call in stalled})

    def drain(self) -> None:
        """Let each call finish the message that it has, then send it elsewhere."""
        self.draining = True
        for call in self._calls:
            if call.reading and call.task:
                call.task.cancel()
