"""Independent batches: split, sent with several in flight, and put together again."""

from collections import deque
from collections.abc import Iterable, Sequence

from advantaged.client.connection import Connection
from advantaged.client.delivery import Delivery
from advantaged.client.methods import BATCHES
from advantaged.client.waiting import Mailbox, Waits
from advantaged.model import Estimator, InvalidRolloutError, Result, Rollout, TooLargeError
from advantaged.model.batch import Batch, Estimate
from advantaged.model.bundle import Bundle
from advantaged.model.checks import check
from advantaged.model.pieces import PIECE_STEPS, Assembly, Piece, split
from advantaged.wire.outgoing import batch_request, read_batch_response
from advantaged.wire.protocol import MessageLimits

_HEADER_BYTES = 1024
_TRAJECTORY_BYTES = 32


class Job:
    """One batch on its way. When it is done, it has an `error` or an `estimate`."""

    def __init__(self, batch: Batch, limits: MessageLimits) -> None:
        self._batch = batch
        self._limits = limits
        self._estimate: Estimate | None = None
        self._assembly: Assembly | None = None
        self._pieces: Sequence[Piece] = ()
        self._sent = self._answered = 0
        self.error: InvalidRolloutError | None = None
        step_bytes = _TRAJECTORY_BYTES + 8 * (len(batch.per_step) + len(batch.estimator.arrays))
        most = min((limits.message_bytes - _HEADER_BYTES) // step_bytes, limits.request_steps)
        size = batch.size
        if size and size + batch.trajectories > min(most, PIECE_STEPS):
            self._assembly = Assembly(batch)
            self._pieces = list(split(batch, most))
        self._messages = len(self._pieces) or min(size, 1)

    @property
    def all_sent(self) -> bool:
        return self._sent == self._messages

    @property
    def done(self) -> bool:
        return self._answered == self._messages or self.error is not None

    def next_message(self) -> bytes | None:
        """None if it is too large, which becomes the job's error."""
        batch = self._pieces[self._sent].batch() if self._pieces else self._batch
        message = batch_request(batch)
        if excess := self._limits.excess(len(message), batch.size):
            self._fail(_too_large(batch, excess), self._sent)
            return None
        self._sent += 1
        return message

    def take(self, response: bytes) -> None:
        try:
            estimate = read_batch_response(response)
        except InvalidRolloutError as error:
            self._fail(error, self._answered)
            return
        if self._assembly:
            self._assembly.add(self._pieces[self._answered], estimate)
        else:
            self._estimate = estimate.copy()
        self._answered += 1

    def estimate(self) -> Estimate:
        if self.error:
            raise self.error
        if self._assembly:
            return self._assembly.estimate()
        return self._estimate or Estimate.empty(self._batch)

    def _fail(self, error: InvalidRolloutError, number: int) -> None:
        self.error = self._pieces[number].locate(error) if self._pieces else error


def _too_large(batch: Batch, excess: str) -> InvalidRolloutError:
    if "groups" in batch.per_trajectory:
        mend = "send its scores alone, as rewards=scores[None]"
        return TooLargeError("groups", f"is a group that {excess}; {mend}", [0])
    mend = "send it in chunks with client.stream, or raise the limit"
    return TooLargeError("trajectory", f"{excess}; {mend}", [0])


class Exchange:
    """Jobs on one stream, finished in the order in which they were added."""

    def __init__(self, connection: Connection, mailbox: Mailbox, ask_limits: bool = False) -> None:
        self.delivery = Delivery(connection, BATCHES, mailbox)
        self.jobs: deque[Job] = deque()
        self._limits = None if ask_limits else connection.limits

    def add(self, batch: Batch) -> Waits[None]:
        if self._limits is None:
            self._limits = yield from self.delivery.ask_limits()
        self.jobs.append(Job(batch, self._limits))

    def advance(self) -> Waits[None]:
        """Send what fits. Then, unless the first job is done, wait for one event."""
        delivery = self.delivery
        for job in self.jobs:
            while not (job.all_sent or job.error or delivery.is_full() or delivery.is_stale()):
                if message := job.next_message():
                    delivery.send(message)
            if not job.all_sent:
                break
        if self.jobs and self.jobs[0].done:
            return
        if (response := (yield from delivery.receive())) is not None:
            delivery.acknowledge()
            delivery.settle(1)
            self.jobs[0].take(response)


def _estimate(
    connection: Connection, mailbox: Mailbox, batch: Batch, ask_limits: bool = False
) -> Waits[Estimate]:
    if not batch.size:
        return Estimate.empty(batch)
    exchange = Exchange(connection, mailbox, ask_limits)
    try:
        yield from exchange.add(batch)
        job = exchange.jobs[0]
        while not job.done:
            yield from exchange.advance()
        return job.estimate()
    except TooLargeError:
        if ask_limits:
            raise
    finally:
        exchange.delivery.close()
    # The limits may have been an earlier server's.
    return (yield from _estimate(connection, mailbox, batch, ask_limits=True))


def compute(
    connection: Connection,
    mailbox: Mailbox,
    rollout: Rollout,
    estimator: Estimator,
    normalize: bool,
) -> Waits[Result]:
    batch, layout = check(rollout, estimator)
    try:
        estimate = yield from _estimate(connection, mailbox, batch)
    except InvalidRolloutError as error:
        raise layout.locate(error) from None
    return estimate.result(layout, batch.per_step.get("values"), normalize)


def compute_episodes(
    connection: Connection,
    mailbox: Mailbox,
    rollouts: Iterable[Rollout],
    estimator: Estimator,
    normalize: bool,
) -> Waits[list[Result]]:
    bundle = Bundle.of_episodes(rollouts, estimator)
    if bundle is None:
        return []
    try:
        estimate = yield from _estimate(connection, mailbox, bundle.batch)
    except InvalidRolloutError as error:
        raise bundle.locate(error) from None
    return bundle.results(estimate, normalize)
