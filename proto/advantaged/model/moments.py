"""Statistics of advantages that merge exactly across pieces, actors and replicas."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from advantaged.model.arrays import FLOAT64, Array

_TILE = 32768  # Its float64 copy stays in cache.
_DOT = 8192  # Above 10,000 elements, BLAS would wake its threads for a dot product.
_ONES = np.ones(_DOT)


@dataclass(frozen=True, slots=True)
class Moments:
    """The count, mean, spread and range of some numbers, in float64.

    `m2` is the sum of squared deviations from the mean. `Moments()` describes no numbers.
    """

    count: int = 0
    mean: float = 0.0
    m2: float = 0.0
    minimum: float = math.inf
    maximum: float = -math.inf

    @property
    def std(self) -> float:
        """The standard deviation with ddof 1; 0 for fewer than two numbers."""
        return math.sqrt(self.m2 / (self.count - 1)) if self.count > 1 else 0.0

    @classmethod
    def merge(cls, parts: Iterable["Moments"]) -> Self:
        """The moments of all the parts' numbers together."""
        count, mean, m2, minimum, maximum = 0, 0.0, 0.0, math.inf, -math.inf
        for part in parts:
            if not isinstance(part, Moments):
                raise TypeError(f"merge takes Moments, such as result.moments, not {type(part)}")
            if part.count:
                total = count + part.count
                gap = part.mean - mean
                mean += gap * (part.count / total)
                m2 += part.m2 + gap * (count * part.count / total) * gap
                count = total
                minimum, maximum = min(minimum, part.minimum), max(maximum, part.maximum)
        return cls(count, mean, m2, minimum, maximum)

    @classmethod
    def of(cls, numbers: Array) -> Self:
        """The moments of an array. `m2` is finite only if every number is."""
        flat = numbers.reshape(-1)
        count = flat.size
        if not count:
            return cls()
        minimum, maximum = flat.item(flat.argmin()), flat.item(flat.argmax())
        if minimum == maximum:
            return cls(count, minimum, minimum - maximum, minimum, maximum)
        total, squares = _sums(flat, 0.0)
        mean = total / count
        m2 = squares - total * mean
        if m2 < 0.01 * squares:  # The subtraction cancelled; sum about the mean instead.
            total, squares = _sums(flat, mean)
            mean, m2 = mean + total / count, max(squares - total * total / count, 0.0)
        return cls(count, mean, m2, minimum, maximum)

    @classmethod
    def of_runs(cls, numbers: Array, counts: Array) -> list[Self]:
        """The moments of each run of a vector, given the runs' lengths."""
        sizes = counts[counts > 0]
        starts = np.cumsum(sizes) - sizes
        wide = numbers.astype(FLOAT64)
        means = np.add.reduceat(wide, starts) / sizes
        wide -= np.repeat(means, sizes)
        wide *= wide
        columns = (
            sizes,
            means,
            np.add.reduceat(wide, starts),
            np.minimum.reduceat(numbers, starts),
            np.maximum.reduceat(numbers, starts),
        )
        filled = map(cls, *(column.tolist() for column in columns))
        return [next(filled) if count else cls() for count in counts.tolist()]


def _sums(flat: Array, centre: float) -> tuple[float, float]:
    """Σ(x − centre) and Σ(x − centre)²."""
    total = squares = 0.0
    for start in range(0, flat.size, _TILE):
        tile = flat[start : start + _TILE].astype(FLOAT64, copy=False)
        if centre:
            tile = tile - centre
        for offset in range(0, tile.size, _DOT):
            run = tile[offset : offset + _DOT]
            total += float(run.dot(_ONES[: run.size]))
            squares += float(run.dot(run))
    return total, squares
