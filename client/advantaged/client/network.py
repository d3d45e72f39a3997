"""The one thread of a process on which all clients' channels and streams run.

gRPC's blocking API polls in three threads per stream, which a few hundred streams cannot survive.
Its asyncio API needs none, and on a loop of our own it goes on while the caller is busy.
"""

import asyncio
import atexit
import os
import sys
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Protocol

from advantaged.model import AdvantagedError
from advantaged.wire.allocator import reuse_large_buffers

if sys.platform == "win32":
    from asyncio import new_event_loop
else:
    from uvloop import new_event_loop


class User(Protocol):
    async def disconnect(self) -> None: ...

    async def shut_down(self) -> None: ...


users: set[User] = set()
forking: set[int] = set()
"""The threads that are about to fork. While there is one, no stream may be opened."""

_MAX_WAIT_SECONDS = 5.0

_lock = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None
_pid: int | None = None
_tasks: set[asyncio.Task[None]] = set()


def is_forked() -> bool:
    """Whether a parent started the thread, which does not survive a fork."""
    return _pid is not None and _pid != os.getpid()


def is_current() -> bool:
    return threading.current_thread().name == "advantaged-network"


def loop() -> asyncio.AbstractEventLoop:
    """The thread's event loop, started on first use."""
    if _loop is not None and _pid == os.getpid():
        return _loop
    if is_forked():
        raise AdvantagedError(
            "this process was forked after its parent used a client, which cannot work; use the "
            "spawn start method, as in multiprocessing.get_context('spawn')"
        )
    with _lock:
        return _loop or _start()


def run(work: Callable[[], Coroutine[Any, Any, None]], wait: bool) -> None:
    """Run a short piece of work on the network thread."""
    done: SimpleQueue[object] = SimpleQueue()

    def begin() -> None:
        _tasks.add(task := asyncio.create_task(work()))
        task.add_done_callback(_tasks.discard)
        task.add_done_callback(done.put)

    loop().call_soon_threadsafe(begin)
    if wait:
        with suppress(Empty):
            done.get(timeout=_MAX_WAIT_SECONDS)


def _start() -> asyncio.AbstractEventLoop:
    global _loop, _pid
    reuse_large_buffers()
    _pid, new = os.getpid(), new_event_loop()
    threading.Thread(None, new.run_forever, "advantaged-network", daemon=True).start()
    atexit.register(_for_each_user, lambda user: user.shut_down())
    if sys.platform != "win32":
        os.register_at_fork(before=_before_fork, after_in_parent=_after_fork)
    _loop = new
    return new


def _for_each_user(work: Callable[[User], Coroutine[Any, Any, None]]) -> None:
    async def for_each() -> None:
        await asyncio.gather(*map(work, [*users]))

    if users and not is_forked():
        run(for_each, wait=True)


def _before_fork() -> None:
    """End all streams, which resume after the fork.

    A child that inherits an open one aborts about one time in four, even if it never uses gRPC,
    like a data loader's worker: gRPC ends the stream there, and wakes a thread that is gone.
    """
    forking.add(threading.get_ident())
    _for_each_user(lambda user: user.disconnect())


def _after_fork() -> None:
    forking.discard(threading.get_ident())
