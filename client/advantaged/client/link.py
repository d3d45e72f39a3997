"""One open gRPC stream, read into a mailbox."""

import asyncio
import time
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import grpc

from advantaged.client.failures import explain
from advantaged.client.network import network_loop
from advantaged.client.waiting import Mailbox
from advantaged.model import AdvantagedError, TooLargeError
from advantaged.wire import protocol
from advantaged.wire.outgoing import sequence_request

if TYPE_CHECKING:
    from advantaged.client.connection import Connection

# A stream stays with its replica, so each is replaced now and then to let the balancer choose.
_LIFETIME_SECONDS = {"ComputeStream": 5.0, "ContinueRollout": 30.0}
_SEQUENCE_BYTES = 1 << 20
_SEQUENCE_OVERHEAD_BYTES = _SEQUENCE_BYTES // protocol.MAX_SEQUENCE_REQUESTS


class Limits(NamedTuple):
    message_bytes: int
    request_steps: int

    def excess(self, nbytes: int, steps: int) -> str | None:
        """How a message of this size breaks a limit, if it does."""
        if nbytes > self.message_bytes:
            size, limit, name = f"{nbytes} bytes", self.message_bytes, "max_message_bytes"
        elif steps > self.request_steps:
            size, limit, name = f"{steps} steps", self.request_steps, "max_request_steps"
        else:
            return None
        return f"has {size}, over the server's limit of {limit} ({name})"


class Ending(NamedTuple):
    why: str
    at: float
    final: AdvantagedError | None = None
    """Set if trying again cannot help."""


class Link:
    """Posts (self, event) to `mailbox`: None once open, each response, and at last an Ending.

    A link with `retry_delay` waits that long, and then until some server can be reached. The
    public methods are for the caller's thread; the rest runs on the network thread.
    """

    def __init__(
        self,
        connection: "Connection",
        method: str,
        mailbox: Mailbox,
        retry_delay: float | None = None,
    ) -> None:
        self.mailbox = mailbox
        self._connection = connection
        self._method = method
        self._outbox: deque[bytes | None] = deque()
        self._posted = asyncio.Event()
        self._stale_at = float("inf")
        self._task: asyncio.Task[None] | None = None
        self._expiry: asyncio.TimerHandle | None = None
        self._refusal: TooLargeError | None = None
        self._loop = network_loop()
        self._loop.call_soon_threadsafe(self._start, retry_delay)

    def is_stale(self) -> bool:
        return time.monotonic() > self._stale_at

    def send(self, message: bytes) -> None:
        self._loop.call_soon_threadsafe(self._post, message)

    def finish(self) -> None:
        """Say that nothing more will be sent."""
        self._loop.call_soon_threadsafe(self._post, None)

    def cancel(self) -> None:
        self._loop.call_soon_threadsafe(lambda: self._task and self._task.cancel())

    def _start(self, retry_delay: float | None) -> None:
        self._task = self._loop.create_task(self._run(retry_delay))
        self._task.add_done_callback(self._end)
        self._connection.tasks.add(self._task)

    def _end(self, task: "asyncio.Task[None]") -> None:
        self._connection.tasks.discard(task)
        self._stale_at = 0.0
        self._task = None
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
        call: Any = channel.stream_stream(f"/{protocol.SERVICE}/{self._method}")(
            metadata=(*connection.credentials.metadata(), (protocol.SPLITS_HEADER, "1")),
            wait_for_ready=proven and retry_delay is not None,
        )
        # A write that fails hides the call's status. So when in doubt, wait until it is accepted.
        writing = None
        if connection.limits and retry_delay is None:
            writing = asyncio.create_task(self._write(call))
        try:
            if self._accept(await call.initial_metadata()):
                writing = writing or asyncio.create_task(self._write(call))
            while (response := await call.read()) is not grpc.aio.EOF:
                self.mailbox.put((self, response))
                del response
        finally:
            if writing:
                writing.cancel()
            call.cancel()

    def _accept(self, headers: Any) -> bool:
        if accepted := protocol.MAX_MESSAGE_BYTES_HEADER in headers:
            self._connection.limits = Limits(
                int(headers[protocol.MAX_MESSAGE_BYTES_HEADER]),
                int(headers[protocol.MAX_REQUEST_STEPS_HEADER]),
            )
            lifetime = _LIFETIME_SECONDS[self._method]
            self._stale_at = time.monotonic() + lifetime
            self._expiry = self._loop.call_later(lifetime, self._connection.finish_if_idle, self)
            self.mailbox.put((self, None))
        return accepted

    def _post(self, message: bytes | None) -> None:
        self._outbox.append(message)
        self._posted.set()

    async def _next_message(self) -> bytes | None:
        """The next message. Chunks that have piled up go together."""
        outbox, limits = self._outbox, self._connection.limits
        while not outbox:
            self._posted.clear()
            await self._posted.wait()
        first = outbox.popleft()
        if first is None or self._method != "ContinueRollout" or limits is None:
            return first
        room = min(_SEQUENCE_BYTES, limits.message_bytes, limits.request_steps) - len(first)
        together = [first]
        while outbox and (following := outbox[0]) is not None:
            room -= len(following) + _SEQUENCE_OVERHEAD_BYTES
            if room < 0:
                break
            together.append(following)
            outbox.popleft()
        return sequence_request(together) if len(together) > 1 else first

    async def _write(self, call: Any) -> None:
        # Reading tells why a call has failed.
        with suppress(grpc.RpcError, asyncio.InvalidStateError):
            while (message := await self._next_message()) is not None:
                limits = self._connection.limits
                if limits and (excess := limits.excess(len(message), 0)):
                    self._refusal = TooLargeError("message", excess)
                    call.cancel()
                    return
                await call.write(message)
                del message
            await call.done_writing()
