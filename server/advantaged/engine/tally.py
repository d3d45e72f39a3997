"""What one answer adds to its run's figures."""

from typing import NamedTuple

from advantaged.model import Moments


class Tally(NamedTuple):
    """Each figure covers the steps that `Result.moments` counts."""

    advantages: Moments
    """Their count is the number of steps."""
    episodes: int
    reward_sum: float
    returns: Moments = Moments()
    """Empty, as `errors` is, if the estimator reads no values."""
    errors: Moments = Moments()
    """Of returns − values."""
    groups: int = 0
    tied_groups: int = 0
    ratios: int = 0
    """The number of steps with an importance ratio."""
    clipped_ratios: int = 0
