"""The futures that `Client.submit` returns, and the limit on how much they may hold."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from advantaged.client import network
from advantaged.client.calls import Call
from advantaged.client.job import Job
from advantaged.model import Result

MAX_UNANSWERED_BYTES = 64 << 20
_OVERHEAD_BYTES = 4096  # The Python objects around a call's arrays.

# Callbacks may call the client and wait, which on the network thread would never end.
_callbacks = ThreadPoolExecutor(1, "advantaged-callbacks")


class Backlog:
    """The submitted calls that are unanswered.

    Ctrl-C can leave the lock of a `threading.Condition` held, so this uses only plain locks.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sizes: dict[object, int] = {}
        self._nbytes = 0
        self._waiters: list[SimpleQueue[None]] = []

    def wait_until_within(self, nbytes: int) -> None:
        while self._nbytes > nbytes:
            changed: SimpleQueue[None] = SimpleQueue()
            with self._lock:
                if self._nbytes <= nbytes:
                    return
                self._waiters.append(changed)
            changed.get()

    def add(self, key: object, nbytes: int) -> None:
        with self._lock:
            self._sizes[key] = nbytes + _OVERHEAD_BYTES
            self._nbytes += nbytes + _OVERHEAD_BYTES

    def remove(self, key: object) -> None:
        with self._lock:
            self._nbytes -= self._sizes.pop(key, 0)
            while self._waiters:
                self._waiters.pop().put(None)


class SubmittedCall(Call[Result]):
    def __init__(self, job: Job[Result], client: object, backlog: Backlog) -> None:
        super().__init__(job)
        self._client = client  # It closes when nothing refers to it.
        self._backlog = backlog
        self.future = ResultFuture(self._release)

    def wake(self) -> None:
        with suppress(InvalidStateError):  # It was cancelled just now.
            try:
                result = self.outcome()
            except Exception as error:
                self.future.set_exception(error)
            else:
                self.future.set_result(result)

    def _release(self) -> None:
        self.abandon()
        self._backlog.remove(self.future)
        self._client = None


class ResultFuture(Future[Result]):
    """A future that can be cancelled until it is done, and keeps callbacks off the network."""

    def __init__(self, on_done: Callable[[], None]) -> None:
        super().__init__()
        self._on_done = on_done
        self._unfinished = threading.Lock()
        self._unfinished.acquire()
        super().add_done_callback(ResultFuture._finish)  # type: ignore[arg-type]

    def result(self, timeout: float | None = None) -> Result:
        # Ctrl-C in the base class's wait can leave its lock held, and stop the network thread.
        if timeout is None:
            with self._unfinished:
                pass
        return super().result(timeout)

    def add_done_callback(self, fn: Callable[[Future[Result]], object]) -> None:
        super().add_done_callback(partial(_call_back, fn))

    def _finish(self) -> None:
        if self.cancelled():
            self.set_running_or_notify_cancel()  # Only this tells `wait` and `as_completed`.
        self._on_done()
        del self._on_done  # The cycle would keep the result until the next garbage collection.
        self._unfinished.release()


def _call_back(callback: Callable[[Future[Result]], object], future: Future[Result]) -> None:
    if network.is_current():
        with suppress(RuntimeError):  # The interpreter is exiting.
            _callbacks.submit(_call_back, callback, future)
        return
    try:
        callback(future)
    except Exception:
        logging.getLogger("concurrent.futures").exception("exception in a callback of %r", future)
