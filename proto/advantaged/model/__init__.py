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
    GRPO,
    RLOO,
    TD,
    Estimator,
    MonteCarlo,
    NStep,
    TotalReward,
    VTrace,
)
from advantaged.model.moments import Moments
from advantaged.model.result import Result
from advantaged.model.rollout import Rollout

__all__ = [
    "GAE",
    "GRPO",
    "RLOO",
    "TD",
    "AdvantagedError",
    "AuthenticationError",
    "Estimator",
    "InvalidRolloutError",
    "Moments",
    "MonteCarlo",
    "NStep",
    "NonFiniteError",
    "Result",
    "Rollout",
    "ServerTooOldError",
    "TooLargeError",
    "TotalReward",
    "UnavailableError",
    "VTrace",
]
