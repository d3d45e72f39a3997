"""What each RPC does with a message: decode, check, estimate, encode. Bytes in, bytes out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from advantaged.engine.batches import estimate, estimate_together
from advantaged.engine.continuation import Continuation, Position, Release
from advantaged.engine.tally import Tally
from advantaged.model import InvalidRolloutError, Rollout, TooLargeError
from advantaged.model.arrange.axes import Layout
from advantaged.model.batch import Batch, Estimate
from advantaged.model.calls import PassedForm, prepare
from advantaged.model.checks import check_responses
from advantaged.model.chunks import ChunkChecks
from advantaged.server.pieces import OpenCalls
from advantaged.server.settings import MIB, Limits
from advantaged.v1 import advantage_pb2 as pb
from advantaged.wire import incoming
from advantaged.wire.results import write_error, write_result
from advantaged.wire.resume import read_resume_state, write_resume_state
from advantaged.wire.tensors import Style, TensorWriter

_RESPONSE_BYTES = 2 * MIB  # Of chunks, whose results are about half as large.
_SHARING_STEPS = 1 << 18  # The most for a request that shares its message.


@dataclass(slots=True)
class Answer:
    responses: list[bytes]
    steps: int
    refusals: list[InvalidRolloutError]
    tallies: list[Tally]
    """What was answered adds these to its run's figures, if the session keeps them."""


class _Checked(NamedTuple):
    request: incoming.BatchRequest
    batch: Batch
    layout: Layout


class Batches:
    """ComputeStream."""

    survives_refusals = True
    held_bytes = 0

    def __init__(self, limits: Limits, tally: bool = False) -> None:
        self._decode = incoming.batch_decoder(limits.max_request_steps)
        self._decode_shared = incoming.batch_decoder(min(limits.max_request_steps, _SHARING_STEPS))
        self._tally = tally
        self._open_calls = OpenCalls()

    def answer(self, message: bytes) -> Answer:
        answer = Answer([], 0, [], [])
        try:
            request = self._decode(message)
            if isinstance(request, incoming.RequestSequence) and self.survives_refusals:
                response = self._respond_to_all(request.requests, answer)
            else:
                response = self._respond(_check(request), None, answer)
        except InvalidRolloutError as error:
            response = self._refuse(error, None, answer)
        if self.survives_refusals or not answer.refusals:
            answer.responses.append(response)
        return answer

    def close(self) -> list[Tally]:
        """The tallies that no answer has had yet."""
        return self._open_calls.close()

    def _respond_to_all(self, messages: Sequence[bytes | memoryview], answer: Answer) -> bytes:
        good, responses = {}, [b""] * len(messages)
        for number, message in enumerate(messages):
            try:
                good[number] = _check(self._decode_shared(message))
            except InvalidRolloutError as error:
                responses[number] = self._refuse(error, None, answer)
        whole = {number: each.batch for number, each in good.items() if not each.request.piece}
        shared = estimate_together(whole, answer.tallies if self._tally else None)
        for number, checked in good.items():
            responses[number] = self._respond(checked, shared.get(number), answer)
        return pb.ComputeStreamResponse(responses=responses).SerializeToString()

    def _respond(self, checked: _Checked, known: Estimate | None, answer: Answer) -> bytes:
        """The response to a request whose estimate may be known. It is counted in `answer`."""
        (_, (inputs, _), normalize, style, piece, _), batch, layout = checked
        tallies: list[Tally] = []
        try:
            known = known or estimate(batch, tallies if self._tally else None)
        except InvalidRolloutError as error:
            return self._refuse(layout.locate(error), piece, answer)
        answer.steps += inputs.rewards.size if isinstance(inputs, Rollout) else batch.size
        answer.tallies += self._open_calls.answered(piece, tallies) if piece else tallies
        writer = TensorWriter(style)
        result = write_result(known, batch, layout, writer, normalize)
        return writer.frame(pb.ComputeStreamResponse, ("result", result))

    def _refuse(
        self, error: InvalidRolloutError, piece: incoming.PieceOf | None, answer: Answer
    ) -> bytes:
        counts, tallies = self._open_calls.refused(piece) if piece else (True, [])
        answer.tallies += tallies
        if counts:
            answer.refusals.append(_bare(error))
        return pb.ComputeStreamResponse(error=write_error(error)).SerializeToString()


def _check(request: incoming.BatchRequest | incoming.RequestSequence) -> _Checked:
    if isinstance(request, incoming.RequestSequence):
        raise InvalidRolloutError("requests", "may be set only on a ComputeStream message itself")
    inputs, lengths = request.inputs
    if not isinstance(inputs, Rollout):
        return _Checked(request, *check_responses(inputs, request.estimator, lengths))
    if passed := request.notes.get("passed"):
        return _Checked(request, passed.batch(inputs), passed.layout)
    batch, layout = prepare(inputs, request.estimator, lengths=lengths)
    if passed is None:
        request.notes["passed"] = PassedForm.of(inputs, batch, layout) or False
    return _Checked(request, batch, layout)


