"""Clients of the service, and the model that they speak."""

from advantaged.client.aio import AsyncClient, AsyncStream
from advantaged.client.blocking import Client, Stream
from advantaged.model import (
    GAE,
    GRPO,
    RLOO,
    TD,
    AdvantagedError,
    AuthenticationError,
    Estimator,
    InvalidRolloutError,
    Moments,
    MonteCarlo,
    NonFiniteError,
    NStep,
    Result,
    Rollout,
    TooLargeError,
    TotalReward,
    UnavailableError,
    VTrace,
)

__all__ = [
    "GAE",
    "GRPO",
    "RLOO",
    "TD",
    "AdvantagedError",
    "AsyncClient",
    "AsyncStream",
    "AuthenticationError",
    "Client",
    "Estimator",
    "InvalidRolloutError",
    "Moments",
    "MonteCarlo",
    "NStep",
    "NonFiniteError",
    "Result",
    "Rollout",
    "Stream",
    "TooLargeError",
    "TotalReward",
    "UnavailableError",
    "VTrace",
]
