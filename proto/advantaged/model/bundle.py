"""Many rollouts computed as one batch."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Self

import numpy as np

from advantaged.model.arrays import Array
from advantaged.model.batch import Batch, Estimate
from advantaged.model.checks import check, require_constant_in_time, require_many
from advantaged.model.errors import InvalidRolloutError
from advantaged.model.estimators import Estimator
from advantaged.model.layout import Layout
from advantaged.model.moments import Moments
from advantaged.model.result import Result
from advantaged.model.rollout import Rollout

# What an absent field amounts to. A bootstrap is NaN, so that it is refused if it is needed.
_ABSENT = {
    "terminated": False,
    "truncated": False,
    "mask": True,
    "starts_with_reset": False,
    "final_values": np.nan,
    "last_values": np.nan,
}


def concatenate(parts: Sequence[dict[str, Array]], sizes: Sequence[int]) -> dict[str, Array]:
    """Join fields along their first axis, of which each part has `sizes` entries."""
    if len(parts) == 1:
        return parts[0]
    joined = {}
    for name, like in {name: array for part in parts for name, array in part.items()}.items():
        joined[name] = np.concatenate(
            [
                part[name]
                if name in part
                else np.full((size, *like.shape[1:]), _ABSENT[name], like.dtype)
                for part, size in zip(parts, sizes, strict=True)
            ]
        )
    return joined


def require_alike(batch: Batch, has_values: bool, autoreset: str | None) -> None:
    """Refuse a batch that cannot be joined to earlier ones with these traits."""
    if ("values" in batch.per_step) != has_values:
        raise InvalidRolloutError("values", "must be given every time or never")
    if autoreset and batch.autoreset and batch.autoreset != autoreset:
        raise InvalidRolloutError("autoreset", f"is {batch.autoreset!r} but was {autoreset!r}")


Member = tuple[Batch, Layout]
"""A checked rollout whose batch is a copy."""


class Bundle:
    """One or more rollouts, packed end to end. Neighbours of one form are rearranged together."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._members = members
        self._sizes = [batch.size for batch, _ in members]
        self._counts = [layout.trajectories for _, layout in members]
        self._runs = [[*run] for _, run in groupby(members, _form)]
        parts = [_pack([batch for batch, _ in run]) for run in self._runs]
        self.batch = Batch(
            concatenate([part.per_step for part in parts], [part.size for part in parts]),
            concatenate([p.per_trajectory for p in parts], [p.trajectories for p in parts]),
            np.repeat([layout.length for _, layout in members], self._counts),
            next((part.autoreset for part in parts if part.autoreset), None),
            parts[0].estimator.with_arrays(
                lambda name, _: np.concatenate([part.estimator.arrays[name] for part in parts])
            ),
        )

    @classmethod
    def of_episodes(cls, rollouts: Iterable[Rollout], estimator: Estimator) -> Self | None:
        """The checked rollouts of one `compute_episodes`, or None if there are none."""
        require_many(rollouts)
        members: list[Member] = []
        autoreset = None
        for position, rollout in enumerate(rollouts):
            try:
                batch, layout = check(rollout, estimator, packed=True)
                require_constant_in_time(estimator, layout.time_axis)
                members.append((batch.copy(), layout))  # The iterable may reuse its arrays.
                require_alike(batch, "values" in members[0][0].per_step, autoreset)
            except InvalidRolloutError as error:
                raise error.within(position) from None
            autoreset = autoreset or batch.autoreset
        return cls(members) if members else None

    def locate(self, error: InvalidRolloutError) -> InvalidRolloutError:
        """The error in the coordinates of the member that it is about."""
        if not error.index:
            return error
        *step, trajectory = error.index
        position = int(np.searchsorted(np.cumsum(self._counts), trajectory, "right"))
        error = error.at([*step, trajectory - sum(self._counts[:position])])
        return self._members[position][1].locate(error).within(position)

    def results(self, estimate: Estimate, normalize: bool = False) -> list[Result]:
        """One result for each member, with its own moments."""
        stops = np.cumsum(self._sizes)
        valid, counts = estimate.advantages, np.array(self._sizes)
        if estimate.mask is not None:
            kept = np.flatnonzero(estimate.mask)
            valid, counts = valid[kept], np.diff(np.searchsorted(kept, stops), prepend=0)
        moments = Moments.of_runs(valid, counts)
        whole = estimate.complete(self.batch.per_step.get("values"), normalize)
        results: list[Result] = []
        start = 0
        for run in self._runs:
            (batch, layout), count = run[0], len(run)
            steps = slice(start, start := start + count * batch.size)
            advantages = layout.unpack(whole.advantages[steps].astype(batch.dtype), count)
            returns = layout.unpack(whole.returns[steps].astype(batch.dtype), count)
            mask = layout.unpack(whole.mask[steps].copy(), count)
            for i in range(count):
                own, axis = moments[len(results)], layout.time_axis
                results.append(Result(advantages[i], returns[i], mask[i], own, axis, normalize))
        return results


def _form(member: Member) -> tuple[object, ...]:
    batch, layout = member
    return layout, batch.dtype, batch.autoreset, *batch.per_step, *batch.per_trajectory


def _pack(batches: Sequence[Batch]) -> Batch:
    """Batches of one form, end to end."""
    first, count = batches[0], len(batches)
    if count == 1:
        return first.packed()
    per_step = {}
    for name, like in first.per_step.items():
        joined = b"".join([batch.per_step[name].data for batch in batches])  # Keeps the GIL.
        per_step[name] = (
            np.ndarray((count, *like.shape), like.dtype, joined).swapaxes(1, -1).ravel()
        )
    return Batch(
        per_step,
        concatenate([batch.per_trajectory for batch in batches], [first.trajectories] * count),
        np.tile(np.diff(first.offsets), count),
        first.autoreset,
        first.estimator.with_arrays(lambda _, array: np.tile(first.pack(array), count)),
    )