class OneBatch(Batches):
    """Compute, whose messages have the same fields. A refusal is the call's status."""

    survives_refusals = False


class Chunks:
    """ContinueRollout."""

    survives_refusals = False

    def __init__(self, limits: Limits, tally: bool = False) -> None:
        self._limits = limits
        self._decode = incoming.continuing_decoder(limits.max_request_steps)
        self._tallies: list[Tally] | None = [] if tally else None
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
                self._take(map(self._read, request.requests))
                return self._results(acknowledged=len(request.requests))
            self._take([request])
            return self._results(acknowledged=1)
        except InvalidRolloutError as error:
            return self._refuse(error)

    def _refuse(self, error: InvalidRolloutError) -> Answer:
        answer = self._results(acknowledged=0)
        answer.responses.append(
            pb.ContinueRolloutResponse(error=write_error(error)).SerializeToString()
        )
        answer.refusals.append(_bare(error))
        return answer

    def close(self) -> list[Tally]:
        """Each answer has had its tallies."""
        return []

    def _read(self, message: bytes | memoryview) -> incoming.Continuing:
        try:
            return self._decode(message)
        except InvalidRolloutError as error:
            if self._rollout is None:
                raise
            raise self._rollout.failure(
                error.within(self._rollout.received.chunks, "chunk")
            ) from None

    def _take(self, requests: Iterable[incoming.Continuing]) -> None:
        flushed, steps = False, 0
        for request in requests:
            match request, self._rollout, flushed:
                case incoming.Start() as start, None, False:
                    self._start(start)
                case incoming.Chunk() as chunk, Continuation() as rollout, False:
                    if self._style is not Style.PAYLOAD:
                        self._style = chunk.style
                    steps += rollout.add(chunk.rollout)
                    if steps > self._limits.max_request_steps:
                        raise TooLargeError("sequence", "is over the limit max_request_steps")
                case incoming.Flush() as flush, Continuation() as rollout, False:
                    rollout.flush(flush.last_values)
                    flushed = True
                case _:
                    raise InvalidRolloutError(
                        "start",
                        "must come first, once; then chunks, and flushes that end a message",
                    )

    def _start(self, start: incoming.Start) -> None:
        position = Position(*read_resume_state(start.resume_state, start.batch_shape))
        checks = ChunkChecks(
            start.estimator, start.batch_shape, start.lookahead, position.autoreset
        )
        max_bytes = self._limits.max_stream_buffer_bytes
        self._rollout = Continuation(
            checks, position, max_bytes, start.resume_schedule, self._tallies
        )
        self._style = Style.PAYLOAD if start.compact else Style.DATA
        self._start_bytes = sum(array.nbytes for array in start.estimator.arrays.values())

    def _results(self, acknowledged: int) -> Answer:
        """Take what has been released."""
        released: list[Release] = []
        if self._rollout:
            released, self._rollout.released = self._rollout.released, []
        if not released:
            response = pb.ContinueRolloutResponse(acknowledged=acknowledged)
            return Answer([response.SerializeToString()] if acknowledged else [], 0, [], [])
        tallies = []
        if self._tallies:
            tallies, self._tallies[:] = self._tallies.copy(), []
        steps = sum(release.chunk.batch.size for release in released)
        return Answer(self._encode(released, acknowledged), steps, [], tallies)

    def _encode(self, released: list[Release], acknowledged: int) -> list[bytes]:
        """The results, in responses of moderate size."""
        responses = []
        results, writer, size = [], TensorWriter(self._style), 0
        for number, (chunk, answer, due_bytes) in enumerate(released, 1):
            results.append(write_result(answer, chunk.batch, chunk.axes, writer))
            size += chunk.nbytes
            if (last := number == len(released)) or size > _RESPONSE_BYTES:
                # Protobuf merges concatenated messages. Only this one differs from time to time.
                progress = pb.ContinueRolloutResponse(
                    acknowledged=acknowledged if last else 0,
                    resume_state=write_resume_state(*chunk.after),
                    resume_schedule=due_bytes,
                )
                kind, fields = pb.ContinueRolloutResponse, ("results", tuple(results))
                responses.append(writer.frame(kind, fields, then=progress.SerializeToString()))
                results, writer, size = [], TensorWriter(self._style), 0
        return responses


def _bare(error: InvalidRolloutError) -> InvalidRolloutError:
    """Without the tracebacks, which would keep the request's arrays alive."""
    return error.at(error.index)
