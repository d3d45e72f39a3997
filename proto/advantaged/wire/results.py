"""Results and refusals on the wire."""

from advantaged.model import InvalidRolloutError, Moments, NonFiniteError, TooLargeError
from advantaged.model.batch import Batch, Estimate
from advantaged.model.layout import Layout
from advantaged.v1 import advantage_pb2 as pb
from advantaged.wire.tensors import Style, TensorReader, TensorWriter

_REASONS = {
    InvalidRolloutError: pb.REASON_INVALID,
    NonFiniteError: pb.REASON_NON_FINITE,
    TooLargeError: pb.REASON_TOO_LARGE,
}
_ERRORS = {reason: kind for kind, reason in _REASONS.items()}


def write_result(
    message: pb.Result,
    estimate: Estimate,
    batch: Batch,
    layout: Layout,
    tensors: TensorWriter,
    normalize: bool = False,
) -> None:
    arrays = estimate.advantages, estimate.returns, estimate.mask
    if normalize or tensors.style is not Style.PAYLOAD:
        whole = estimate.complete(batch.per_step.get("values"), normalize)
        arrays = whole.advantages, whole.returns, whole.mask
    for name, array in zip(("advantages", "returns", "mask"), arrays, strict=True):
        if array is not None:
            tensors.write(getattr(message, name), layout.restore(array))
    source, target = estimate.moments, message.moments
    target.count, target.mean, target.m2 = source.count, source.mean, source.m2
    target.minimum, target.maximum = source.minimum, source.maximum


def read_estimate(message: pb.Result, tensors: TensorReader) -> Estimate:
    """A compact result. Its numbers are read-only views of the message."""
    moments = message.moments
    return Estimate(
        tensors.read("advantages", message.advantages),
        tensors.read("returns", message.returns) if message.HasField("returns") else None,
        tensors.read("mask", message.mask) if message.HasField("mask") else None,
        Moments(moments.count, moments.mean, moments.m2, moments.minimum, moments.maximum),
    )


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
