"""What a call returns."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from advantaged.model.arrays import Array
from advantaged.model.errors import InvalidRolloutError
from advantaged.model.moments import Moments


@dataclass(eq=False, slots=True)
class GroupStats:
    """For each entry of `groups`, the statistics of its group."""

    mean: Array
    """Of the weighted scores; NaN if there are none."""
    std: Array
    """Of the same, with ddof 1; NaN if there are fewer than two."""
    size: Array
    """The trajectories that were sent, scored or not."""
    tied: Array
    """The scores are equal to within rounding, so the group's advantages are 0."""

    def map(self, change: Callable[[Array], Array]) -> "GroupStats":
        return GroupStats(*map(change, (self.mean, self.std, self.size, self.tied)))


@dataclass(eq=False, slots=True)
class Result:
    """Advantages and value targets, shaped like `rewards` and 0 wherever `mask` is False.

    `moments` describes the advantages where `mask` is True, before any normalization.
    """

    advantages: Array
    returns: Array
    mask: Array
    moments: Moments
    time_axis: int = 0
    is_normalized: bool = False
    groups: GroupStats | None = None
    """Set by GRPO, RLOO and GDPO."""

    def normalized(self, moments: Moments | None = None) -> Self:
        """A new result with (A − mean) / (std + 1e-8), by its own moments or by merged ones."""
        if self.is_normalized:
            raise InvalidRolloutError(
                "advantages", "are normalized already; compute with normalize=False to merge"
            )
        if moments is None:
            moments = self.moments
        elif not isinstance(moments, Moments):
            raise TypeError("pass one Moments, such as Moments.merge(r.moments for r in results)")
        elif self.moments.count and not moments.count:
            raise InvalidRolloutError("moments", "describe no steps; merge those of the results")
        advantages = self.advantages.copy()
        standardize(advantages, self.mask, moments)
        return replace(
            self,
            advantages=advantages,
            returns=self.returns.copy(),
            mask=self.mask.copy(),
            is_normalized=True,
        )

    @classmethod
    def concat(cls, results: Iterable["Result"]) -> Self:
        """Join results along time."""
        parts = list(results)
        for other in (part for part in parts if not isinstance(part, Result)):
            raise TypeError(f"concat takes Results, not {type(other)}; add push's lists with +=")
        axis = parts[0].time_axis if parts else 0
        kinds = {
            (p.time_axis, p.is_normalized, p.mask.shape[:axis], p.mask.shape[axis + 1 :])
            for p in parts
        }
        if len(kinds) != 1:
            raise InvalidRolloutError(
                "results",
                "must be one or more, alike in time axis, batch shape and being normalized",
            )
        return cls(
            np.concatenate([part.advantages for part in parts], axis),
            np.concatenate([part.returns for part in parts], axis),
            np.concatenate([part.mask for part in parts], axis),
            Moments.merge(part.moments for part in parts),
            axis,
            parts[0].is_normalized,
        )


def standardize(advantages: Array, mask: Array | None, moments: Moments) -> None:
    """Normalize in place."""
    if moments.minimum >= moments.maximum:
        advantages[...] = 0
        return
    # The mean goes in two parts, since float32 cannot hold it when it dwarfs the spread.
    coarse = float(advantages.dtype.type(moments.mean))
    advantages -= coarse
    advantages -= moments.mean - coarse
    advantages /= moments.std + 1e-8
    if mask is not None:
        np.copyto(advantages, 0, where=~mask)
