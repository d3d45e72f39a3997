"""A rollout that arrives in chunks, each answered once what follows can no longer change it."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from advantaged.engine.batches import estimate_steps
from advantaged.engine.fillers import end_flags, filler_rows
from advantaged.engine.steps import Steps
from advantaged.model import InvalidRolloutError, Moments, Rollout, TooLargeError
from advantaged.model.arrays import Array, ArrayLike
from advantaged.model.batch import Batch, Estimate
from advantaged.model.bundle import concatenate
from advantaged.model.chunks import ChunkChecks
from advantaged.model.layout import Layout

_CHUNK_OVERHEAD_BYTES = 1024  # The Python objects around a chunk's arrays.


class Position(NamedTuple):
    """The point between two chunks; all that is needed to go on from there."""

    chunks: int = 0
    autoreset: str | None = None
    filler: Array | None = None
    """With next-step autoreset, the trajectories whose next row is filler."""


@dataclass(frozen=True, slots=True)
class HeldChunk:
    batch: Batch
    layout: Layout
    after: Position
    nbytes: int


Released = list[tuple[HeldChunk, Estimate]]


class Continuation:
    """Holds the unanswered chunks of one rollout. Any error is final."""

    def __init__(self, checks: ChunkChecks, start: Position, max_bytes: int) -> None:
        self._checks = checks
        self._max_bytes = max_bytes
        self.received = start
        self.chunks: list[HeldChunk] = []
        self.rows = self.nbytes = 0
        self._next_try_rows = self._next_try_bytes = 0

    @property
    def _answered(self) -> int:
        return self.received.chunks - len(self.chunks)

    def add(self, rollout: Rollout) -> int:
        """Take the next chunk, and return its number of steps."""
        number = self.received.chunks
        try:
            batch, layout = self._checks.check(rollout)
            batch = batch.copy()  # A view would keep the whole message alive.
            self.received = Position(number + 1, batch.autoreset, self._filler_after(batch, layout))
        except InvalidRolloutError as error:
            raise error.within(number, "chunk") from None
        chunk = HeldChunk(batch, layout, self.received, batch.nbytes + _CHUNK_OVERHEAD_BYTES)
        self.chunks.append(chunk)
        self.rows += layout.length
        self.nbytes += chunk.nbytes
        return batch.size

    def ready(self) -> Released:
        """The chunks that can be answered now."""
        # Trying only after the buffer has grown by a factor keeps the total work linear.
        due = self.rows >= self._next_try_rows or self.nbytes >= self._next_try_bytes
        if not due or not self.chunks:
            return []
        return self._release(flush=False, last_values=None)

    def flush(self, last_values: ArrayLike | None) -> Released:
        vector = self._checks.check_last_values(last_values)
        if not self.chunks:
            return []
        if vector is None:
            vector = self.chunks[-1].batch.per_trajectory.get("last_values")
        return self._release(flush=True, last_values=vector)

    def _filler_after(self, batch: Batch, layout: Layout) -> Array | None:
        if batch.autoreset != "next_step":
            return None
        known = self.received.filler
        starts = batch.per_trajectory.get("starts_with_reset", known)
        assert starts is not None
        if known is None and self.received.chunks:  # Earlier chunks had no flags.
            known = np.zeros_like(starts)
        if known is not None and (differs := starts != known).any():
            problem = (
                "contradicts the flags of the chunk before; only the first chunk needs it, and "
                "after env.reset() open a new stream"
            )
            raise layout.locate(
                InvalidRolloutError("starts_with_reset", problem, [int(differs.argmax())])
            )
        batch.per_trajectory["starts_with_reset"] = starts
        if not batch.size:
            return starts
        ended = end_flags(batch)
        if ended is None:
            return np.zeros_like(starts)
        return np.asarray(ended[-1] & ~filler_rows(batch, ended)[-1])

    def _release(self, flush: bool, last_values: Array | None) -> Released:
        chunks = self.chunks
        stops = list(accumulate(chunk.layout.length for chunk in chunks))
        batch = self._joined(last_values if flush else np.zeros(chunks[0].layout.trajectories))
        ready, laggard = len(chunks), 0
        if not batch.size:
            whole = Estimate.empty(batch)
        else:
            steps = Steps(batch)
            if not flush:
                settled_rows, laggard = self._settle(steps)
                ready = bisect_right(stops, settled_rows)
            try:
                if ready:
                    whole = estimate_steps(steps)
            except InvalidRolloutError as error:
                raise self._locate(error, stops) from None

        released = [
            (chunk, _rows_of(whole, stop - chunk.layout.length, stop, chunk.batch))
            for chunk, stop in zip(chunks[:ready], stops, strict=False)
        ]
        if ready:
            self.rows -= stops[ready - 1]
            self.nbytes -= sum(chunk.nbytes for chunk in chunks[:ready])
            self.chunks = chunks[ready:]
        if self.nbytes > self._max_bytes:
            problem = (
                f"holds the stream back: too few valid steps and no episode end have followed, and "
                f"the buffer is over the server's limit of {self._max_bytes} bytes "
                "(max_stream_buffer_bytes); call flush, or set a shorter lookahead"
            )
            overflow = TooLargeError("trajectory", problem, [laggard])
            raise chunks[0].layout.locate(overflow).within(self._answered, "chunk")
        self._next_try_rows = 2 * self.rows
        self._next_try_bytes = max(self._max_bytes, self.nbytes + self.nbytes // 4)
        return released

    def _joined(self, last_values: Array | None) -> Batch:
        batches = [chunk.batch for chunk in self.chunks]
        per_step = concatenate([b.per_step for b in batches], [b.shape[0] for b in batches])
        per_trajectory = {} if last_values is None else {"last_values": last_values}
        if self._checks.autoreset == "next_step":
            per_trajectory["starts_with_reset"] = batches[0].per_trajectory.get(
                "starts_with_reset", np.zeros(batches[0].trajectories, bool)
            )
        return Batch(per_step, per_trajectory, None, self._checks.autoreset, batches[0].estimator)

    def _settle(self, steps: Steps) -> tuple[int, int]:
        """How many rows are ready, and the trajectory that holds back the next.

        Also makes the newest step of each running episode stand for all that follows it.
        """
        tails, _, running = steps.in_force(steps.bootstraps[0])
        assert not isinstance(tails, slice) and not isinstance(running, slice)
        if not tails.size:
            return self.rows, 0
        if "values" in steps:  # With a bootstrap of 0, this makes its residual 0.
            steps["rewards"] = rewards = steps["rewards"].copy()
            rewards.reshape(-1)[tails] = steps["values"].reshape(-1)[tails]
        resolution = float(np.finfo(steps.batch.dtype).eps)
        lookahead = self._checks.lookahead or steps.batch.estimator.lookahead(resolution)

        # Held back are the last `lookahead` steps of each running episode.
        stride = steps.shape[1]
        ends = steps.episode_ends()
        if steps.offsets is None:
            episode_start = np.zeros(stride, int)
            rows, columns = np.divmod(ends, stride)
            np.maximum.at(episode_start, columns, rows + 1)
            held = np.maximum(episode_start[running], self.rows - int(min(lookahead, self.rows)))
        else:
            ends.sort()
            previous = np.concatenate([[-1], ends])[ends.searchsorted(tails)]
            episode_start = np.maximum(previous + 1, steps.offsets[running])
            first = np.maximum(episode_start, tails + 1 - int(min(lookahead, self.rows)))
            assert steps.kept is not None
            held = steps.kept[first] % self.rows
        return int(held.min()), int(running[held.argmin()])

    def _locate(self, error: InvalidRolloutError, stops: Sequence[int]) -> InvalidRolloutError:
        """The error in the coordinates of the chunk that it is about."""
        number = len(stops) - 1
        if len(error.index) == 2:
            row, trajectory = error.index
            number = bisect_right(stops, row)
            error = error.at([row - (stops[number - 1] if number else 0), trajectory])
        located = self.chunks[number].layout.locate(error)
        return located.within(self._answered + number, "chunk")


def _rows_of(whole: Estimate, start: int, stop: int, chunk: Batch) -> Estimate:
    advantages = whole.advantages[start:stop].astype(chunk.dtype, copy=False)
    returns = whole.returns
    if returns is not None:
        returns = returns[start:stop].astype(chunk.dtype, copy=False)
    mask = None if whole.mask is None else whole.mask[start:stop]
    return Estimate(
        advantages, returns, mask, Moments.of(advantages if mask is None else advantages[mask])
    )
