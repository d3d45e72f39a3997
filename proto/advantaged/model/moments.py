"""Statistics of advantages that merge exactly across pieces, actors and replicas."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from advantaged.model.arrays import FLOAT32, FLOAT64, Array, DType

_TILE = 32768  # Its float64 copy stays in cache.
_DOT = 8192  # Above 10,000 elements, BLAS would wake its threads for a dot product.
_ONES = {dtype: np.ones(_DOT, dtype) for dtype in (FLOAT32, FLOAT64)}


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
    def of(cls, numbers: Array, counts: Array | None = None) -> Self:
        """The moments of an array, each entry taken `counts` times. Flags will do for those.

        `m2` is finite only if every number that counts is.
        """
        if counts is None:
            flat = numbers.reshape(-1)
        elif counts.dtype.kind == "b":
            flat = numbers[counts]
        else:
            return cls.of_slices(numbers.ravel(), counts.ravel(), np.array([0, numbers.size]))[0]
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
    def roughly(cls, numbers: Array, counts: Array | None = None) -> Self:
        """Good to five digits and with no range, which on many float32 numbers is far quicker."""
        if counts is None and numbers.size > _DOT:
            total, squares = _sums(numbers.reshape(-1), 0.0, numbers.dtype)
            mean = total / numbers.size
            if 0.05 * squares < (m2 := squares - total * mean) < math.inf:
                return cls(numbers.size, mean, m2)
        return cls.of(numbers, counts)

    @classmethod
    def of_slices(cls, numbers: Array, counts: Array | None, offsets: Array) -> list[Self]:
        """The same for each slice of a vector between two successive `offsets`."""
        weights = np.ones(len(numbers), np.int64) if counts is None else counts.astype(np.int64)
        kept = np.flatnonzero(weights)
        wide, weights, offsets = (
            numbers[kept].astype(FLOAT64),
            weights[kept],
            kept.searchsorted(offsets),
        )
        sizes = np.diff(offsets)
        starts = offsets[:-1][sizes > 0]
        minima, maxima = np.minimum.reduceat(wide, starts), np.maximum.reduceat(wide, starts)
        totals = np.add.reduceat(weights, starts)
        means = (np.add.reduceat(wide * weights, starts) / totals).clip(minima, maxima)
        wide -= np.repeat(means, sizes[sizes > 0])
        columns = totals, means, np.add.reduceat(wide * wide * weights, starts), minima, maxima
        filled = map(cls, *(column.tolist() for column in columns))
        return [next(filled) if size else cls() for size in sizes.tolist()]


def _sums(flat: Array, centre: float, dtype: DType = FLOAT64) -> tuple[float, float]:
    """Σ(x − centre) and Σ(x − centre)²."""
    total = squares = 0.0
    ones = _ONES[dtype]
    for start in range(0, flat.size, _TILE):
        tile = flat[start : start + _TILE].astype(dtype, copy=False)
        if centre:
            tile = tile - centre
        for offset in range(0, tile.size, _DOT):
            run = tile[offset : offset + _DOT]
            total += float(run.dot(ones[: run.size]))
            squares += float(run.dot(run))
    return total, squares
