"""What each RPC does with a message: decode, check, estimate, encode. Bytes in, bytes out."""

from typing import NamedTuple

from advantaged.engine.batches import estimate
from advantaged.engine.continuation import Continuation, Position, Released
from advantaged.model import InvalidRolloutError
from advantaged.model.checks import check
from advantaged.model.chunks import ChunkChecks
from advantaged.server.settings import MIB, Limits
from advantaged.v1 import advantage_pb2 as pb
from advantaged.wire.estimators import read_estimator
from advantaged.wire.frames import parse
from advantaged.wire.results import write_error, write_result
from advantaged.wire.resume import read_resume_state, write_resume_state
from advantaged.wire.rollouts import read_rollout
from advantaged.wire.tensors import Style, TensorReader, TensorWriter

_ACKNOWLEDGED = pb.ContinueRolloutResponse(acknowledged=True).SerializeToString()


class Answer(NamedTuple):
    responses: list[bytes]
    steps: int = 0
    refusal: InvalidRolloutError | None = None


def _style(compact: bool, rollout: pb.Rollout) -> Style:
    return Style.PAYLOAD if compact else Style.NUMBERS if rollout.rewards.numbers else Style.DATA


class Batches:
    """ComputeStream."""

    survives_refusals = True
    held_bytes = 0

    def __init__(self, limits: Limits) -> None:
        self._limits = limits

    def answer(self, message: bytes) -> Answer:
        try:
            return self._compute(message)
        except InvalidRolloutError as error:
            response = pb.ComputeStreamResponse(error=write_error(error))
            responses = [response.SerializeToString()] if self.survives_refusals else []
            return Answer(responses, refusal=error.with_traceback(None))

    def _compute(self, message: bytes) -> Answer:
        request, payload = parse(pb.ComputeStreamRequest, message)
        reader = TensorReader(payload, self._limits.max_request_steps)
        estimator = read_estimator(request.estimator, reader)
        rollout, lengths = read_rollout(request.rollout, reader)
        batch, layout = check(rollout, estimator, lengths=lengths)
        try:
            answer = estimate(batch)
        except InvalidRolloutError as error:
            raise layout.locate(error) from None
        response = pb.ComputeStreamResponse()
        writer = TensorWriter(_style(request.compact, request.rollout))
        write_result(response.result, answer, batch, layout, writer, request.normalize)
        return Answer([writer.frame(response.SerializeToString())], batch.size)


class OneBatch(Batches):
    """Compute, whose messages have the same fields. A refusal is the call's status."""

    survives_refusals = False


class Chunks:
    """ContinueRollout."""

    survives_refusals = False

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._rollout: Continuation | None = None
        self._compact = False
        self._style = Style.DATA
        self._start_bytes = 0

    @property
    def unanswered(self) -> int:
        return len(self._rollout.chunks) if self._rollout else 0

    @property
    def held_bytes(self) -> int:
        return self._start_bytes + (self._rollout.nbytes if self._rollout else 0)

    def answer(self, message: bytes) -> Answer:
        try:
            released = self._take(message)
        except InvalidRolloutError as error:
            response = pb.ContinueRolloutResponse(error=write_error(error))
            return Answer([response.SerializeToString()], refusal=error.with_traceback(None))
        if not released:
            return Answer([_ACKNOWLEDGED])
        return Answer(self._encode(released), sum(chunk.batch.size for chunk, _ in released))

    def _take(self, message: bytes) -> Released:
        request, payload = parse(pb.ContinueRolloutRequest, message)
        reader = TensorReader(payload, self._limits.max_request_steps)
        kind = request.WhichOneof("kind")
        if kind == "start" and self._rollout is None:
            self._start(request.start, reader)
            return []
        if kind in ("start", None) or self._rollout is None:
            raise InvalidRolloutError("start", "must come first, once; then chunks and flushes")
        if kind == "flush":
            given = request.flush.HasField("last_values")
            tensor = request.flush.last_values
            return self._rollout.flush(reader.read("last_values", tensor, True) if given else None)
        self._style = _style(self._compact, request.chunk)
        try:
            chunk, lengths = read_rollout(request.chunk, reader)
            if lengths is not None:
                raise InvalidRolloutError("lengths", "cannot be set on a chunk; use a mask")
        except InvalidRolloutError as error:
            raise error.within(self._rollout.received.chunks, "chunk") from None
        return self._rollout.push(chunk)

    def _start(self, start: pb.Start, reader: TensorReader) -> None:
        batch_shape = reader.shape("batch_shape", start.batch_shape)
        reader.require_within_limit("batch_shape", batch_shape)
        estimator = read_estimator(start.estimator, reader)
        position = Position(*read_resume_state(start.resume_state, batch_shape))
        checks = ChunkChecks(
            estimator,
            batch_shape,
            start.lookahead if start.HasField("lookahead") else None,
            position.autoreset,
        )
        self._rollout = Continuation(checks, position, self._limits.max_stream_buffer_bytes)
        self._compact = start.compact
        self._start_bytes = sum(array.nbytes for array in estimator.arrays.values())

    def _encode(self, released: Released) -> list[bytes]:
        """The results, in responses of moderate size."""
        responses = []
        response, writer, size = pb.ContinueRolloutResponse(), TensorWriter(self._style), 0
        for number, (chunk, answer) in enumerate(released, 1):
            write_result(response.results.add(), answer, chunk.batch, chunk.layout, writer)
            size += chunk.nbytes
            response.acknowledged = number == len(released)
            if response.acknowledged or size > MIB // 2:
                response.resume_state = write_resume_state(*chunk.after)
                responses.append(writer.frame(response.SerializeToString()))
                response, writer, size = pb.ContinueRolloutResponse(), TensorWriter(self._style), 0
        return responses
