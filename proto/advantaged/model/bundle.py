"""Many rollouts computed as one batch."""

from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from advantaged.model.arrays import Array
from advantaged.model.batch import Batch, Estimate
from advantaged.model.checks import check, require_constant_in_time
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


class Bundle:
    """One or more packed batches, end to end."""

    def __init__(self, members: Sequence[tuple[Batch, Layout]]) -> None:
        batches = [batch for batch, _ in members]
        self._members = members
        self._sizes = [batch.size for batch in batches]
        self._counts = [layout.trajectories for _, layout in members]
        self.batch = Batch(
            concatenate([batch.per_step for batch in batches], self._sizes),
            concatenate([batch.per_trajectory for batch in batches], self._counts),
            np.repeat([layout.length for _, layout in members], self._counts),
            next((batch.autoreset for batch in batches if batch.autoreset), None),
            batches[0].estimator.with_arrays(
                lambda name, _: np.concatenate([b.estimator.arrays[name] for b in batches])
            ),
        )

    @classmethod
    def of_episodes(cls, rollouts: Iterable[Rollout], estimator: Estimator) -> Self | None:
        """The checked rollouts of one `compute_episodes`, or None if there are none."""
        members: list[tuple[Batch, Layout]] = []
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
        """One result for each member, with its own moments and its own memory."""
        stops = np.cumsum(self._sizes)
        valid, counts = estimate.advantages, np.array(self._sizes)
        if estimate.mask is not None:
            kept = np.flatnonzero(estimate.mask)
            valid, counts = valid[kept], np.diff(np.searchsorted(kept, stops), prepend=0)
        moments = Moments.of_runs(valid, counts)
        whole = estimate.complete(self.batch.per_step.get("values"), normalize)
        results = []
        start = 0
        for (batch, layout), stop, own in zip(self._members, stops.tolist(), moments, strict=True):
            dtype = batch.dtype
            results.append(
                Result(
                    layout.restore(whole.advantages[start:stop].astype(dtype)),
                    layout.restore(whole.returns[start:stop].astype(dtype)),
                    layout.restore(whole.mask[start:stop].copy()),
                    own,
                    layout.time_axis,
                    normalize,
                )
            )
            start = stop
        return results
