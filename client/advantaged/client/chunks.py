"""A continuing rollout's input as requests, and their responses as results."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from advantaged.model import Estimator, InvalidRolloutError, Result, Rollout, TooLargeError
from advantaged.model.arrays import ArrayLike, as_numbers, snapshot
from advantaged.model.batch import Batch, Estimate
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
from advantaged.wire.protocol import MessageLimits

__all__ = ["ArrayLike", "Chunk", "Chunks", "Flush", "Reply"]

_STEP_FIELDS = (*PER_STEP_FIELDS, *PER_TRAJECTORY_FIELDS, "autoreset")


class Reply(NamedTuple):
    estimates: list[Any]
    acknowledged: int
    resume: bytes
    error: InvalidRolloutError | None


class Chunk:
    def __init__(self, batch: Batch, layout: Layout) -> None:
        values = batch.per_step.get("values")
        self._values = values if values is None else snapshot(values)
        self._layout, self._steps = layout, batch.size
        self._request = chunk_request(batch)
        self.nbytes = len(self._request)

    def request(self, limits: MessageLimits) -> bytes:
        if excess := limits.excess(self.nbytes, self._steps):
            raise TooLargeError("message", f"{excess}; push fewer steps at a time")
        return self._request

    def result(self, estimate: Estimate) -> Result:
        return estimate.copy().result(self._layout, self._values)

    def locate(self, error: InvalidRolloutError) -> InvalidRolloutError:
        return self._layout.locate(error)


class Flush:
    def __init__(self, request: bytes) -> None:
        self._request = request
        self.nbytes = len(request)

    def request(self, limits: MessageLimits) -> bytes:
        return self._request


class Chunks:
    """Checks and copies a stream's input on the caller's thread. A refusal changes nothing."""

    def __init__(
        self, estimator: Estimator, batch_shape: int | Sequence[int], lookahead: int | None
    ) -> None:
        self._checks = ChunkChecks(estimator, batch_shape, lookahead)
        self._start = b""

    def chunk(self, rollout: Rollout) -> Chunk:
        batch, layout = self._checks.check(rollout)
        self._start = self._start or start_request(batch, self._checks.lookahead)
        return Chunk(batch, layout)

    def step(self, fields: dict[str, Any]) -> Chunk:
        for name in fields.keys() - _STEP_FIELDS:
            problem = f"is not a field of a step; those are {[*_STEP_FIELDS]}"
            raise InvalidRolloutError(name, problem)
        rows: dict[str, Any] = {
            name: as_numbers(name, value)[None]
            for name, value in fields.items()
            if name in PER_STEP_FIELDS and value is not None
        }
        return self.chunk(Rollout(**{"rewards": None, **fields, **rows}))

    def flush(self, last_values: ArrayLike | None) -> Flush:
        return Flush(flush_request(self._checks.check_last_values(last_values)))

    def start_request(self, resume: bytes, limits: MessageLimits) -> bytes:
        """Call only once there has been a chunk."""
        return resuming(self._start, resume) if resume else self._start

    def read(self, response: bytes) -> Reply:
        try:
            return Reply(*read_chunk_response(response), None)
        except InvalidRolloutError as error:
            return Reply([], 0, b"", error)
