"""Carries one conversation over gRPC streams, one after another, on the network thread.

When a stream breaks, `Link._run` asks `Failures` whether that is a refusal. If it is not, the
conversation takes back what was unanswered (`ended`), and after a pause that `Patience` sets, a new
stream is sent it again. Beside this, `Link._keep_time` fails whatever has heard from no server for
the timeout.
"""

import asyncio
from contextlib import suppress
from typing import Any, Generic, TypeVar

import grpc

from advantaged.client.channels import Channels
from advantaged.client.conversation import Conversation, LeaveStream
from advantaged.client.failures import Failures, over_proxys_limit, was_reset
from advantaged.client.patience import Patience
from advantaged.model import AdvantagedError, ServerTooOldError, UnavailableError
from advantaged.wire.parts import in_parts
from advantaged.wire.protocol import MessageLimits

C = TypeVar("C", bound=Conversation)

_REPLICAS_TO_TRY = 8  # In search of one that is new enough.
_PAUSE_SECONDS = 0.02
_BULKY_BYTES = 128 << 10
_SPARE_BYTES = 64  # Room for the rest of a request that is mostly payload.


class Link(Generic[C]):
    """It has a task, and a stream, only from the first `send` until it has been idle a while."""

    def __init__(self, conversation: C, channels: Channels, running: "set[Link[Any]]") -> None:
        self.conversation = conversation
        self._patience = Patience(channels.settings.timeout)
        self.task: asyncio.Task[None] | None = None
        self._channels = channels
        self._running = running
        self._failures = Failures(channels.settings, channels.credentials)
        self._work = asyncio.Event()
        self._stream: Any = None
        self._too_old = 0
        # These describe the present stream.
        self._retiring = self._bulky = self._answered = False
        self._written = 0

    def send(self, work: object) -> None:
        """Add a call or a chunk to the conversation."""
        self.conversation.add(work, self._patience.now)
        self._work.set()
        if self.task is None:
            self.task = asyncio.create_task(self._run())
            self._running.add(self)

    def close(self, error: AdvantagedError) -> None:
        """Fail what is waiting, and end the stream: politely if it is idle."""
        busy = self.conversation.waiting
        self.conversation.fail(error)
        if busy:
            self.cancel_stream()
        self._retiring = True
        self._work.set()

    def cancel_stream(self) -> bool:
        """End the stream, and say whether there still is one."""
        if self._stream:
            self._stream.cancel()  # gRPC would leak the message of a read whose task we cancelled.
        return self._stream is not None

    async def _run(self) -> None:
        """Open streams until nothing is waiting. Each is sent what the last left unanswered."""
        self._patience.advanced()
        self._too_old = 0
        ticking = asyncio.create_task(self._keep_time())
        while self.conversation.waiting:
            refusal, pause = None, 0.0
            try:
                await self._use_a_stream()
            except (LeaveStream, asyncio.CancelledError):  # gRPC raises the latter on `cancel`.
                pass
            except ServerTooOldError:
                self._too_old += 1
                pause = _PAUSE_SECONDS
            except Exception as error:
                refusal = self._failures.refusal(error)
                pause = self._patience.broke()
            self.conversation.ended(refusal)
            if self.conversation.waiting:
                await asyncio.sleep(pause)
        ticking.cancel()
        self._running.discard(self)
        self.task = None

    async def _use_a_stream(self) -> None:
        self._patience.opening()
        self._retiring = self._bulky = self._answered = False
        self._written = 0
        stream = self._stream = self._channels.open_stream(self.conversation.path)
        if stream is None:
            await asyncio.sleep(_PAUSE_SECONDS)
            return
        writing, headers, limits = None, (), None
        try:
            # A write that fails hides the stream's status, so none is made before it is accepted.
            headers = await stream.initial_metadata()
            if (limits := MessageLimits.from_headers(headers)) is None:
                await stream.read()  # This raises the reason.
                raise ConnectionError("what answers there is not this service")
            self._failures.accepted()
            self._patience.opening()  # On a slow link, opening can take a stream's whole lifetime.
            self._retiring = False
            self.conversation.opened(limits, last_try=self._too_old >= _REPLICAS_TO_TRY)
            writing = asyncio.create_task(self._write(stream, limits))
            await self._read(stream)
        except grpc.aio.AioRpcError as error:
            # Only a proxy sends that header. If this stream got somewhere, so can the next.
            if limits and "server" in headers and was_reset(error) and not self._answered:
                nbytes = min(self._written, limits.message_bytes - _SPARE_BYTES)
                if await self._channels.proxy_refuses(nbytes):
                    raise over_proxys_limit(nbytes) from None
            raise
        finally:
            stream.cancel()
            self._work.set()
            try:
                if writing:
                    await writing
            finally:
                self._stream = None

    async def _read(self, stream: Any) -> None:
        conversation, patience = self.conversation, self._patience
        while (response := await stream.read()) is not grpc.aio.EOF:
            if response and conversation.received(response):
                patience.advanced()
                self._answered = True
            else:  # It is a heartbeat, or says that what was sent again has arrived.
                patience.heard()
            del response
            if conversation.waiting:
                self._work.set()
        if not self._retiring:
            raise ConnectionError("the server ended the stream")
        self._too_old = 0

    async def _write(self, stream: Any, limits: MessageLimits) -> None:
        conversation = self.conversation
        try:
            with suppress(grpc.RpcError, asyncio.InvalidStateError):  # Reading tells why.
                while not stream.done():
                    if self._retiring and not conversation.held_by_server:
                        await stream.done_writing()  # The server answers the rest, and ends.
                        return
                    if self._retiring and not conversation.waiting:
                        raise LeaveStream
                    self._work.clear()
                    messages = conversation.next_messages()
                    for message in messages:
                        self._bulky |= len(message) > _BULKY_BYTES
                        for part in in_parts(message, limits):
                            self._written += len(part)
                            await stream.write(part)
                        del message, part  # An idle stream must not keep its last request.
                    if not messages:
                        await self._work.wait()
        except Exception:
            stream.cancel()
            raise

    async def _keep_time(self) -> None:
        conversation, patience = self.conversation, self._patience
        settings = self._channels.settings
        while True:
            await asyncio.sleep(patience.tick_seconds)
            if not conversation.waiting:
                patience.advanced()
            patience.tick()
            if (since := patience.overdue_since()) is not None:
                problem = f"gave no answer for {settings.timeout:g} s: {self._failures.last}"
                conversation.overdue(since, UnavailableError(f"{settings.target} {problem}"))
            if self._stream and patience.should_move(self._bulky):
                self.cancel_stream()
            if patience.now - patience.opened_at > conversation.lifetime_seconds:
                self._retiring = True
                self._work.set()
