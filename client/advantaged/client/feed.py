"""The rollouts of a pipeline, read ahead of their results.

The source is read on a thread or task of its own. So while it blocks, results that are ready
still reach the caller, and whatever piles up meanwhile can share a message.
"""

import asyncio
import atexit
import contextvars
import threading
import weakref
from collections import deque
from collections.abc import AsyncIterable, Iterable

from advantaged.client.waiting import Mailbox
from advantaged.model import Estimator, Rollout
from advantaged.model.bundle import Member
from advantaged.model.checks import check, require_estimator, require_many

# How far the source is read ahead: so many rollouts or steps, but always two rollouts.
_AHEAD_ROLLOUTS, _AHEAD_STEPS = 128, 1 << 20
_STOP_SECONDS = 1.0


class Feed:
    def __init__(
        self,
        source: Iterable[Rollout] | AsyncIterable[Rollout],
        estimator: Estimator,
        mailbox: Mailbox,
    ) -> None:
        require_estimator(estimator)
        require_many(source)
        self._estimator = estimator
        self._mailbox = mailbox
        self.ready: deque[Member] = deque()
        self.ended = False
        self.failure: BaseException | None = None
        """What the source, or the check of its next rollout, raised."""
        self._stopped = False
        # Each count has one writer.
        self._read = self._read_steps = self.answered = self._answered_steps = 0
        self._task: asyncio.Task[None] | None = None
        self._thread: threading.Thread | None = None
        self._room: threading.Event | asyncio.Event
        if isinstance(source, AsyncIterable):
            self._room = asyncio.Event()
            self._task = asyncio.create_task(self._read_async(source, self._room))
        else:
            self._room = threading.Event()
            arguments = self._read_blocking, source, self._room
            run = contextvars.copy_context().run
            self._thread = threading.Thread(None, run, "advantaged-feed", arguments, daemon=True)
            self._thread.start()
            _reading.add(self)

    def release(self, members: list[Member]) -> None:
        """Make room: these have been answered."""
        self.answered += len(members)
        self._answered_steps += sum(batch.size for batch, _ in members)
        self._room.set()

    def stop(self) -> None:
        self._stopped = True
        self._room.set()
        if self._task:
            self._task.cancel()

    def join(self) -> None:
        """Give the source a moment to hand over the rollout that it is making."""
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(_STOP_SECONDS)

    def _must_wait(self) -> bool:
        ahead, steps = self._read - self.answered, self._read_steps - self._answered_steps
        full = ahead >= _AHEAD_ROLLOUTS or (ahead >= 2 and steps >= _AHEAD_STEPS)
        return full and not self._stopped

    def _add(self, rollout: Rollout) -> None:
        batch, layout = check(rollout, self._estimator)
        self._read += 1
        self._read_steps += batch.size
        self.ready.append((batch.copy(), layout))  # The source may reuse its arrays.
        if len(self.ready) == 1:
            self._mailbox.put((self, None))

    def _end(self, failure: BaseException | None) -> None:
        self.failure, self.ended = failure, True
        self._mailbox.put((self, None))

    def _read_blocking(self, source: Iterable[Rollout], room: threading.Event) -> None:
        try:
            for rollout in source:
                self._add(rollout)
                while self._must_wait():
                    room.wait()
                    room.clear()
                if self._stopped:
                    break
        except BaseException as error:
            self._end(error)
        else:
            self._end(None)

    async def _read_async(self, source: AsyncIterable[Rollout], room: asyncio.Event) -> None:
        try:
            async for rollout in source:
                self._add(rollout)
                while self._must_wait():
                    await room.wait()
                    room.clear()
        except (Exception, asyncio.CancelledError) as error:
            self._end(error)
        else:
            self._end(None)


_reading: weakref.WeakSet[Feed] = weakref.WeakSet()


@atexit.register
def _stop_reading() -> None:
    """A thread that is inside torch when the interpreter ends aborts the process."""
    for feed in [*_reading]:
        feed.stop()
        feed.join()
