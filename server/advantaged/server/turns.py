"""Turns to read, which keep many large messages from arriving at once.

gRPC tells a message's size only once it is whole, and a call that is idle looks like one whose
message is on its way. What tells them apart is the process's memory: a turn lasts while that grows,
and otherwise lapses at once.
"""

import asyncio
import resource
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from advantaged.server.settings import MIB

_TICK_SECONDS, _MAX_TURN_SECONDS, _MAX_WAIT_SECONDS = 0.005, 0.5, 4.0
_GROWTH_BYTES, _GROWTH_SECONDS = 4 * MIB, 0.25


class ReadTurns:
    def __init__(self, count: int) -> None:
        self._free = asyncio.Semaphore(count)
        self._marked_at = self._growing_until = 0.0
        self._marked_bytes = 0

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        loop, held = asyncio.get_running_loop(), False
        with suppress(TimeoutError):
            async with asyncio.timeout(_MAX_WAIT_SECONDS):
                held = await self._free.acquire()
        ends_at = time.monotonic() + _MAX_TURN_SECONDS

        def release() -> None:
            nonlocal held
            if held:
                held = False
                self._free.release()

        def tick() -> None:
            if held and self._is_memory_growing() and time.monotonic() < ends_at:
                loop.call_later(_TICK_SECONDS, tick)
            else:
                release()

        self._is_memory_growing()
        loop.call_later(_TICK_SECONDS, tick)
        try:
            yield
        finally:
            release()

    def _is_memory_growing(self) -> bool:
        now = time.monotonic()
        touched = resource.getrusage(resource.RUSAGE_SELF).ru_minflt * resource.getpagesize()
        if now > self._marked_at + _GROWTH_SECONDS:
            self._marked_at, self._marked_bytes = now, touched
        elif touched - self._marked_bytes > _GROWTH_BYTES:
            self._growing_until = now + _GROWTH_SECONDS
        return now < self._growing_until
