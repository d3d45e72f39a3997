"""Estimator settings on the wire. A setting and its message field share a name."""

from functools import lru_cache
from typing import Any

import numpy as np

from advantaged.model import (
    GAE,
    GRPO,
    RLOO,
    TD,
    Estimator,
    InvalidRolloutError,
    MonteCarlo,
    NStep,
    TotalReward,
    VTrace,
)
from advantaged.v1 import advantage_pb2 as pb
from advantaged.wire.tensors import TensorReader, TensorWriter

KINDS: dict[str, type[Estimator]] = {
    "gae": GAE,
    "td": TD,
    "n_step": NStep,
    "monte_carlo": MonteCarlo,
    "total_reward": TotalReward,
    "v_trace": VTrace,
    "grpo": GRPO,
    "rloo": RLOO,
}


def write_estimator(message: pb.Estimator, estimator: Estimator, tensors: TensorWriter) -> None:
    name = next(name for name, kind in KINDS.items() if isinstance(estimator, kind))
    settings = getattr(message, name)
    settings.SetInParent()
    for field, value in estimator.settings.items():
        if isinstance(value, np.ndarray):
            tensors.write(getattr(settings, f"{field}_array"), value)
        elif value is not None:
            setattr(settings, field, value)


def read_estimator(message: pb.Estimator, tensors: TensorReader) -> Estimator:
    name = message.WhichOneof("kind")
    if name is None:
        raise InvalidRolloutError("estimator", f"is missing or unknown; set one of {[*KINDS]}")
    scalars: dict[str, Any] = {}
    arrays = {}
    for descriptor, value in getattr(message, name).ListFields():
        if isinstance(value, pb.Tensor):
            field = descriptor.name.removesuffix("_array")
            arrays[field] = tensors.read(field, value, scalar=True)
        else:
            scalars[descriptor.name] = value
    if not arrays:
        return _with_scalars(name, **scalars)
    for field in arrays.keys() & scalars.keys():
        raise InvalidRolloutError(field, f"is set together with {field}_array; set one")
    return KINDS[name](**scalars, **arrays)


@lru_cache(maxsize=256)
def _with_scalars(name: str, **settings: Any) -> Estimator:
    return KINDS[name](**settings)
