"""The contract in Python: what goes in, what comes out, and the checks that both ends share."""

from advantaged.model.errors import (
    AdvantagedError,
    AuthenticationError,
    InvalidRolloutError,
    NonFiniteError,
    ServerTooOldError,
    TooLargeError,
    UnavailableError,
)
from advantaged.model.estimators import (
    GAE,
    GDPO,
    GRPO,
    RLOO,
    TD,
    UPGO,
    Estimator,
    MonteCarlo,
    NStep,
    Retrace,
    TotalReward,
    VTrace,
)
from advantaged.model.moments import Moments
from advantaged.model.result import GroupStats, Result
from advantaged.model.rollout import Rollout

__all__ = [
    "GAE",
    "GDPO",
    "GRPO",
    "RLOO",
    "TD",
    "UPGO",
    "AdvantagedError",
    "AuthenticationError",
    "Estimator",
    "GroupStats",
    "InvalidRolloutError",
    "Moments",
    "MonteCarlo",
    "NStep",
    "NonFiniteError",
    "Result",
    "Retrace",
    "Rollout",
    "ServerTooOldError",
    "TooLargeError",
    "TotalReward",
    "UnavailableError",
    "VTrace",
]
