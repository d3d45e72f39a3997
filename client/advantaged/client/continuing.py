"""The client's side of a continuing rollout."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from advantaged.client.connection import Connection
from advantaged.client.delivery import Delivery
from advantaged.client.methods import CHUNKS
from advantaged.client.waiting import Mailbox, Waits
from advantaged.model import (
    AdvantagedError,
    Estimator,
    InvalidRolloutError,
    Result,
    Rollout,
    TooLargeError,
)
from advantaged.model.arrays import Array, ArrayLike, as_numbers, snapshot
from advantaged.model.chunks import ChunkChecks
from advantaged.model.layout import Layout
from advantaged.model.rollout import PER_STEP_FIELDS, PER_TRAJECTORY_FIELDS
from advantaged.wire.outgoing import (
    chunk_request,
    flush_request,
    read_chunk_response,
    resuming,
    start_request,
)

_STEP_FIELDS = (*PER_STEP_FIELDS, *PER_TRAJECTORY_FIELDS, "autoreset")


class _Pushed(NamedTuple):
    layout: Layout
    values: Array | None
    message_bytes: int


class ContinuingRollout:
    def __init__(
        self,
        connection: Connection,
        mailbox: Mailbox,
        estimator: Estimator,
        batch_shape: int | Sequence[int],
        lookahead: int | None,
    ) -> None:
        self._connection = connection
        self._checks = ChunkChecks(estimator, batch_shape, lookahead)
        self._delivery = Delivery(connection, CHUNKS, mailbox)
        self._start: bytes | None = None
        self._unanswered: deque[_Pushed] = deque()
        self._pushed = 0
        self._arrived: list[Result] = []
        self._failure: AdvantagedError | None = None
        self._reported = False

    def push(self, chunk: Rollout) -> Waits[list[Result]]:
        return self._guarded(self._push(chunk), defer=True)

    def step(self, fields: dict[str, Any]) -> Waits[list[Result]]:
        return self._guarded(self._push(fields), defer=True)

    def flush(self, last_values: ArrayLike | None) -> Waits[list[Result]]:
        return self._guarded(self._flush(last_values), defer=False)

    def finish(self) -> Waits[None]:
        """Close, and raise if the caller has not had a result or an error for every chunk."""
        if self._reported:
            return
        missing = len((yield from self._guarded(self._drain(), defer=False)))
        missing += len(self._unanswered)
        self.close()
        if missing:
            raise AdvantagedError(f"the stream ended with {missing} chunks unanswered; call flush")

    def close(self, failure: AdvantagedError | None = None) -> None:
        if self._failure is None:
            self._failure = failure or AdvantagedError("the stream is closed")
            self._reported = failure is None
        self._delivery.close()

    def _guarded(self, call: Waits[None], defer: bool) -> Waits[list[Result]]:
        """Any failure is final. With `defer`, results that came before it are returned first."""
        if self._failure is None:
            self._connection.require_usable()
            try:
                yield from call
            except AdvantagedError as error:
                self.close(self._naming_the_chunk(error))
            except BaseException:
                self.close(AdvantagedError("an earlier call on this stream was interrupted"))
                self._reported = True
                raise
        arrived, self._arrived = self._arrived, []
        if self._failure and not (defer and arrived):
            self._reported = True
            raise self._failure
        return arrived

    def _naming_the_chunk(self, error: AdvantagedError) -> AdvantagedError:
        """A link refuses a message that is too large without knowing whose it is."""
        limits = self._connection.limits
        if isinstance(error, TooLargeError) and error.position is None and limits:
            for number, chunk in enumerate(self._unanswered, self._pushed - len(self._unanswered)):
                if excess := limits.excess(chunk.message_bytes, 0):
                    problem = f"{excess}; push fewer steps at a time"
                    return TooLargeError("message", problem).within(number, "chunk")
        return error

    def _push(self, chunk: Rollout | dict[str, Any]) -> Waits[None]:
        try:
            batch, layout = self._checks.check(
                _one_row(chunk) if isinstance(chunk, dict) else chunk
            )
        except InvalidRolloutError as error:
            raise error.within(self._pushed, "chunk") from None
        if self._start is None:
            self._start = start_request(batch, self._checks.lookahead)
            self._delivery.opening = self._start
        self._take_arrived()
        values = batch.per_step.get("values")
        message = chunk_request(batch)
        self._unanswered.append(
            _Pushed(layout, values if values is None else snapshot(values), len(message))
        )
        self._pushed += 1
        self._delivery.send(message)
        while self._delivery.is_full():
            self._take((yield from self._delivery.receive()))

    def _flush(self, last_values: ArrayLike | None) -> Waits[None]:
        vector = self._checks.check_last_values(last_values)
        if self._unanswered:
            self._delivery.send(flush_request(vector))
            yield from self._drain()
            self._delivery.settle(1)

    def _drain(self) -> Waits[None]:
        while self._delivery.unacknowledged:
            self._take((yield from self._delivery.receive()))

    def _take_arrived(self) -> None:
        while (response := self._delivery.poll()) is not None:
            self._take(response)

    def _take(self, response: bytes | None) -> None:
        if response is None:
            return
        try:
            estimates, acknowledged, resume_state = read_chunk_response(response)
        except InvalidRolloutError as error:
            answered = self._pushed - len(self._unanswered)
            if error.position is None:
                raise
            raise self._unanswered[error.position - answered].layout.locate(error) from None
        for estimate in estimates:
            layout, values, _ = self._unanswered.popleft()
            self._arrived.append(estimate.copy().result(layout, values))
        if estimates:
            assert self._start is not None
            self._delivery.settle(len(estimates))
            self._delivery.opening = resuming(self._start, resume_state)
        for _ in range(acknowledged):
            self._delivery.acknowledge()


def _one_row(fields: dict[str, Any]) -> Rollout:
    for name in fields.keys() - _STEP_FIELDS:
        raise InvalidRolloutError(name, f"is not a field of a step; those are {[*_STEP_FIELDS]}")
    rows: dict[str, Any] = {
        name: as_numbers(name, value)[None]
        for name, value in fields.items()
        if name in PER_STEP_FIELDS and value is not None
    }
    return Rollout(**{"rewards": None, **fields, **rows})
