"""Joining batches: the episodes of one call, small calls that are alike, or a stream's chunks."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise, repeat
from typing import Any

import numpy as np

from advantaged.model.arrange.axes import Layout
from advantaged.model.arrays import Array
from advantaged.model.batch import Batch, Estimate
from advantaged.model.errors import InvalidRolloutError
from advantaged.model.fields import Field, fields_of
from advantaged.model.moments import Moments
from advantaged.model.result import Result


def require_alike(batch: Batch, earlier: set[str], options: Mapping[str, Any]) -> None:
    """Refuse a batch that cannot be joined to earlier ones with these fields and stated options."""
    fields = fields_of(batch.inputs)
    for name in sorted(earlier.symmetric_difference([*batch.per_step, *batch.per_trajectory])):
        if name in fields and fields[name].absent is None:
            raise InvalidRolloutError(name, "must be given every time or never")
    for name, value in batch.options.items():
        if options.get(name, value) != value:
            raise InvalidRolloutError(name, f"is {value!r:.60} but was {options[name]!r:.60}")


def _concatenate(
    parts: Sequence[dict[str, Array]], sizes: Sequence[int], fields: Mapping[str, Field]
) -> dict[str, Array]:
    """Join arrays along their first axis, of which each part has `sizes` entries."""
    if len(parts) == 1:
        return parts[0]
    return {
        name: np.concatenate(
            [
                part[name]
                if name in part
                else np.full((size, *like.shape[1:]), fields[name].absent, like.dtype)
                for part, size in zip(parts, sizes, strict=True)
            ]
        )
        for name, like in {name: array for part in parts for name, array in part.items()}.items()
    }


def _joined(batches: Sequence[Batch], **changes: Any) -> Batch:
    """The first batch, with the steps, the widest dtype and the stated options of all."""
    first, sizes = batches[0], [batch.shape[0] for batch in batches]
    return replace(
        first,
        per_step=_concatenate([b.per_step for b in batches], sizes, fields_of(first.inputs)),
        options={name: value for batch in batches for name, value in batch.options.items()},
        shape=(sum(sizes), *first.shape[1:]),
        dtype=np.result_type(*{batch.dtype for batch in batches}),
        **changes,
    )


class EndToEnd:
    """Rollouts as the trajectories of one packed batch."""

    def __init__(self, members: Sequence[tuple[Batch, Layout]]) -> None:
        """Each member's batch is packed."""
        self._members = members
        batches = [batch for batch, _ in members]
        counts = [batch.trajectories for batch in batches]
        self._first_steps = [0, *accumulate(batch.shape[0] for batch in batches)]
        self._first_trajectories = [0, *accumulate(counts)]
        per_trajectory = [batch.per_trajectory for batch in batches]
        self.batch = _joined(
            batches,
            per_trajectory=_concatenate(per_trajectory, counts, fields_of(batches[0].inputs)),
            lengths=np.concatenate([batch.lengths for batch in batches]),
        )

    def locate(self, error: InvalidRolloutError) -> InvalidRolloutError:
        """The error in the coordinates of the member that it is about."""
        if not error.index:
            return error
        *step, trajectory = error.index
        position = bisect_right(self._first_trajectories, trajectory) - 1
        error = error.at([*step, trajectory - self._first_trajectories[position]])
        return self._members[position][1].locate(error).within(position)

    def results(self, whole: Estimate, normalize: bool) -> list[Result]:
        """One result for each member, with its own moments."""
        counts, tokens = whole.mask, self.batch.per_step.get("trained_tokens")
        if tokens is not None:
            counts = tokens if counts is None else tokens * counts
        moments = Moments.of_slices(whole.advantages, counts, np.array(self._first_steps))
        whole.complete(self.batch.per_step.get("values"), normalize)
        assert whole.returns is not None
        results = []
        spans = zip(pairwise(self._first_steps), pairwise(self._first_trajectories), strict=True)
        for (batch, layout), (steps, rows), own in zip(self._members, spans, moments, strict=True):
            at = slice(*steps)
            part = Estimate(
                whole.advantages[at].astype(batch.dtype),
                whole.returns[at].astype(batch.dtype),
                None if whole.mask is None else whole.mask[at].copy(),
                own,
                whole.groups and whole.groups.map(lambda x, rows=rows: x[slice(*rows)].copy()),  # type: ignore[misc]
            )
            results.append(layout.result(part, batch))
            results[-1].is_normalized = normalize
        return results


class SideBySide:
    """Rows of one shape and with the same fields, as the columns of one batch."""

    def __init__(self, batches: Sequence[Batch]) -> None:
        first = batches[0]
        self._width = first.shape[1]
        self.batch = replace(
            first,
            per_step={
                name: np.concatenate([batch.per_step[name] for batch in batches], axis=1)
                for name in first.per_step
            },
            per_trajectory={
                name: np.concatenate([batch.per_trajectory[name] for batch in batches])
                for name in first.per_trajectory
            },
            shape=(first.shape[0], self._width * len(batches)),
        )

    def estimates(self, whole: Estimate) -> list[Estimate]:
        """Each batch's own."""
        length = self.batch.shape[0]
        advantages: Any
        advantages, returns, masks = (
            repeat(None)
            if array is None
            else array.reshape(length, -1, self._width).swapaxes(0, 1).copy()
            for array in (whole.advantages, whole.returns, whole.mask)
        )
        return [
            Estimate(own, own_returns, mask, Moments.of(own, mask))
            for own, own_returns, mask in zip(advantages, returns, masks, strict=False)
        ]


class InSuccession:
    """The chunks of a continuing rollout as the rows of one batch."""

    def __init__(self, chunks: Sequence[Batch], last_values: Array | None) -> None:
        self._chunks = chunks
        self.first_rows = [0, *accumulate(chunk.shape[0] for chunk in chunks)]
        per_trajectory = {k: v for k, v in chunks[0].per_trajectory.items() if k != "last_values"}
        if last_values is not None:
            per_trajectory["last_values"] = last_values
        self.batch = _joined(chunks, per_trajectory=per_trajectory)
        if self.batch.options.get("autoreset") == "next_step":  # Chunks with no flags need no mode.
            per_trajectory.setdefault("starts_with_reset", np.zeros(self.batch.shape[1], bool))

    def locate(self, error: InvalidRolloutError) -> tuple[int, InvalidRolloutError]:
        """Which chunk the error is about, and the error in that batch's coordinates."""
        if len(error.index) < 2:
            return len(self._chunks) - 1, error
        row, trajectory = error.index
        number = bisect_right(self.first_rows, row) - 1
        return number, error.at([row - self.first_rows[number], trajectory])
