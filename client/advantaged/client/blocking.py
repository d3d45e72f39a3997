"""The client for ordinary code."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from queue import SimpleQueue
from typing import Self, TypeVar

from advantaged.client import network
from advantaged.client.base import BaseClient
from advantaged.client.calls import Call
from advantaged.client.chunks import ArrayLike
from advantaged.client.futures import MAX_UNANSWERED_BYTES, SubmittedCall
from advantaged.client.job import Job
from advantaged.client.pipeline import Pipeline
from advantaged.client.streams import BaseStream
from advantaged.model import Estimator, Result, Rollout

T = TypeVar("T")


class _BlockingCall(Call[T]):
    """It waits on a queue, which costs less than a `Future`, and which Ctrl-C cannot corrupt."""

    def __init__(self, job: Job[T]) -> None:
        super().__init__(job)
        self.finished: SimpleQueue[None] = SimpleQueue()

    def wake(self) -> None:
        self.finished.put(None)


class Client(BaseClient):
    """Safe to share between threads. It connects on first use and pickles as its settings."""

    def compute(self, rollout: Rollout, estimator: Estimator, *, normalize: bool = False) -> Result:
        """Compute one batch, of any size.

        Args:
            rollout: The batch. Its arrays must not change until the call returns.
            estimator: Which advantage to compute, such as `GAE()`.
            normalize: Standardize the advantages over the valid steps of the batch.

        Returns:
            The advantages and returns, shaped like the rewards.

        Raises:
            InvalidRolloutError: The input is bad. It names the field and the index.
            UnavailableError: No server answered for `timeout` seconds.
            AuthenticationError: A token or a certificate was refused.
            ServerTooOldError: The input needs a newer server.
        """
        return self._run(Job.of(rollout, estimator, normalize, copy=False))

    def submit(
        self, rollout: Rollout, estimator: Estimator, *, normalize: bool = False
    ) -> Future[Result]:
        """Start a `compute` on a copy of the arrays, and return without waiting for it.

        It blocks only while over 64 MiB of submitted rollouts are unanswered.

        Args:
            rollout: The batch. Its arrays may be reused as soon as the call returns.
            estimator: Which advantage to compute.
            normalize: Standardize the advantages over the valid steps of the batch.

        Returns:
            A future of the result, or of any error that `compute` raises. Its callbacks run one
            at a time on a thread of their own, and may call the client.

        Raises:
            InvalidRolloutError: A field is missing or has the wrong shape or type.
        """
        network.loop()  # A forked child must not wait for its parent's calls.
        self._connection.backlog.wait_until_within(MAX_UNANSWERED_BYTES)
        call = SubmittedCall(
            Job.of(rollout, estimator, normalize, copy=True), self, self._connection.backlog
        )
        try:
            self._connection.backlog.add(call.future, call.nbytes)
            self._connection.start(call)
        except BaseException:
            call.future.cancel()
            raise
        return call.future

    def compute_episodes(
        self, rollouts: Iterable[Rollout], estimator: Estimator, *, normalize: bool = False
    ) -> list[Result]:
        """Compute rollouts of different lengths in one pass.

        Args:
            rollouts: The rollouts. Groups span them all.
            estimator: Which advantage to compute.
            normalize: Standardize the advantages over the valid steps of all the rollouts.

        Returns:
            A result for each rollout, in order.

        Raises:
            AdvantagedError: As for `compute`. Its `position` is the rollout at fault, if one is.
        """
        return self._run(Job.of_episodes(rollouts, estimator, normalize))

    def pipeline(
        self, rollouts: Iterable[Rollout], estimator: Estimator, *, ahead: int | None = None
    ) -> Generator[Result, None, None]:
        """Compute many independent rollouts, with several in flight.

        Args:
            rollouts: They are read on this thread, only while it asks for a result, and each is
                copied before the next is read.
            estimator: Which advantage to compute.
            ahead: How many have been read when the first result is yielded. One more is read for
                each later result. The default is 1, or for a list or tuple as many as is fastest.

        Yields:
            A result for each rollout, in order.

        Raises:
            AdvantagedError: As for `compute`, with the rollout's `position`, and only after the
                results before it. The same goes for whatever `rollouts` raises.
        """
        pipeline = Pipeline(rollouts, estimator, ahead, self._start)
        return _results(pipeline, iter(rollouts))

    def stream(
        self,
        estimator: Estimator,
        *,
        batch_shape: Sequence[int] | int,
        lookahead: int | None = None,
    ) -> "Stream":
        """Open one continuing rollout, whose chunks get the results of the uncut computation.

        Args:
            estimator: Which advantage to compute. It must not need whole trajectories.
            batch_shape: The shape of each chunk without its time axis.
            lookahead: How many valid steps must follow a chunk before it is answered. The default
                is enough that what lies beyond is lost in rounding.

        Returns:
            The stream, for use in a `with` block.

        Raises:
            InvalidRolloutError: An argument cannot be used for a stream.
        """
        return Stream(self, estimator, batch_shape, lookahead)

    def close(self) -> None:
        """Wait for the submitted calls, fail any other that is waiting, and disconnect."""
        try:
            if not network.is_forked():
                self._connection.backlog.wait_until_within(0)
        finally:
            self._connection.close(wait=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._connection.close(wait=True)

    def _start(self, job: Job[Result]) -> _BlockingCall[Result]:
        self._connection.start(call := _BlockingCall(job))
        return call

    def _run(self, job: Job[T]) -> T:
        call = _BlockingCall(job)
        try:
            self._connection.start(call)
            call.finished.get()
            return call.outcome()
        finally:
            call.abandon()


def _results(
    pipeline: Pipeline[_BlockingCall[Result]], source: Iterator[Rollout]
) -> Generator[Result, None, None]:
    with closing(pipeline):
        while True:
            while pipeline.wants_more():
                try:
                    pipeline.add(next(source))
                except Exception as error:
                    pipeline.end(error)
            if (call := pipeline.oldest()) is None:
                return
            call.finished.get()
            yield pipeline.pop_result()


class Stream(BaseStream):
    """A continuing rollout, for one thread at a time. Each chunk gets one result, in order."""

    def push(self, chunk: Rollout) -> list[Result]:
        """Send the next steps. It blocks only while over 4 MiB is unacknowledged.

        Args:
            chunk: Any number of steps. Its arrays may be reused as soon as the call returns.

        Returns:
            The results that have arrived, which are those of earlier chunks.

        Raises:
            InvalidRolloutError: This chunk is malformed, and the stream goes on without it. Or
                the server has refused a chunk, which ends the stream.
            AdvantagedError: As for `compute`. An error that ends the stream has the results that
                were not yet returned in `results`.
        """
        self._wait(self._push(self._chunks.chunk, chunk))
        return self._collect()

    def step(self, **fields: ArrayLike) -> list[Result]:
        """`push` for one step, whose result is [1, *batch].

        Args:
            **fields: The fields of a `Rollout`, with arrays that are [*batch].

        Returns:
            The results that have arrived.

        Raises:
            AdvantagedError: As for `push`.
        """
        self._wait(self._push(self._chunks.step, fields))
        return self._collect()

    def flush(self, last_values: ArrayLike | None = None) -> list[Result]:
        """Wait for all remaining results. The stream goes on, but no credit crosses a flush.

        Args:
            last_values: The values to bootstrap from. The default is the last chunk's.

        Returns:
            The results that have not been returned yet.

        Raises:
            InvalidRolloutError: `last_values` is missing or bad. Keep the error's `results`, and
                flush again for the rest.
            AdvantagedError: As for `push`.
        """
        self._wait(self._flush(last_values))
        return self._collect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._wait(self._mark_for_exit(error))
        self._exit(error)

    def _wait(self, mark: int | None) -> None:
        if mark is not None:
            woken: SimpleQueue[None] = SimpleQueue()
            self._wake_at(mark, partial(woken.put, None))
            woken.get()
