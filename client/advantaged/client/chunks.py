"""A continuing rollout's input as requests, and their responses as results."""

from collections.abc import Sequence
from typing import Any

from advantaged.model import Estimator, InvalidRolloutError, Result, Rollout, TooLargeError
from advantaged.model.arrange.axes import Axes
from advantaged.model.arrays import ArrayLike, as_numbers
from advantaged.model.batch import Batch, Estimate
from advantaged.model.chunks import ChunkChecks
from advantaged.model.fields import fields_of, options_of
from advantaged.wire.outgoing import (
    Reply,
    chunk_request,
    flush_request,
    read_reply,
    start_request,
)
from advantaged.wire.protocol import MessageLimits
from advantaged.wire.revisions import chunk_for_revision_1

__all__ = ["ArrayLike", "Chunk", "Chunks", "Flush", "Reply"]

_INPUTS = {*fields_of(Rollout), *options_of(Rollout)}
_PER_STEP = {name: field for name, field in fields_of(Rollout).items() if field.per == "step"}


class Chunk:
    def __init__(self, batch: Batch, axes: Axes) -> None:
        self._batch, self._axes = batch, axes
        self.nbytes = batch.nbytes

    def request(self, limits: MessageLimits) -> bytes:
        batch = self._batch if limits.revision > 1 else chunk_for_revision_1(self._batch)
        request = chunk_request(batch, limits.revision)
        if excess := limits.excess(len(request), batch.size):
            mend = "push fewer steps at a time"
            if batch.shape[0] == 1:
                mend = f"spread its {batch.trajectories} trajectories over several streams"
            raise TooLargeError("message", f"{excess}; {mend}")
        return request

    def result(self, estimate: Estimate) -> Result:
        return self._axes.result(estimate.writable(), self._batch)

    def locate(self, error: InvalidRolloutError) -> InvalidRolloutError:
        return self._axes.locate(error)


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
        self._first: Batch | None = None

    def chunk(self, rollout: Rollout) -> Chunk:
        batch, axes = self._checks.check(rollout)
        self._first = self._first or batch
        return Chunk(batch, axes)

    def step(self, fields: dict[str, Any]) -> Chunk:
        for name in fields.keys() - _INPUTS:
            raise InvalidRolloutError(
                name, f"is not a field of a step; those are {sorted(_INPUTS)}"
            )
        rows = dict(fields)
        for name, value in fields.items():
            if name in _PER_STEP and value is not None:
                array = as_numbers(name, value)
                rows[name] = array if _PER_STEP[name].scalar and not array.ndim else array[None]
        return self.chunk(Rollout(**rows))

    def flush(self, last_values: ArrayLike | None) -> Flush:
        return Flush(flush_request(self._checks.check_last_values(last_values)))

    def start_request(self, resume: bytes, limits: MessageLimits) -> bytes:
        """Call only once there has been a chunk."""
        assert self._first is not None
        return start_request(self._first, self._checks.lookahead, resume, limits.revision)

    def read(self, response: bytes) -> Reply:
        return read_reply(response)
