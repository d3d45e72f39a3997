"""Sums that only grow, from which the mean and the variance of any window follow.

Plain sums of x and x² fail in two ways. After one huge value, later ones are lost in rounding. And
when the mean dwarfs the spread, the variance is lost in the difference of the two. So the sums are
taken about a centre, and numbers that would not keep their precision in one band of sums get
another. Most runs only ever have one band for each quantity.
"""

import itertools
import math
from collections import deque
from dataclasses import dataclass
from statistics import median_low

from advantaged.model import Moments

MAX_BANDS = 4
BAND_SECONDS = 300.0
"""A band that has been idle for this long is dropped, if it is huge or its room is needed."""

_RANGE = 1e6  # Of the squares in one band. It leaves ten of float64's digits for a long run.
_LARGEST = 1e150  # Larger numbers count as this one, so that their squares stay finite.


@dataclass
class Band:
    number: int
    centre: float
    born: float
    used: float
    count: int = 0
    above: float = 0.0
    below: float = 0.0
    """`above − below` is Σ(x − centre). A counter may not fall, so each sign has its own."""
    squares: float = 0.0
    """Σ(x − centre)²."""

    @property
    def size(self) -> float:
        """Roughly the mean of x²."""
        return self.centre**2 + self.squares / self.count

    def misfit(self, mean: float, variance: float, detail: float) -> float:
        """By what factor new numbers would swamp the band's, or their `detail` be swamped."""
        theirs, ours = variance + (mean - self.centre) ** 2, self.squares / self.count
        if not theirs:
            return 0.0
        return max(theirs / (self.size or theirs), max(theirs, ours) / (detail or theirs))


class Sums:
    """The bands of one quantity of one run."""

    def __init__(self) -> None:
        self.bands: list[Band] = []
        self._numbers = itertools.count()
        self._last_means = deque([0.0], maxlen=5)

    def add(self, moments: Moments, now: float) -> None:
        count = moments.count
        if not count:
            return
        mean, variance = _finite(moments.mean, _LARGEST), _finite(moments.m2, _LARGEST**2) / count
        band = self._band_for(mean, variance, now)
        offset = mean - band.centre
        band.count += count
        band.above += max(offset, 0.0) * count
        band.below += max(-offset, 0.0) * count
        band.squares += _finite((variance + offset**2) * count, _LARGEST**2)
        self._last_means.append(mean)
        huge = _RANGE * band.size or math.inf
        self.bands = [b for b in self.bands if b.size <= huge or now - b.used < BAND_SECONDS]

    def _band_for(self, mean: float, variance: float, now: float) -> Band:
        # How the mean moves is spread too, and is all there is if each report is constant.
        detail = variance + median_low((mean - last) ** 2 for last in self._last_means)
        for band in self.bands:
            if band.misfit(mean, variance, detail) <= _RANGE:
                band.used = now
                return band
        if len(self.bands) == MAX_BANDS:
            idlest = min(self.bands, key=lambda band: band.used)
            if now - idlest.used < BAND_SECONDS:
                # The nearest band is not marked as used, so that room is made in time.
                return min(self.bands, key=lambda band: band.misfit(mean, variance, detail))
            self.bands.remove(idlest)
        centre = mean if abs(mean) > 10 * math.sqrt(variance) else 0.0
        self.bands.append(Band(next(self._numbers), centre, born=now, used=now))
        return self.bands[-1]


def _finite(number: float, limit: float) -> float:
    """The number within ±limit. NaN, which only an overflow gives, becomes the limit."""
    return max(number, -limit) if number <= limit else limit
