"""One call's input as requests, and their responses as its result."""

from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

from advantaged.model import Estimator, InvalidRolloutError, Result, Rollout, TooLargeError
from advantaged.model.batch import Batch, Estimate
from advantaged.model.bundle import Bundle
from advantaged.model.checks import check
from advantaged.model.pieces import PIECE_STEPS, Assembly, Piece, split
from advantaged.wire.outgoing import batch_request, read_batch_response
from advantaged.wire.protocol import MessageLimits

T = TypeVar("T")

_HEADER_BYTES = 1024
_TRAJECTORY_BYTES = 32


class Job(Generic[T]):
    """Made on the caller's thread, where bad input raises `InvalidRolloutError`."""

    def __init__(
        self,
        batch: Batch | None,
        locate: Callable[[InvalidRolloutError], InvalidRolloutError],
        finish: Callable[[Estimate], T],
    ) -> None:
        self._batch, self._locate, self._finish = batch, locate, finish
        self.nbytes = batch.nbytes if batch else 0
        self._pieces: Sequence[Piece] = ()
        self._assembly: Assembly | None = None
        self._estimate: Estimate | None = None

    @staticmethod
    def of(rollout: Rollout, estimator: Estimator, normalize: bool, *, copy: bool) -> "Job[Result]":
        """With `copy`, the job does not depend on the caller's arrays."""
        batch, layout = check(rollout, estimator)
        if copy:
            batch = batch.copy()
        values = batch.per_step.get("values")
        return Job(batch, layout.locate, lambda whole: whole.result(layout, values, normalize))

    @staticmethod
    def of_episodes(
        rollouts: Iterable[Rollout], estimator: Estimator, normalize: bool
    ) -> "Job[list[Result]]":
        bundle = Bundle.of_episodes(rollouts, estimator)
        if bundle is None:
            return Job(None, lambda error: error, lambda _: [])
        return Job(bundle.batch, bundle.locate, lambda whole: bundle.results(whole, normalize))

    def split(self, limits: MessageLimits) -> int:
        """Start, or start again, under these limits. Returns the number of requests."""
        batch = self._batch
        self._pieces, self._assembly = (), None
        if batch is None or not batch.size:
            return 0
        step_bytes = _TRAJECTORY_BYTES + 8 * (len(batch.per_step) + len(batch.estimator.arrays))
        most = min((limits.request_bytes - _HEADER_BYTES) // step_bytes, limits.request_steps)
        if batch.size + batch.trajectories > min(most, PIECE_STEPS):
            self._pieces, self._assembly = list(split(batch, most)), Assembly(batch)
        return len(self._pieces) or 1

    def request(self, number: int, limits: MessageLimits) -> bytes:
        """A ComputeStreamRequest for a stream with these limits."""
        batch = self._pieces[number].batch() if self._pieces else self._batch
        assert batch is not None
        message = batch_request(batch)
        if excess := limits.excess(len(message), batch.size):
            raise self._in_callers_terms(_too_large(batch, excess), number)
        return message

    def take(self, number: int, response: bytes) -> None:
        try:
            estimate = read_batch_response(response)
        except InvalidRolloutError as error:
            raise self._in_callers_terms(error, number) from None
        if self._assembly:
            self._assembly.add(self._pieces[number], estimate)
        else:
            self._estimate = estimate

    def result(self) -> T:
        """Call once, when every response has been taken."""
        if self._assembly:
            return self._finish(self._assembly.estimate())
        if self._estimate:
            return self._finish(self._estimate.copy())
        return self._finish(self._batch and Estimate.empty(self._batch))  # type: ignore[arg-type]

    def _in_callers_terms(self, error: InvalidRolloutError, number: int) -> InvalidRolloutError:
        return self._locate(self._pieces[number].locate(error) if self._pieces else error)


def _too_large(batch: Batch, excess: str) -> InvalidRolloutError:
    if "groups" in batch.per_trajectory:
        mend = "send its scores alone, as rewards=scores[None]"
        return TooLargeError("groups", f"is a group that {excess}; {mend}", [0])
    mend = "send it in chunks with client.stream, or raise the limit"
    return TooLargeError("trajectory", f"{excess}; {mend}", [0])
