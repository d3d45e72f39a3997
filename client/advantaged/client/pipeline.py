"""Many independent rollouts, several in flight, answered in order."""

from collections import deque
from collections.abc import AsyncIterable, Iterable

from advantaged.client.connection import Connection
from advantaged.client.feed import Feed
from advantaged.client.jobs import Exchange, Job
from advantaged.client.waiting import Mailbox, Waits
from advantaged.model import (
    AdvantagedError,
    Estimator,
    InvalidRolloutError,
    Result,
    Rollout,
    TooLargeError,
)
from advantaged.model.batch import Batch
from advantaged.model.bundle import Bundle, Member

_SMALL_STEPS = 16384
_BUNDLE_ROLLOUTS, _BUNDLE_STEPS = 48, 1 << 16
_JOBS_IN_FLIGHT = 4


class Pipeline:
    def __init__(
        self,
        connection: Connection,
        mailbox: Mailbox,
        rollouts: Iterable[Rollout] | AsyncIterable[Rollout],
        estimator: Estimator,
    ) -> None:
        self._connection = connection
        self._mailbox = mailbox
        self._exchange = Exchange(connection, mailbox)
        self._feed = Feed(rollouts, estimator, mailbox)
        self._sent: deque[tuple[list[Member], Bundle | None]] = deque()
        self._grouped = "groups" in estimator.needs  # Ids mean nothing across rollouts.
        self._retried_at = -1
        self._bundle_from = 0

    def next_results(self) -> Waits[list[Result]]:
        """One or more results, or none at the end."""
        try:
            return (yield from self._next_results())
        except InvalidRolloutError as error:
            raise error.within(self._feed.answered) from None
        except AdvantagedError as error:
            error.position = self._feed.answered
            error.args = (f"rollout {error.position}: {error}",)
            raise

    def close(self) -> None:
        self._exchange.delivery.close()
        self._feed.stop()

    def join(self) -> None:
        """After `close`, block until the source is the caller's again, or a moment has passed."""
        self._feed.join()

    def _next_results(self) -> Waits[list[Result]]:
        feed = self._feed
        while True:
            jobs, ended = self._exchange.jobs, feed.ended
            while feed.ready and len(jobs) < _JOBS_IN_FLIGHT:
                members = self._take_alike()
                bundle = Bundle(members) if len(members) > 1 else None
                self._sent.append((members, bundle))
                yield from self._exchange.add(bundle.batch if bundle else members[0][0])
            if ended and not jobs:
                if feed.failure:
                    raise feed.failure
                return []
            try:
                yield from self._exchange.advance()
                if jobs and jobs[0].done:
                    return self._finish(jobs.popleft())
            except InvalidRolloutError as error:
                unsure = self._sent[0][1] or isinstance(error, TooLargeError)
                if not unsure or self._retried_at == feed.answered:
                    raise
                self._start_over()

    def _take_alike(self) -> list[Member]:
        """The next rollout, and those waiting behind it that can share its message."""
        ready = self._feed.ready
        members = [ready.popleft()]
        kind, steps = _kind(members[0][0]), members[0][0].size
        bundling = not self._grouped and self._feed.answered >= self._bundle_from
        while bundling and kind and ready and _kind(ready[0][0]) == kind:
            if len(members) >= _BUNDLE_ROLLOUTS or steps >= _BUNDLE_STEPS:
                break
            members.append(ready.popleft())
            steps += members[-1][0].size
        return members

    def _start_over(self) -> None:
        """Send again one by one, and with fresh limits, to learn which rollout is at fault."""
        self._retried_at = self._feed.answered
        self._bundle_from = self._retried_at + sum(len(members) for members, _ in self._sent)
        self._exchange.delivery.close()
        self._exchange = Exchange(self._connection, self._mailbox, ask_limits=True)
        while self._sent:
            self._feed.ready.extendleft(reversed(self._sent.pop()[0]))

    def _finish(self, job: Job) -> list[Result]:
        members, bundle = self._sent[0]
        if bundle:
            results = bundle.results(job.estimate())
        else:
            batch, layout = members[0]
            if job.error:
                raise layout.locate(job.error)
            results = [job.estimate().result(layout, batch.per_step.get("values"))]
        self._sent.popleft()
        self._feed.release(members)
        return results


def _kind(batch: Batch) -> tuple[object, ...]:
    """Equal for batches that can be bundled; empty for one that goes alone."""
    if batch.size > _SMALL_STEPS:
        return ()
    return batch.dtype, batch.autoreset, "values" in batch.per_step
