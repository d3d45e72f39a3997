"""The one thread of a process on which all clients' channels and streams run.

gRPC's blocking API polls in three threads per stream, which a few hundred streams cannot survive.
Its asyncio API needs none, and on a loop of our own it goes on while the caller is busy.
"""

import asyncio
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path

from advantaged.model import AdvantagedError
from advantaged.wire.allocator import reuse_large_buffers

if sys.platform == "win32":
    from asyncio import new_event_loop
else:
    from uvloop import new_event_loop

# gRPC's fork support restarts its threads in a forked child, and about one such child in four then
# aborts, even one that never uses gRPC, like a data loader's worker. gRPC reads this on first use.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

_lock = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None
_pid: int | None = None


def _note_other_users() -> None:
    """Before a fork, count gRPC as started here if its threads show, whoever started it."""
    global _pid
    with suppress(OSError):
        names = (path.read_text() for path in Path("/proc/self/task").glob("*/comm"))
        if _pid is None and any(name.startswith(("event_engine", "grpc_")) for name in names):
            _pid = os.getpid()


if sys.platform == "linux":
    os.register_at_fork(before=_note_other_users)


def is_forked() -> bool:
    """Whether a parent started gRPC, which does not survive a fork."""
    return _pid is not None and _pid != os.getpid()


def is_current() -> bool:
    return threading.current_thread().name == "advantaged-network"


def network_loop() -> asyncio.AbstractEventLoop:
    """The thread's event loop, started on first use."""
    global _loop, _pid
    if is_forked():
        raise AdvantagedError(
            "this process was forked after its parent used gRPC, which cannot work; use the "
            "spawn start method, as in multiprocessing.get_context('spawn')"
        )
    if _loop is None:
        with _lock:
            if _loop is None:
                reuse_large_buffers()
                _pid, loop = os.getpid(), new_event_loop()
                threading.Thread(None, loop.run_forever, "advantaged-network", daemon=True).start()
                _loop = loop
    return _loop
