"""One call's input as requests, and their responses as its result."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import count
from typing import Generic, TypeVar

from advantaged.model import Estimator, InvalidRolloutError, Result, Rollout, TooLargeError
from advantaged.model.arrange.axes import Layout
from advantaged.model.arrange.pieces import OVERLAP_STEPS, PIECE_STEPS, Assembly, Piece, split
from advantaged.model.batch import Batch, Estimate
from advantaged.model.calls import prepare, prepare_episodes
from advantaged.model.scores import with_whole_view
from advantaged.wire.outgoing import batch_request, read_batch_response
from advantaged.wire.protocol import MessageLimits
from advantaged.wire.revisions import for_revision_1

T = TypeVar("T")

_HEADER_BYTES = 1024
_ids = count()


class Job(Generic[T]):
    """Made on the caller's thread. Its errors are in the caller's terms."""

    def __init__(
        self,
        batch: Batch | None,
        locate: Callable[[InvalidRolloutError], InvalidRolloutError],
        finish: Callable[[Estimate], T],
    ) -> None:
        self._batch, self._locate, self._finish = batch, locate, finish
        self.nbytes = batch.nbytes if batch else 0
        self._pieces: list[Piece] = []
        self._assembly: Assembly | None = None
        self._estimate: Estimate | None = None
        self._rewritten: dict[int, Layout | None] = {}
        """For each request that went to a server of revision 1, the way back from its form."""

    @staticmethod
    def of(rollout: Rollout, estimator: Estimator, normalize: bool, *, copy: bool) -> "Job[Result]":
        """With `copy`, the job does not depend on the caller's arrays."""
        batch, layout = prepare(rollout, estimator)
        if copy:
            batch.detach()
        return Job(batch, layout.locate, partial(layout.result, batch=batch, normalize=normalize))

    @staticmethod
    def of_episodes(
        rollouts: Iterable[Rollout], estimator: Estimator, normalize: bool
    ) -> "Job[list[Result]]":
        joined = prepare_episodes(rollouts, estimator)
        if joined is None:
            return Job(None, lambda error: error, lambda _: [])
        return Job(joined.batch, joined.locate, partial(joined.results, normalize=normalize))

    def split(self, limits: MessageLimits) -> int:
        """Start, or start again, under these limits. Returns the number of requests."""
        batch = self._batch
        self._pieces, self._assembly = [], None
        if batch is None or not (size := batch.size):
            return 0
        # No step, and no trajectory, takes more than eight bytes for each of the arrays.
        functions = len(batch.options.get("weights", [1]))
        most_bytes = 8 * (len(batch.per_step) + len(batch.per_trajectory) + functions + 1)
        most = min(
            (limits.request_bytes - _HEADER_BYTES) // most_bytes, limits.request_steps // functions
        )
        if size + batch.trajectories <= (most if batch.grouped else min(most, OVERLAP_STEPS)):
            return 1
        try:
            if batch.grouped:
                self._pieces = list(split(with_whole_view(batch), most, most))
            else:
                self._pieces = list(split(batch, PIECE_STEPS, most, short_last=True))
        except InvalidRolloutError as error:
            raise self._locate(error) from None
        self._assembly, self._id = Assembly(batch, self._pieces), next(_ids)
        return len(self._pieces)

    def request(self, number: int, limits: MessageLimits) -> bytes:
        """A ComputeStreamRequest for a stream with these limits."""
        batch = self._pieces[number].batch() if self._pieces else self._batch
        assert batch is not None
        self._rewritten.pop(number, None)
        try:
            if limits.revision == 1:
                batch, self._rewritten[number] = for_revision_1(batch)
            piece = (self._id, len(self._pieces) - 1 - number) if self._pieces else None
            message = batch_request(batch, limits.revision, piece)
            if excess := limits.excess(len(message), batch.size):
                raise _too_large(batch, excess)
        except InvalidRolloutError as error:
            raise self._in_callers_terms(error, number) from None
        return message

    def take(self, number: int, response: bytes) -> None:
        assert self._batch is not None
        rewritten = self._rewritten.get(number)
        try:
            estimate = read_batch_response(response)
        except InvalidRolloutError as error:
            if rewritten:
                error = rewritten.locate(error)
            elif self._batch.inputs is not Rollout:  # The schema's index starts with the row.
                error = error.at(error.index[::-1])
            raise self._in_callers_terms(error, number) from None
        if rewritten:
            estimate = rewritten.restore(estimate)
        if self._assembly:
            self._assembly.add(number, estimate)
        else:
            self._estimate = estimate

    def result(self) -> T:
        """Call once, when every response has been taken."""
        if self._assembly:
            return self._finish(self._assembly.estimate())
        if self._estimate:
            return self._finish(self._estimate.writable())
        return self._finish(self._batch and Estimate.empty(self._batch))  # type: ignore[arg-type]

    def _in_callers_terms(self, error: InvalidRolloutError, number: int) -> InvalidRolloutError:
        return self._locate(self._pieces[number].locate(error) if self._pieces else error)


def _too_large(batch: Batch, excess: str) -> InvalidRolloutError:
    if batch.grouped:
        return TooLargeError("groups", f"is a group that {excess}; raise the limit", [0])
    mend = "send it in chunks with client.stream, or raise the limit"
    return TooLargeError("trajectory", f"has an episode that {excess}; {mend}", [0])
