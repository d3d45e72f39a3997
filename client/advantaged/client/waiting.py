"""The only part in which the blocking and the asyncio client differ.

A call is a generator. To wait, it yields a number of seconds, and is sent the next event from its
mailbox, or None if none came in that time. `run` and `run_async` do the waiting.
"""

import asyncio
from collections.abc import Generator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")
Event: TypeAlias = tuple[Any, Any]
"""Who posted it, and what."""
Waits: TypeAlias = Generator[float, Event | None, T]


class Mailbox:
    """Takes events from any thread."""

    def __init__(self) -> None:
        self._events: SimpleQueue[Event] = SimpleQueue()

    def put(self, event: Event) -> None:
        self._events.put(event)

    def poll(self) -> Event | None:
        return None if self._events.empty() else self._events.get()

    def run(self, call: Waits[T]) -> T:
        try:
            seconds = next(call)
            while True:
                try:
                    event = self._events.get(timeout=seconds)
                except Empty:
                    event = None
                seconds = call.send(event)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        finally:
            call.close()


class AsyncMailbox(Mailbox):
    def __init__(self) -> None:
        super().__init__()
        self._waiter: asyncio.Future[None] | None = None

    def put(self, event: Event) -> None:
        self._events.put(event)
        if waiter := self._waiter:
            with suppress(RuntimeError):  # The loop has closed.
                waiter.get_loop().call_soon_threadsafe(_wake, waiter)

    async def run_async(self, call: Waits[T]) -> T:
        loop = asyncio.get_running_loop()
        try:
            seconds = next(call)
            while True:
                self._waiter = waiter = loop.create_future()
                timer = loop.call_later(seconds if self._events.empty() else 0, _wake, waiter)
                try:
                    await waiter
                finally:
                    self._waiter = None
                    timer.cancel()
                seconds = call.send(self.poll())
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        finally:
            call.close()


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
