"""The requests that a server reads."""

from functools import cache, partial
from typing import NamedTuple

from advantaged.model import Estimator, InvalidRolloutError, Rollout
from advantaged.model.arrays import Array
from advantaged.model.layout import Shape
from advantaged.v1 import advantage_pb2 as pb
from advantaged.wire.estimators import plan_estimator
from advantaged.wire.frames import Decoder, Plan
from advantaged.wire.protocol import MAX_SEQUENCE_REQUESTS
from advantaged.wire.rollouts import plan_rollout
from advantaged.wire.tensors import Style, TensorReader


class BatchRequest(NamedTuple):
    estimator: Estimator
    rollout: Rollout
    lengths: Array | None
    normalize: bool
    style: Style


class Start(NamedTuple):
    estimator: Estimator
    batch_shape: Shape
    lookahead: int | None
    compact: bool
    resume_state: bytes


class Chunk(NamedTuple):
    rollout: Rollout
    style: Style


class Flush(NamedTuple):
    last_values: Array | None


class RequestSequence(NamedTuple):
    requests: list[memoryview]


Continuing = Start | Chunk | Flush | RequestSequence | None


@cache
def batch_decoder(max_steps: int) -> Decoder[BatchRequest]:
    return Decoder(pb.ComputeStreamRequest, partial(_plan_batch, TensorReader(max_steps)))


@cache
def continuing_decoder(max_steps: int) -> Decoder[Continuing]:
    return Decoder(pb.ContinueRolloutRequest, partial(_plan_continuing, TensorReader(max_steps)))


def _style_of(rollout: pb.Rollout) -> Style:
    return Style.NUMBERS if rollout.rewards.numbers else Style.DATA


def _plan_batch(tensors: TensorReader, request: pb.ComputeStreamRequest) -> Plan[BatchRequest]:
    estimator = plan_estimator(request.estimator, tensors)
    rollout = plan_rollout(request.rollout, tensors)
    normalize = request.normalize
    style = Style.PAYLOAD if request.compact else _style_of(request.rollout)
    return lambda payload: BatchRequest(estimator(payload), *rollout(payload), normalize, style)


def _plan_continuing(tensors: TensorReader, request: pb.ContinueRolloutRequest) -> Plan[Continuing]:
    match request.WhichOneof("kind"):
        case "start":
            start = request.start
            shape = tensors.shape("batch_shape", start.batch_shape)
            tensors.require_within_limit("batch_shape", shape)
            estimator = plan_estimator(start.estimator, tensors)
            lookahead = start.lookahead if start.HasField("lookahead") else None
            rest = shape, lookahead, start.compact, start.resume_state
            return lambda payload: Start(estimator(payload), *rest)
        case "chunk":
            if request.chunk.HasField("lengths"):
                raise InvalidRolloutError("lengths", "cannot be set on a chunk; use a mask")
            rollout, style = plan_rollout(request.chunk, tensors), _style_of(request.chunk)
            return lambda payload: Chunk(rollout(payload)[0], style)
        case "flush" if request.flush.HasField("last_values"):
            last_values = tensors.plan("last_values", request.flush.last_values, scalar=True)
            return lambda payload: Flush(last_values(payload))
        case "flush":
            return lambda _: Flush(None)
        case "sequence":
            parts = request.sequence.requests
            if not 0 < len(parts) <= MAX_SEQUENCE_REQUESTS or any(
                part.dtype != pb.DTYPE_UINT8 or len(part.shape) != 1 or part.numbers
                for part in parts
            ):
                problem = f"must hold 1 to {MAX_SEQUENCE_REQUESTS} vectors of DTYPE_UINT8"
                raise InvalidRolloutError("sequence", problem)
            reads = [TensorReader().plan("sequence", part) for part in parts]
            in_payload = sum(part.shape[0] for part in parts if not part.data)

            def read(payload: memoryview) -> RequestSequence:
                if in_payload > len(payload):  # Parts that overlap would multiply the work.
                    raise InvalidRolloutError("sequence", "claims more bytes than were sent")
                return RequestSequence([read_part(payload).data for read_part in reads])

            return read
    return lambda _: None
