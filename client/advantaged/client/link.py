"""One open gRPC stream, read into a mailbox."""

import asyncio
import time
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import grpc

from advantaged.client.failures import explain
from advantaged.client.methods import Method
from advantaged.client.network import network_loop
from advantaged.client.waiting import Mailbox
from advantaged.model import AdvantagedError, TooLargeError
from advantaged.wire.protocol import MessageLimits

if TYPE_CHECKING:
    from advantaged.client.connection import Connection


class Ending(NamedTuple):
    why: str
    at: float
    final: AdvantagedError | None = None
    """Set if trying again cannot help."""


class Link:
    """Posts (self, event) to `mailbox`: the server's limits, each response, and last an Ending.

    A link with `retry_delay` waits that long, and then until some server can be reached. The
    public methods are for the caller's thread; the rest runs on the network thread.
    """

    def __init__(
        self,
        connection: "Connection",
        method: Method,
        mailbox: Mailbox,
        retry_delay: float | None = None,
    ) -> None:
        self.mailbox = mailbox
        self._connection = connection
        self._method = method
        self._limits = connection.limits
        self._outbox: deque[bytes] = deque()
        self._finished = False
        self._posted = asyncio.Event()
        self._stale_at = float("inf")
        self._task: asyncio.Task[None] | None = None
        self._call: Any = None
        self._expiry: asyncio.TimerHandle | None = None
        self._refusal: TooLargeError | None = None
        self._loop = network_loop()
        self._loop.call_soon_threadsafe(self._start, retry_delay)

    def is_stale(self) -> bool:
        return time.monotonic() > self._stale_at

    def send(self, message: bytes) -> None:
        self._outbox.append(message)
        self._loop.call_soon_threadsafe(self._posted.set)

    def finish(self) -> None:
        """Say that nothing more will be sent."""
        self._finished = True
        self._loop.call_soon_threadsafe(self._posted.set)

    def cancel(self) -> None:
        self._loop.call_soon_threadsafe(self._cancel)

    def _cancel(self) -> None:
        # gRPC leaks the message of a read whose task is cancelled, so end the call instead.
        if self._call is not None:
            self._call.cancel()
        elif self._task:
            self._task.cancel()

    def _start(self, retry_delay: float | None) -> None:
        self._task = self._loop.create_task(self._run(retry_delay))
        self._task.add_done_callback(self._end)
        self._connection.running[self] = self._task

    def _end(self, task: "asyncio.Task[None]") -> None:
        del self._connection.running[self]
        self._stale_at, self._task, self._call = 0.0, None, None
        if self._expiry:
            self._expiry.cancel()
        error = self._refusal if task.cancelled() else task.exception()
        why, final = explain(error, self._connection.settings)
        self.mailbox.put((self, Ending(why, time.monotonic(), final)))

    async def _run(self, retry_delay: float | None) -> None:
        connection = self._connection
        if retry_delay:
            await asyncio.sleep(retry_delay)
        channel = await connection.channel()
        # Until a TLS client has been let in once, it must see why attempts fail.
        proven = connection.limits is not None or not connection.settings.uses_tls
        call: Any = channel.stream_stream(self._method.path)(
            metadata=(*connection.credentials.metadata(), *connection.settings.name_headers()),
            wait_for_ready=proven and retry_delay is not None,
        )
        self._call = call
        # A write that fails hides the call's status. So when in doubt, wait until it is accepted.
        writing = None
        if self._limits and self._method.independent and retry_delay is None:
            writing = asyncio.create_task(self._write(call))
        try:
            if limits := MessageLimits.from_headers(await call.initial_metadata()):
                self._accepted(limits)
                writing = writing or asyncio.create_task(self._write(call))
            while (response := await call.read()) is not grpc.aio.EOF:
                self.mailbox.put((self, response))
                del response
        finally:
            call.cancel()
            self.finish()
            if writing:
                await writing

    def _accepted(self, limits: MessageLimits) -> None:
        self._limits = self._connection.limits = limits
        lifetime = self._method.lifetime_seconds
        self._stale_at = time.monotonic() + lifetime
        self._expiry = self._loop.call_later(lifetime, self._connection.finish_if_idle, self)
        self.mailbox.put((self, limits))

    async def _write(self, call: Any) -> None:
        with suppress(grpc.RpcError, asyncio.InvalidStateError):  # Reading tells why.
            while (self._outbox or not self._finished) and not call.done():
                if not self._outbox:
                    await self._posted.wait()
                    self._posted.clear()
                    continue
                assert self._limits is not None
                message = self._method.take(self._outbox, self._limits)
                if excess := self._limits.excess(len(message), 0):
                    self._refusal = TooLargeError("message", excess)
                    call.cancel()
                    return
                await call.write(message)
                del message
            await call.done_writing()
