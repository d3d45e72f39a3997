"""Estimator settings on the wire. A setting and its message field share a name."""

from typing import Any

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
from advantaged.wire.frames import Fields, Plan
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
_NAMES = {kind: name for name, kind in KINDS.items()}


def write_estimator(estimator: Estimator, tensors: TensorWriter) -> Fields:
    name = next(_NAMES[kind] for kind in type(estimator).__mro__ if kind in _NAMES)
    settings = [
        (f"{field}_array", tensors.write(value)) if field in estimator.arrays else (field, value)
        for field, value in estimator.settings.items()
    ]
    return Fields([(name, Fields(settings))])


def plan_estimator(message: pb.Estimator, tensors: TensorReader) -> Plan[Estimator]:
    name = message.WhichOneof("kind")
    if name is None:
        raise InvalidRolloutError("estimator", f"is missing or unknown; set one of {[*KINDS]}")
    scalars: dict[str, Any] = {}
    arrays = {}
    for descriptor, value in getattr(message, name).ListFields():
        if isinstance(value, pb.Tensor):
            field = descriptor.name.removesuffix("_array")
            arrays[field] = tensors.plan(field, value, scalar=True)
        else:
            scalars[descriptor.name] = value
    for field in arrays.keys() & scalars.keys():
        raise InvalidRolloutError(field, f"is set together with {field}_array; set one")
    if arrays:
        return lambda payload: KINDS[name](
            **scalars, **{k: read(payload) for k, read in arrays.items()}
        )
    estimator = KINDS[name](**scalars)
    return lambda _: estimator
