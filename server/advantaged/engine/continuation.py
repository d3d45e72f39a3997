"""A rollout that arrives in chunks, each answered once what follows can no longer change it.

When chunks are answered, and with how many steps after them, follows from the chunks alone. So a
stream gives the same bits however its chunks are timed, and when it is resumed elsewhere.
"""

from bisect import bisect_right
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from advantaged.engine.batches import estimate_steps
from advantaged.engine.resolution import resolve
from advantaged.engine.steps import End, Steps
from advantaged.engine.tally import Tally, tally_of
from advantaged.model import InvalidRolloutError, Moments, Rollout, TooLargeError
from advantaged.model.arrange.axes import Axes
from advantaged.model.arrange.joins import InSuccession
from advantaged.model.arrays import FLOAT32, FLOAT64, Array, ArrayLike
from advantaged.model.batch import Batch, Estimate
from advantaged.model.chunks import ChunkChecks
from advantaged.model.episodes import ends_and_filler

_CHUNK_OVERHEAD_BYTES = 1024  # The Python objects around a chunk's arrays.
_EPSILONS = {dtype: float(np.finfo(dtype).eps) for dtype in (FLOAT32, FLOAT64)}
_FEW_CHUNKS, _MOST_GROWTH_BYTES = 4, 32 << 20
_MOST_TRIES = (
    32  # To find the first bad chunk. Each is a pass, and ends before the last one's fault.
)


class Position(NamedTuple):
    """The point between two chunks."""

    chunks: int = 0
    autoreset: str | None = None
    filler: Array | None = None
    """With next-step autoreset, the trajectories whose next row is filler."""


class HeldChunk(NamedTuple):
    batch: Batch
    axes: Axes
    after: Position
    nbytes: int


class Release(NamedTuple):
    """A chunk's answer. With `chunk.after`, `due_bytes` is all that is needed to go on from it."""

    chunk: HeldChunk
    estimate: Estimate
    due_bytes: int


