"""Independent calls on ComputeStream: whose turn it is, and whose answer has come."""

from collections import deque
from collections.abc import Callable
from copy import copy
from typing import Any, Generic, TypeVar

from advantaged.client.conversation import SHARED_BYTES, SHARED_REQUESTS, as_messages
from advantaged.client.job import Job
from advantaged.model import AdvantagedError, ServerTooOldError, TooLargeError
from advantaged.v1 import advantage_pb2 as pb
from advantaged.wire.protocol import SERVICE, MessageLimits

T = TypeVar("T")

_MESSAGES_AHEAD = 2


class Call(Generic[T]):
    """A job on its way. A subclass says how its caller is woken."""

    live = True
    """False once it has finished or its caller has gone."""
    error: Exception | None = None
    queued_at = 0.0
    limits: MessageLimits | None = None
    """Those by which the job was split."""
    # A stream answers in order, so three counts say where the job's requests are.
    requests = sent = answered = 0

    def __init__(self, job: Job[T]) -> None:
        self.job: Job[T] | None = job
        self.nbytes = job.nbytes

    def finish(self, error: Exception | None = None) -> None:
        if self.live:
            self.live, self.error = False, error
            self.wake()

    def wake(self) -> None:
        """Called on the network thread, at most once."""
        raise NotImplementedError

    def outcome(self) -> T:
        """The result of a finished call, or its error raised."""
        if self.error:
            raise self.error
        assert self.job is not None
        return self.job.result()

    def abandon(self) -> None:
        """From any thread: send no more of it, ignore its answers, and free its arrays."""
        self.live, self.job = False, None


class Calls:
    """The `Conversation` of calls that share one stream. They take turns, a request at a time."""

    path = f"/{SERVICE}/ComputeStream"
    lifetime_seconds = 5.0
    held_by_server = False

    def __init__(self, pass_on: Callable[[Call[Any]], None] | None = None) -> None:
        """`pass_on` takes the calls for which the server is too old, so that the rest can stay."""
        self._pass_on = pass_on
        self._turns: deque[Call[Any]] = deque()
        self._sent: deque[Call[Any] | None] = deque()  # An entry for each unanswered request.
        self._messages: deque[int] = deque()  # How many of those each message holds.
        self._suspects = 0  # So many of the next requests go alone.

    @property
    def waiting(self) -> bool:
        return bool(self._turns or self._sent)

    def add(self, call: Call[Any], now: float) -> None:
        call.queued_at = now
        self._turns.append(call)

    def opened(self, limits: MessageLimits, last_try: bool) -> None:
        self._limits, self._last_try = limits, last_try

    def next_messages(self) -> list[bytes]:
        turns = self._turns
        # A message costs several times what a small call does. So while the server has work
        # from us, a message that is not full waits for its answer, and gathers more calls.
        busy = len(self._messages) >= _MESSAGES_AHEAD and len(turns) < SHARED_REQUESTS
        if busy and sum([call.nbytes for call in turns]) < SHARED_BYTES:
            return []
        requests: list[bytes] = []
        nbytes, most = 0, 1 if self._suspects else SHARED_REQUESTS
        while turns and len(requests) < most:
            if requests and nbytes + turns[0].nbytes > SHARED_BYTES:
                break
            call = turns.popleft()
            if (request := self._next_request(call)) is not None:
                requests.append(request)
                nbytes += call.nbytes
                self._sent.append(call)
                call.sent += 1
                if call.sent < call.requests:
                    turns.append(call)
        if not requests:
            return requests
        if self._suspects:
            self._suspects -= 1
        messages = as_messages(requests, nbytes, self._limits, _join)
        self._messages += [len(requests) // len(messages)] * len(messages)
        return messages

    def received(self, response: bytes) -> bool:
        count = self._messages.popleft()
        responses = [response]
        if count > 1:  # A refusal of the whole message is the answer to each of its requests.
            responses = [
                *pb.ComputeStreamResponse.FromString(response).responses
            ] or responses * count
        for _, each in zip(range(count), responses, strict=True):
            call = self._sent.popleft()
            if call and (job := call.job) and call.live:
                try:
                    job.take(call.answered, each)
                except Exception as error:
                    call.finish(error)
                call.answered += 1
                if call.answered == call.requests:
                    call.finish()
        return True

    def ended(self, refusal: AdvantagedError | None) -> None:
        if refusal and not self._messages:
            self.fail(refusal)
        elif refusal and self._messages[0] > 1:
            self._suspects = self._messages[0]  # Sent one by one, the one at fault will show.
        elif refusal and self._sent[0]:
            self._sent[0].finish(refusal)
        self._turns = deque(self._unfinished())
        for call in self._turns:
            call.sent = call.answered  # The rest of its requests go again.
        self._sent.clear()
        self._messages.clear()

    def overdue(self, since: float, error: AdvantagedError) -> None:
        for call in self._unfinished():
            if call.queued_at < since:
                call.finish(copy(error))

    def fail(self, error: AdvantagedError) -> None:
        for call in self._unfinished():
            call.finish(copy(error))  # Each caller adds its own traceback.

    def _unfinished(self) -> list[Call[Any]]:
        return [call for call in dict.fromkeys([*self._sent, *self._turns]) if call and call.live]

    def _next_request(self, call: Call[Any]) -> bytes | None:
        """None if the call has nothing to send here."""
        job, limits = call.job, self._limits
        if job is None or not call.live:
            return None
        try:
            if call.limits is None:
                call.limits, call.requests = limits, job.split(limits)
            if call.requests:
                return job.request(call.sent, limits)
            call.finish()
        except TooLargeError as error:
            if call.limits in (limits, None):
                call.finish(error)
            else:  # It was split for another server.
                self._start_over(call)
                self._turns.appendleft(call)
        except ServerTooOldError as error:
            if self._pass_on:
                self._start_over(call)
                self._pass_on(call)
            elif self._last_try:
                call.finish(error)
            else:
                self._start_over(call)
                self._turns.appendleft(call)
                raise
        except Exception as error:
            call.finish(error)
        return None

    def _start_over(self, call: Call[Any]) -> None:
        if call.sent > call.answered:
            self._sent = deque(None if each is call else each for each in self._sent)
        call.limits, call.sent, call.answered = None, 0, 0


def _join(requests: list[bytes]) -> bytes:
    return pb.ComputeStreamRequest(requests=requests).SerializeToString()
