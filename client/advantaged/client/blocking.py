"""The client for ordinary code."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from typing import Self

from advantaged.client import jobs
from advantaged.client.base import BaseClient, BaseStream
from advantaged.client.pipeline import Pipeline
from advantaged.client.waiting import Mailbox
from advantaged.model import Estimator, Result, Rollout
from advantaged.model.arrays import ArrayLike


class Client(BaseClient):
    """Safe to share between threads. It connects on first use and pickles as its settings."""

    def compute(self, rollout: Rollout, estimator: Estimator, *, normalize: bool = False) -> Result:
        """The advantages and returns of one batch, of any size."""
        mailbox = Mailbox()
        return mailbox.run(jobs.compute(self._connection, mailbox, rollout, estimator, normalize))

    def compute_episodes(
        self, rollouts: Iterable[Rollout], estimator: Estimator, *, normalize: bool = False
    ) -> list[Result]:
        """Rollouts of different lengths in one pass. Groups and normalization span them all."""
        mailbox = Mailbox()
        call = jobs.compute_episodes(self._connection, mailbox, rollouts, estimator, normalize)
        return mailbox.run(call)

    def pipeline(
        self, rollouts: Iterable[Rollout], estimator: Estimator
    ) -> Generator[Result, None, None]:
        """A result for each rollout, in order. `rollouts` is read ahead, on another thread.

        At the first failure, it yields what came before and raises with the rollout's `position`.
        """
        mailbox = Mailbox()
        pipeline = Pipeline(self._connection, mailbox, rollouts, estimator)
        try:
            while results := mailbox.run(pipeline.next_results()):
                yield from results
        finally:
            pipeline.close()
            pipeline.join()

    def stream(
        self,
        estimator: Estimator,
        *,
        batch_shape: Sequence[int] | int,
        lookahead: int | None = None,
    ) -> "Stream":
        """One continuing rollout, whose chunks get the results of the uncut computation."""
        return Stream(self, Mailbox(), estimator, batch_shape, lookahead)

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Stream(BaseStream[Mailbox]):
    """A continuing rollout, for one thread at a time. Each chunk gets one result, in order."""

    def push(self, chunk: Rollout) -> list[Result]:
        """Send the next steps, and return the results that have arrived."""
        return self._mailbox.run(self._rollout.push(chunk))

    def step(self, **fields: ArrayLike) -> list[Result]:
        """`push` for one step, whose arrays are [*batch]. Its result is [1, *batch]."""
        return self._mailbox.run(self._rollout.step(fields))

    def flush(self, last_values: ArrayLike | None = None) -> list[Result]:
        """All remaining results, bootstrapped from `last_values` or else the last chunk's."""
        return self._mailbox.run(self._rollout.flush(last_values))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with closing(self._rollout):
            if kind is None:
                self._mailbox.run(self._rollout.finish())
