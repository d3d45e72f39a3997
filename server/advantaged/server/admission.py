"""Who is served now and who is told to come back, so that memory stays bounded.

Each call is charged for what it holds, and the charges may add up to `max_buffer_bytes`. Calls that
wait for a slow client have a second allowance of that size, so that they take nothing from others.
"""

import asyncio
import time
from collections.abc import Callable

import grpc

from advantaged.model import InvalidRolloutError
from advantaged.server import metrics
from advantaged.server.runs.names import Caller
from advantaged.server.settings import MIB, Limits

WINDOW_BYTES = MIB
"""What gRPC lets a client send ahead of our reads, on each stream."""

PATIENCE_SECONDS, SLOWEST_BYTES_PER_SECOND = 2.0, MIB
"""A client is stalled once it is this long behind one that moves its bytes at this rate."""

_SLOW_SECONDS = 1.0
_ORDINARY_BYTES = 8 * MIB


class Refusal(Exception):
    """Ends a call with a status. A `reason` has it counted and logged."""

    def __init__(
        self, code: grpc.StatusCode, why: str | InvalidRolloutError, reason: str | None = None
    ) -> None:
        super().__init__(str(why))
        self.code = code
        self.reason = reason
        self.error = why if isinstance(why, InvalidRolloutError) else None


def try_again(why: str, reason: str | None = None) -> Refusal:
    return Refusal(grpc.StatusCode.UNAVAILABLE, f"{why}; try again", reason)


class Call:
    """One call: what it holds, and what it is waiting for."""

    def __init__(self, peer: str, caller: Caller, authorization: str) -> None:
        self.task = asyncio.current_task()
        self.peer = peer
        self.caller = caller
        self.authorization = authorization
        self.held_bytes = 0
        self.reading = False
        self.heartbeat: asyncio.Task[None] | None = None  # One that is being written.
        self.waiting_since: float | None = None
        """Set while the client owes the rest of a request, or has not taken a response."""
        self.stalled_at = 0.0
        self.ending: Refusal | None = None

    def end(self, refusal: Refusal) -> None:
        """End the call as soon as it has answered the request that it has."""
        if self.ending is None:
            self.ending = refusal
            if self.reading and self.task:
                self.task.cancel()


class Admission:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._calls: set[Call] = set()
        self._held_bytes = 0
        self._slow_bytes = 0  # The part of that which the second allowance covers.
        self._ordinary_bytes = 0  # The part that calls of ordinary size hold.
        self._short_of_memory = False
        self._draining = False
        metrics.buffer_limit_bytes.set(limits.max_buffer_bytes)

    def enter(self, call: Call) -> None:
        if self._draining:
            raise try_again("the server is shutting down")
        if len(self._calls) >= self._limits.max_streams:
            raise try_again("the server is busy (max_streams)", "busy")
        self._calls.add(call)
        metrics.active_streams.set(len(self._calls))

    def leave(self, call: Call) -> None:
        self.charge(call, 0)
        self._calls.discard(call)
        metrics.buffered_bytes.set(self._held_bytes)
        metrics.active_streams.set(len(self._calls))

    def charge(self, call: Call, nbytes: int) -> None:
        """Set what a call holds, or refuse it if that is more than before and does not fit.

        No call waits for memory, so none can wait for another. One that is alone always fits.
        """
        if nbytes > call.held_bytes:
            limit = self._limits.max_buffer_bytes
            others = self._held_bytes - self._slow_bytes - call.held_bytes
            if call.held_bytes or nbytes > _ORDINARY_BYTES:
                # The last eighth is kept for ordinary batches, which pass quickly.
                fits = others + nbytes <= limit - limit // 8
            else:  # They have it even when slow calls, on going ahead, have filled the rest.
                fits = others + nbytes <= limit or self._ordinary_bytes + nbytes <= limit // 8
            if others > 0 and not fits:
                self._short_of_memory = True
                raise try_again("the server is busy (max_buffer_bytes)", "busy")
        for change in (nbytes, -call.held_bytes):
            self._held_bytes += change
            if abs(change) <= _ORDINARY_BYTES:
                self._ordinary_bytes += change
        call.held_bytes = nbytes

    def review(self) -> bool:
        """Find the slow clients. True if stalled readers now keep others from being served."""
        metrics.buffered_bytes.set(self._held_bytes)
        now, allowance = time.monotonic(), self._limits.max_buffer_bytes
        slow = [c for c in self._calls if c.waiting_since and c.waiting_since < now - _SLOW_SECONDS]
        # A client that does not read has probably filled its window, too.
        room = allowance - WINDOW_BYTES * len(slow)
        self._slow_bytes = min(sum(call.held_bytes for call in slow), room)
        if not self._short_of_memory:
            return False
        self._short_of_memory = False
        stalled = [call for call in slow if call.stalled_at < now]
        for call in stalled:
            if call.reading:
                why = "the parts of the request came too slowly for a server short of memory"
                call.end(try_again(why, "stalled"))
        readers = [call for call in stalled if not call.reading]
        if sum(call.held_bytes + WINDOW_BYTES for call in readers) <= allowance:
            return False
        for call in readers:
            why = "it does not read its responses, and the server is short of memory"
            metrics.record_refusal("stalled", call.peer, why, call.caller)
        return True

    def end_calls(self, affected: Callable[[Call], bool], why: str) -> None:
        for call in filter(affected, self._calls):
            call.end(try_again(why))

    def drain(self) -> None:
        """Let each call finish the request that it has, then send it elsewhere."""
        self._draining = True
        self.end_calls(lambda _: True, "the server is shutting down")
