"""The requests that a server reads."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from advantaged.model import Estimator, InvalidRolloutError, Rollout
from advantaged.model.arrays import Array, Shape
from advantaged.model.responses import PackedResponses
from advantaged.v1 import advantage_pb2 as pb
from advantaged.wire.estimators import plan_estimator
from advantaged.wire.frames import Decoder, Plan
from advantaged.wire.inputs import plan_inputs
from advantaged.wire.protocol import MAX_SEQUENCE_REQUESTS
from advantaged.wire.revisions import new_field
from advantaged.wire.tensors import Style, TensorReader


class PieceOf(NamedTuple):
    call: int
    following: int


class BatchRequest(NamedTuple):
    estimator: Estimator
    inputs: tuple[Rollout | PackedResponses, Array | None]
    """With their lengths."""
    normalize: bool
    style: Style
    piece: PieceOf | None
    notes: dict[str, Any]
    """Shared by all requests that differ from this one only in their payload."""


class Start(NamedTuple):
    estimator: Estimator
    batch_shape: Shape
    lookahead: int | None
    compact: bool
    resume_state: bytes
    resume_schedule: int


class Chunk(NamedTuple):
    rollout: Rollout
    style: Style


class Flush(NamedTuple):
    last_values: Array | None


class RequestSequence(NamedTuple):
    """Serialized requests that share a message."""

    requests: Sequence[bytes | memoryview]


Continuing = Start | Chunk | Flush | RequestSequence | None


@cache
def batch_decoder(max_steps: int) -> Decoder[BatchRequest | RequestSequence]:
    return Decoder(pb.ComputeStreamRequest, partial(_plan_batch, TensorReader(max_steps)))


@cache
def continuing_decoder(max_steps: int) -> Decoder[Continuing]:
    return Decoder(pb.ContinueRolloutRequest, partial(_plan_continuing, TensorReader(max_steps)))


def _style_of(*tensors: pb.Tensor) -> Style:
    return Style.NUMBERS if any(tensor.numbers for tensor in tensors) else Style.DATA


def _require_known(request: pb.ComputeStreamRequest | pb.ContinueRolloutRequest, old: str) -> None:
    """Refuse unknown fields, and new ones beside the field `old` that release 0.1.0 would read."""
    if (field := new_field(request)) and request.HasField(old):  # type: ignore[arg-type]
        problem = f"cannot be set beside {old}, since a 0.1.0 server would ignore it"
        raise InvalidRolloutError(field, f"{problem}; send the rollout as strict_{old}")
    if request.HasField("part"):
        raise InvalidRolloutError("part", "must be the only field of a message on a stream")


def _plan_batch(
    tensors: TensorReader, request: pb.ComputeStreamRequest
) -> Plan[BatchRequest | RequestSequence]:
    _require_known(request, "rollout")
    if request.requests:
        if len(request.requests) > MAX_SEQUENCE_REQUESTS or len(request.ListFields()) > 1:
            problem = f"must be the message's only field, and hold at most {MAX_SEQUENCE_REQUESTS}"
            raise InvalidRolloutError("requests", problem)
        sequence = RequestSequence(request.requests[:])
        return lambda _: sequence
    estimator = plan_estimator(request.estimator, tensors)
    inputs: Plan[tuple[Rollout | PackedResponses, Array | None]]
    if request.HasField("responses"):
        if request.HasField("strict_rollout"):
            raise InvalidRolloutError("responses", "is set together with strict_rollout; set one")
        inputs = plan_inputs(PackedResponses, request.responses, tensors)
        style = _style_of(request.responses.scores, request.responses.token_rewards)
    else:
        rollout = request.rollout if request.HasField("rollout") else request.strict_rollout
        inputs, style = plan_inputs(Rollout, rollout, tensors), _style_of(rollout.rewards)
    normalize, style = request.normalize, Style.PAYLOAD if request.compact else style
    notes: dict[str, Any] = {}
    piece = _plan_piece(request.piece) if request.HasField("piece") else None
    return lambda payload: BatchRequest(
        estimator(payload),
        inputs(payload),
        normalize,
        style,
        piece(payload) if piece else None,
        notes,
    )


def _plan_piece(tensor: pb.Tensor) -> Plan[PieceOf]:
    read_numbers = TensorReader().plan("piece", tensor)

    def read(payload: memoryview) -> PieceOf:
        if (numbers := read_numbers(payload)).shape != (2,):
            raise InvalidRolloutError("piece", "must be two integers")
        return PieceOf(*numbers.tolist())

    return read


def _plan_continuing(tensors: TensorReader, request: pb.ContinueRolloutRequest) -> Plan[Continuing]:
    _require_known(request, "chunk")
    match request.WhichOneof("kind"):
        case "start":
            start = request.start
            shape = tensors.shape("batch_shape", start.batch_shape)
            tensors.require_within_limit("batch_shape", shape)
            estimator = plan_estimator(start.estimator, tensors)
            lookahead = start.lookahead if start.HasField("lookahead") else None
            rest = shape, lookahead, start.compact, start.resume_state, start.resume_schedule
            return lambda payload: Start(estimator(payload), *rest)
        case "chunk" | "strict_chunk" as kind:
            chunk = getattr(request, kind)
            if chunk.HasField("lengths"):
                raise InvalidRolloutError("lengths", "cannot be set on a chunk; use a mask")
            rollout, style = plan_inputs(Rollout, chunk, tensors), _style_of(chunk.rewards)
            return lambda payload: Chunk(rollout(payload)[0], style)
        case "flush" if request.flush.HasField("last_values"):
            last_values = tensors.plan("last_values", request.flush.last_values, scalar=True)
            return lambda payload: Flush(last_values(payload))
        case "flush":
            return lambda _: Flush(None)
        case "sequence":
            parts = request.sequence.requests
            if not 0 < len(parts) <= MAX_SEQUENCE_REQUESTS or any(
                part.dtype != pb.DTYPE_UINT8
                or len(part.shape) != 1
                or part.numbers
                or part.HasField("positions")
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
