"""What each RPC does with a message: decode, check, estimate, encode. Bytes in, bytes out."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from advantaged.engine.batches import estimate
from advantaged.engine.continuation import Continuation, Position, Released
from advantaged.engine.tally import Tally
from advantaged.model import InvalidRolloutError, TooLargeError
from advantaged.model.checks import check
from advantaged.model.chunks import ChunkChecks
from advantaged.server.settings import MIB, Limits
from advantaged.v1 import advantage_pb2 as pb
from advantaged.wire import incoming
from advantaged.wire.results import write_error, write_result
from advantaged.wire.resume import read_resume_state, write_resume_state
from advantaged.wire.tensors import Style, TensorWriter

_RESPONSE_BYTES = 2 * MIB  # Of chunks, whose results are about half as large.


class Answer(NamedTuple):
    responses: list[bytes]
    steps: int = 0
    refusals: Sequence[InvalidRolloutError] = ()
    tallies: Sequence[Tally] = ()
    """One for each rollout or chunk that was answered, if the session keeps them."""


class Batches:
    """ComputeStream."""

    survives_refusals = True
    held_bytes = 0

    def __init__(self, limits: Limits, tally: bool = False) -> None:
        self._decode = incoming.batch_decoder(limits.max_request_steps)

    def answer(self, message: bytes) -> Answer:
        if not message.startswith(b"\xf2\x01"):
            return self._answer(message)
        answers = [*map(self._answer, pb.ComputeStreamRequest.FromString(message).requests)]
        response = pb.ComputeStreamResponse(responses=[each.responses[0] for each in answers])
        refusals = [error for each in answers for error in each.refusals]
        return Answer([response.SerializeToString()], sum(each.steps for each in answers), refusals)

    def _answer(self, message: bytes) -> Answer:
        try:
            return self._compute(self._decode(message))
        except InvalidRolloutError as error:
            response = pb.ComputeStreamResponse(error=write_error(error))
            responses = [response.SerializeToString()] if self.survives_refusals else []
            return Answer(responses, refusals=[_bare(error)])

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

    def __init__(self, limits: Limits, tally: bool = False) -> None:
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
            request = self._read(message)
            if isinstance(request, incoming.RequestSequence):
                count, released = (
                    len(request.requests),
                    self._take(map(self._read, request.requests)),
                )
            else:
                count, released = 1, self._take([request])
        except InvalidRolloutError as error:
            response = pb.ContinueRolloutResponse(error=write_error(error))
            return Answer([response.SerializeToString()], refusals=[_bare(error)])
        if not released:
            return Answer([pb.ContinueRolloutResponse(acknowledged=count).SerializeToString()])
        return Answer(self._encode(released, count), sum(chunk.batch.size for chunk, _ in released))

    def _read(self, message: bytes | memoryview) -> incoming.Continuing:
        try:
            return self._decode(message)
        except InvalidRolloutError as error:
            if self._rollout is None:
                raise
            raise error.within(self._rollout.received.chunks, "chunk") from None

    def _take(self, requests: Iterable[incoming.Continuing]) -> Released:
        flushed, steps = None, 0
        for request in requests:
            match request, self._rollout, flushed:
                case incoming.Start() as start, None, None:
                    self._start(start)
                case incoming.Chunk() as chunk, Continuation() as rollout, None:
                    if self._style is not Style.PAYLOAD:
                        self._style = chunk.style
                    steps += rollout.add(chunk.rollout)
                    if steps > self._limits.max_request_steps:
                        raise TooLargeError("sequence", "is over the limit max_request_steps")
                case incoming.Flush() as flush, Continuation() as rollout, None:
                    flushed = rollout.flush(flush.last_values)
                case _:
                    raise InvalidRolloutError(
                        "start",
                        "must come first, once; then chunks, and flushes that end a message",
                    )
        assert self._rollout is not None
        return self._rollout.ready() if flushed is None else flushed

    def _start(self, start: incoming.Start) -> None:
        position = Position(*read_resume_state(start.resume_state, start.batch_shape))
        checks = ChunkChecks(
            start.estimator, start.batch_shape, start.lookahead, position.autoreset
        )
        self._rollout = Continuation(checks, position, self._limits.max_stream_buffer_bytes)
        self._style = Style.PAYLOAD if start.compact else Style.DATA
        self._start_bytes = sum(array.nbytes for array in start.estimator.arrays.values())

    def _encode(self, released: Released, requests: int) -> list[bytes]:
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
                    ("acknowledged", requests if last else 0),
                    ("resume_state", write_resume_state(*chunk.after)),
                )
                responses.append(response)
                results, writer, size = [], TensorWriter(self._style), 0
        return responses


def _bare(error: InvalidRolloutError) -> InvalidRolloutError:
    """Without the tracebacks, which would keep the request's arrays alive."""
    return error.at(error.index)
