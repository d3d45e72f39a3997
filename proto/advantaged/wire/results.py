"""Results and refusals on the wire."""

from operator import attrgetter

import numpy as np

from advantaged.model import (
    GroupStats,
    InvalidRolloutError,
    Moments,
    NonFiniteError,
    Result,
    TooLargeError,
)
from advantaged.model.arrange.axes import Layout
from advantaged.model.batch import Batch, Estimate
from advantaged.v1 import advantage_pb2 as pb
from advantaged.wire.frames import Fields, Plan
from advantaged.wire.tensors import Style, TensorReader, TensorWriter

_REASONS = {
    InvalidRolloutError: pb.REASON_INVALID,
    NonFiniteError: pb.REASON_NON_FINITE,
    TooLargeError: pb.REASON_TOO_LARGE,
}
_ERRORS = {reason: kind for kind, reason in _REASONS.items()}
_MOMENTS = ("count", "mean", "m2", "minimum", "maximum")
_moments_numbers = attrgetter(*_MOMENTS)
_GROUP_STATS = tuple(GroupStats.__dataclass_fields__)
_TENSORS = TensorReader()


def write_result(
    estimate: Estimate, batch: Batch, layout: Layout, tensors: TensorWriter, normalize: bool = False
) -> Fields:
    compact = tensors.style is Style.PAYLOAD
    whole: Estimate | Result
    if normalize or not compact:
        whole = layout.result(estimate, batch, normalize)
    else:
        whole = layout.restore(estimate)
    fields = [("advantages", tensors.write(whole.advantages))]
    if whole.returns is not None:
        fields.append(("returns", tensors.write(whole.returns)))
    if whole.mask is not None:
        fields.append(("mask", tensors.write(whole.mask)))
    if whole.groups is not None:
        stats = [(name, tensors.write(getattr(whole.groups, name))) for name in _GROUP_STATS]
        fields.append(("groups", Fields(stats)))
    numbers = _moments_numbers(estimate.moments)
    if compact:
        return Fields([*fields, ("packed_moments", tensors.write(np.array(numbers)))])
    return Fields([*fields, ("moments", Fields(zip(_MOMENTS, numbers, strict=True)))])


def plan_estimate(message: pb.Result) -> Plan[Estimate]:
    """A compact result. Its numbers are read-only views of the message."""
    advantages = _TENSORS.plan("advantages", message.advantages)
    moments = _TENSORS.plan("packed_moments", message.packed_moments)
    returns, mask = (
        _TENSORS.plan(name, getattr(message, name), flags=True) if message.HasField(name) else None
        for name in ("returns", "mask")
    )
    groups = [
        _TENSORS.plan(field.name, tensor, flags=True)
        for field, tensor in message.groups.ListFields()
    ]

    def read(payload: memoryview) -> Estimate:
        count, *rest = moments(payload).tolist()
        return Estimate(
            advantages(payload),
            returns(payload) if returns else None,
            mask(payload) if mask else None,
            Moments(int(count), *rest),
            GroupStats(*(read_stat(payload).copy() for read_stat in groups)) if groups else None,
        )

    return read


def write_error(error: InvalidRolloutError) -> pb.Error:
    return pb.Error(
        reason=_REASONS[type(error)],
        field=error.field,
        index=error.index,
        problem=error.problem,
        chunk=error.position,
    )


def read_error(message: pb.Error) -> InvalidRolloutError:
    kind = _ERRORS.get(message.reason, InvalidRolloutError)
    error = kind(message.field, message.problem, message.index)
    return error.within(message.chunk, "chunk") if message.HasField("chunk") else error
