"""One rollout on ContinueRollout: which chunks a new stream needs, and which results are sure."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from advantaged.client.chunks import Chunk, Chunks, Flush
from advantaged.client.conversation import (
    SHARED_BYTES,
    SHARED_REQUESTS,
    LeaveStream,
    as_messages,
)
from advantaged.model import AdvantagedError, InvalidRolloutError, ServerTooOldError
from advantaged.wire.outgoing import sequence_request
from advantaged.wire.protocol import SERVICE, MessageLimits


class Entry(NamedTuple):
    item: Chunk | Flush | None
    """None stands for the request that starts a stream."""
    end: int
    """The bytes that the caller has pushed, up to and including this item."""


class Continuing:
    """The `Conversation` of a continuing rollout.

    A chunk is unsent, then sent, then held (the server has acknowledged it), and then answered.
    A new stream resumes after the last answered chunk, and is sent all the others again.
    """

    path = f"/{SERVICE}/ContinueRollout"
    lifetime_seconds = 30.0

    def __init__(self, chunks: Chunks) -> None:
        self._chunks = chunks
        self._unsent: deque[Entry] = deque()
        self._sent: deque[Entry] = deque()
        self._held: deque[Entry] = deque()
        self._pushed = self._answered = 0
        self._resume = b""
        self._unsure: list[Any] = []
        self._unsure_resume = b""
        self._unsendable: AdvantagedError | None = None
        self._waiter: tuple[int, Callable[[], None]] | None = None
        # The caller's thread reads the rest.
        self.acknowledged = 0
        """The furthest `Entry.end` that any server has taken."""
        self.ready: deque[tuple[Chunk, Any]] = deque()
        self.failure: AdvantagedError | None = None
        self.outage: AdvantagedError | None = None
        """Set while the servers are overdue. It is a failure only if the caller comes by."""
        self.refused_flush: AdvantagedError | None = None

    @property
    def waiting(self) -> bool:
        return self.acknowledged < self._pushed and not self.failure

    @property
    def held_by_server(self) -> bool:
        return bool(self._held or self._sent)

    def add(self, entry: Entry, now: float) -> None:
        self._unsent.append(entry)
        self._pushed = entry.end

    def wake_at(self, end: int, wake: Callable[[], None]) -> None:
        """Call `wake` once the server has taken everything up to `end`, or will not."""
        self._waiter = end, wake
        self._wake_if_due()

    def opened(self, limits: MessageLimits, last_try: bool) -> None:
        self._limits, self._last_try = limits, last_try
        self._unsent.appendleft(Entry(None, 0))

    def next_messages(self) -> list[bytes]:
        requests: list[bytes] = []
        nbytes = 0
        while self._unsent and not self._unsendable and len(requests) < SHARED_REQUESTS:
            item = self._unsent[0].item
            nbytes += item.nbytes if item else 0
            if requests and nbytes > SHARED_BYTES:
                break
            if (request := self._request(item)) is not None:
                requests.append(request)
                self._sent.append(self._unsent.popleft())
        self._fail_if_stuck()
        return as_messages(requests, nbytes, self._limits, sequence_request)

    def received(self, response: bytes) -> bool:
        reply, before = self._chunks.read(response), self.acknowledged
        # Results that were released together count only together. Resuming between them would
        # give the later ones another lookahead, and so other numbers.
        self._unsure += reply.estimates
        self._unsure_resume = reply.resume or self._unsure_resume
        if not (reply.acknowledged or reply.error):
            return False
        flushing = bool(self._sent) and isinstance(self._sent[-1].item, Flush)
        last_end = self._sent[-1].end if self._sent else 0
        taken = before
        for _ in range(len(self._sent) if reply.error else reply.acknowledged):
            entry = self._sent.popleft()
            taken = max(taken, entry.end)
            if isinstance(entry.item, Chunk):
                self._held.append(entry)
        self._commit()
        if reply.error:
            error = self._locate(reply.error)
            if flushing and error.field == "last_values":
                self.refused_flush = error  # The flush is dropped, and the chunks stay.
                self._acknowledge(last_end)
            else:
                self.fail(error)
            raise LeaveStream
        if taken > before:
            self._acknowledge(taken)
        self._fail_if_stuck()
        return taken > before

    def ended(self, refusal: AdvantagedError | None) -> None:
        if refusal and self.waiting:
            self.fail(refusal)
        entries = () if self.failure else (*self._held, *self._sent, *self._unsent)
        self._unsent = deque(entry for entry in entries if entry.item)
        self._held.clear()
        self._sent.clear()
        self._unsure, self._unsure_resume, self._unsendable = [], b"", None

    def overdue(self, since: float, error: AdvantagedError) -> None:
        self.outage = error
        self._wake_if_due()

    def fail(self, error: AdvantagedError) -> None:
        self.failure = self.failure or error
        self._wake_if_due()

    def _request(self, item: Chunk | Flush | None) -> bytes | None:
        try:
            if item:
                return item.request(self._limits)
            return self._chunks.start_request(self._resume, self._limits)
        except ServerTooOldError as error:
            if not self._last_try:
                raise
            self._unsendable = error
        except InvalidRolloutError as error:
            before = sum(isinstance(entry.item, Chunk) for entry in (*self._held, *self._sent))
            is_chunk = isinstance(item, Chunk)
            self._unsendable = error.within(self._answered + before, "chunk") if is_chunk else error
        return None

    def _fail_if_stuck(self) -> None:
        """A request that cannot be sent ends the rollout, once those before it have had effect."""
        if self._unsendable and not self._sent:
            self.fail(self._unsendable)
            raise LeaveStream

    def _commit(self) -> None:
        for estimate in self._unsure:
            chunk = self._held.popleft().item
            assert isinstance(chunk, Chunk)
            self.ready.append((chunk, estimate))
        self._answered += len(self._unsure)
        self._resume = self._unsure_resume or self._resume
        self._unsure = []

    def _acknowledge(self, end: int) -> None:
        self.outage, self.acknowledged = None, end
        self._wake_if_due()

    def _locate(self, error: InvalidRolloutError) -> InvalidRolloutError:
        for number, (chunk, _) in enumerate(self._held, self._answered):
            if number == error.position and isinstance(chunk, Chunk):
                return chunk.locate(error)
        return error

    def _wake_if_due(self) -> None:
        if self._waiter and (self.acknowledged >= self._waiter[0] or self.failure or self.outage):
            (_, wake), self._waiter = self._waiter, None
            wake()