class Continuation:
    """Holds the unanswered chunks of one rollout. Answers are appended to `released`.

    Any error is final. Before it is raised, the chunks that were ready are released.
    """

    def __init__(
        self,
        checks: ChunkChecks,
        start: Position,
        max_bytes: int,
        due_bytes: int = 0,
        tallies: list[Tally] | None = None,
    ) -> None:
        self._checks = checks
        self._max_bytes = max_bytes
        self._due_bytes = min(due_bytes, max_bytes + max_bytes // 8)
        self._tallies = tallies
        self.received = start
        self.chunks: list[HeldChunk] = []
        self.nbytes = 0
        self.released: list[Release] = []

    def add(self, rollout: Rollout) -> int:
        """Take the next chunk, and return its number of steps."""
        try:
            batch, axes = self._checks.check(rollout)
            filler = self._filler_after(batch, axes)
        except InvalidRolloutError as error:
            raise self.failure(error.within(self.received.chunks, "chunk")) from None
        self.received = Position(self.received.chunks + 1, batch.options.get("autoreset"), filler)
        self.chunks.append(
            HeldChunk(batch, axes, self.received, batch.nbytes + _CHUNK_OVERHEAD_BYTES)
        )
        self.nbytes += self.chunks[-1].nbytes
        if self.nbytes < self._due_bytes:
            return batch.size
        if self._is_plainly_early():
            self._schedule()
        else:
            try:
                self._release(len(self.chunks))
            except InvalidRolloutError as error:
                raise self.failure(error) from None
        return batch.size

    def flush(self, last_values: ArrayLike | None) -> None:
        try:
            vector = self._checks.check_last_values(last_values)
            if self.chunks:
                if vector is None:
                    vector = self.chunks[-1].batch.per_trajectory.get("last_values")
                self._release(len(self.chunks), flush=True, last_values=vector)
        except InvalidRolloutError as error:
            raise self.failure(error) from None

    def failure(self, error: InvalidRolloutError) -> InvalidRolloutError:
        """Release what is ready among the chunks before the error, and give the earliest error."""
        for _ in range(0 if isinstance(error, TooLargeError) else _MOST_TRIES):
            good = len(self.chunks)
            if error.position is not None and error.field != "last_values":
                good = error.position - self._answered
            try:
                if good > 0:
                    self._release(good)
                break
            except InvalidRolloutError as earlier:
                error = earlier
        return error

    @property
    def _answered(self) -> int:
        return self.received.chunks - len(self.chunks)

    def _lookahead(self) -> float:
        resolution = min(_EPSILONS[chunk.batch.dtype] for chunk in self.chunks)
        return self._checks.lookahead or self._checks.estimator.lookahead(resolution)

    def _schedule(self) -> None:
        """Set when to try again. Letting the buffer grow by a factor keeps the work linear."""
        held = growth = self.nbytes
        if rows := sum([chunk.axes.length for chunk in self.chunks]):
            # A try costs as much as a few small chunks, so wait for those unless that is long.
            few, not_long = _FEW_CHUNKS / len(self.chunks), 2 * self._lookahead() / rows - 1
            growth = int(held * max(1, min(few, not_long)))
        due = held + max(held // 4, min(growth, _MOST_GROWTH_BYTES))
        self._due_bytes = min(due, max(self._max_bytes + 1, held + held // 8))

    def _is_plainly_early(self) -> bool:
        """Whether the only chunk has an episode that is still running at its last row."""
        batch = self.chunks[0].batch
        if (
            len(self.chunks) > 1
            or not batch.size
            or "mask" in batch.per_step
            or self.received.filler is not None
        ):
            return False
        flags = [
            batch.per_step[name][-1]
            for name in ("terminated", "truncated")
            if name in batch.per_step
        ]
        return not np.logical_or.reduce(flags).all() and self.nbytes <= self._max_bytes

    def _filler_after(self, batch: Batch, axes: Axes) -> Array | None:
        if batch.options.get("autoreset") != "next_step":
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
            raise axes.locate(InvalidRolloutError("starts_with_reset", problem, [differs.argmax()]))
        batch.per_trajectory["starts_with_reset"] = starts
        if not batch.size:
            return starts
        ended, _ = ends_and_filler(batch)
        return np.zeros_like(starts) if ended is None else ended[-1]

    def _release(self, count: int, flush: bool = False, last_values: Array | None = None) -> None:
        """Answer those of the first `count` chunks that are ready, or with `flush` all of them."""
        chunks = self.chunks[:count]
        joined = InSuccession([chunk.batch for chunk in chunks], last_values)
        try:
            with np.errstate(all="ignore"):
                estimates, laggard = self._estimate(joined, flush)
        except InvalidRolloutError as error:
            number, error = joined.locate(error)
            raise (
                chunks[number].axes.locate(error).within(self._answered + number, "chunk")
            ) from None

        del self.chunks[: len(estimates)]
        self.nbytes -= sum(chunk.nbytes for chunk in chunks[: len(estimates)])
        self._schedule()
        self.released += (
            Release(*each, self._due_bytes) for each in zip(chunks, estimates, strict=False)
        )
        if self.nbytes > self._max_bytes:
            raise self._overflow(laggard)

    def _estimate(self, joined: InSuccession, flush: bool) -> tuple[list[Estimate], int]:
        """The answers that are ready, and the trajectory that holds back the next."""
        batch, rows = joined.batch, joined.first_rows
        if not batch.size:
            return [Estimate.empty(chunk.batch) for chunk in self.chunks[: len(rows) - 1]], 0
        steps, ready_rows, laggard = resolve(batch), rows[-1], 0
        if not flush:
            steps, ready_rows, laggard = self._settle(steps, rows[-1])
        ready = bisect_right(rows, ready_rows) - 1
        if not ready:
            return [], laggard
        whole = estimate_steps(steps, batch.shape, with_moments=False)
        if self._tallies is not None:
            self._tallies.append(
                tally_of(steps, _rows_of(whole, 0, rows[ready], batch), batch.shape)
            )
        return [
            _rows_of(whole, rows[number], rows[number + 1], chunk.batch)
            for number, chunk in enumerate(self.chunks[:ready])
        ], laggard

    def _settle(self, steps: Steps, rows: int) -> tuple[Steps, int, int]:
        """How many rows are ready, and the trajectory that holds back the next.

        In the steps that it gives, each running episode's newest stands for all that will follow.
        """
        in_force, (length, width) = steps.ends_in_force(), steps.shape
        ends = np.flatnonzero(in_force >= 0)
        newest = ends[in_force[ends] == 0]
        if not newest.size:
            return steps, rows, 0
        inputs = dict(steps.inputs)
        if "values" in inputs:  # With a bootstrap of 0, this makes its residual 0.
            inputs["rewards"] = inputs["rewards"].copy()
            inputs["rewards"].reshape(-1)[newest] = inputs["values"].reshape(-1)[newest]
        steps = replace(steps, inputs=inputs, ends=(*steps.ends, End(newest)))

        # Held back are the last `lookahead` steps of each running episode.
        lookahead = self._lookahead()
        places, stops = (each % width * length + each // width for each in (newest, ends))
        stops = np.append(-1, np.sort(stops))  # Each column's ends, in order.
        running = places - stops[stops.searchsorted(places) - 1]
        held = np.minimum(running, int(min(lookahead, length)))
        first_rows, trajectories = steps.coordinates(newest - (held - 1) * width)
        return steps, int(first_rows.min()), int(trajectories[first_rows.argmin()])

    def _overflow(self, laggard: int) -> InvalidRolloutError:
        rows = sum(chunk.axes.length for chunk in self.chunks)
        width, fitting = self._checks.row.trajectories, rows * self._max_bytes // self.nbytes
        limit = f"the server's limit of {self._max_bytes} bytes (max_stream_buffer_bytes)"
        lookahead = self._lookahead()
        error: InvalidRolloutError
        if fitting <= lookahead < np.inf:
            error = TooLargeError(
                "batch_shape",
                f"is {width} trajectories wide, so only {fitting} steps fit in {limit}, and the "
                f"lookahead is {lookahead}; spread the trajectories over several streams, set "
                f"lookahead={max(fitting // 2, 1)}, call flush more often, or raise the limit",
            )
        else:
            problem = (
                f"holds the stream back: too few valid steps and no episode end have followed, and "
                f"{rows} steps of {width} trajectories are over {limit}; call flush, or set a "
                "shorter lookahead"
            )
            error = self.chunks[0].axes.locate(TooLargeError("trajectory", problem, [laggard]))
        return error.within(self._answered, "chunk")


def _rows_of(whole: Estimate, start: int, stop: int, chunk: Batch) -> Estimate:
    advantages = whole.advantages[start:stop].astype(chunk.dtype, copy=False)
    returns = whole.returns
    if returns is not None:
        returns = returns[start:stop].astype(chunk.dtype, copy=False)
    mask = None if whole.mask is None else whole.mask[start:stop]
    return Estimate(advantages, returns, mask, Moments.of(advantages, mask))
