"""What each RPC does with a message: decode, check, estimate, encode. Bytes in, bytes out."""

from typing import NamedTuple

from advantaged.engine.batches import estimate
from advantaged.engine.continuation import Continuation, Position, Released
from advantaged.model import InvalidRolloutError
from advantaged.model.checks import check
from advantaged.model.chunks import ChunkChecks
from advantaged.server.settings import MIB, Limits
from advantaged.v1 import advantage_pb2 as pb
from advantaged.wire import incoming
from advantaged.wire.results import write_error, write_result
from advantaged.wire.resume import read_resume_state, write_resume_state
from advantaged.wire.tensors import Style, TensorWriter

_ACKNOWLEDGED = pb.ContinueRolloutResponse(acknowledged=True).SerializeToString()
_RESPONSE_BYTES = 2 * MIB  # Of chunks, whose results are about half as large.


class Answer(NamedTuple):
    responses: list[bytes]
    steps: int = 0
    refusal: InvalidRolloutError | None = None


class Batches:
    """ComputeStream."""

    survives_refusals = True
    held_bytes = 0

    def __init__(self, limits: Limits) -> None:
        self._decode = incoming.batch_decoder(limits.max_request_steps)

    def answer(self, message: bytes) -> Answer:
        try:
            return self._compute(self._decode(message))
        except InvalidRolloutError as error:
            response = pb.ComputeStreamResponse(error=write_error(error))
            responses = [response.SerializeToString()] if self.survives_refusals else []
            return Answer(responses, refusal=_bare(error))

    def _compute(self, request: incoming.BatchRequest) -> Answer:
        batch, layout = check(request.rollout, request.estimator, lengths=request.lengths)
        try:
            answer = estimate(batch)
        except InvalidRolloutError as error:
            raise layout.locate(error) from None
        writer = TensorWriter(request.style)
        result = write_result(answer, batch, layout, writer, request.normalize)
        return Answer([writer.frame(pb.ComputeStreamResponse, ("result", result))], batch.size)


class OneBatch(Batches):
    """Compute, whose messages have the same fields. A refusal is the call's status."""

    survives_refusals = False


class Chunks:
    """ContinueRollout."""

    survives_refusals = False

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._decode = incoming.continuing_decoder(limits.max_request_steps)
        self._rollout: Continuation | None = None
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
            return Answer([response.SerializeToString()], refusal=_bare(error))
        if not released:
            return Answer([_ACKNOWLEDGED])
        return Answer(self._encode(released), sum(chunk.batch.size for chunk, _ in released))

    def _take(self, message: bytes) -> Released:
        rollout = self._rollout
        try:
            request = self._decode(message)
        except InvalidRolloutError as error:
            raise error.within(rollout.received.chunks, "chunk") if rollout else error from None
        if rollout is None and isinstance(request, incoming.Start):
            self._start(request)
            return []
        if rollout and isinstance(request, incoming.Chunk):
            if self._style is not Style.PAYLOAD:
                self._style = request.style
            return rollout.push(request.rollout)
        if rollout and isinstance(request, incoming.Flush):
            return rollout.flush(request.last_values)
        raise InvalidRolloutError("start", "must come first, once; then chunks and flushes")

    def _start(self, start: incoming.Start) -> None:
        position = Position(*read_resume_state(start.resume_state, start.batch_shape))
        checks = ChunkChecks(
            start.estimator, start.batch_shape, start.lookahead, position.autoreset
        )
        self._rollout = Continuation(checks, position, self._limits.max_stream_buffer_bytes)
        self._style = Style.PAYLOAD if start.compact else Style.DATA
        self._start_bytes = sum(array.nbytes for array in start.estimator.arrays.values())

    def _encode(self, released: Released) -> list[bytes]:
        """The results, in responses of moderate size."""
        responses = []
        results, writer, size = [], TensorWriter(self._style), 0
        for number, (chunk, answer) in enumerate(released, 1):
            results.append(write_result(answer, chunk.batch, chunk.layout, writer))
            size += chunk.nbytes
            if (last := number == len(released)) or size > _RESPONSE_BYTES:
                response = writer.frame(
                    pb.ContinueRolloutResponse,
                    ("results", tuple(results)),
                    ("acknowledged", last),
                    ("resume_state", write_resume_state(*chunk.after)),
                )
                responses.append(response)
                results, writer, size = [], TensorWriter(self._style), 0
        return responses


def _bare(error: InvalidRolloutError) -> InvalidRolloutError:
    """Without the tracebacks, which would keep the request's arrays alive."""
    return error.at(error.index)
