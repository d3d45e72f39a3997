"""The RPCs: read a request, admit it, have its session answer, write, count."""

import asyncio
import io
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import version
from time import monotonic
from typing import Any, TypeAlias

import grpc
from google.rpc import status_pb2
from grpc import StatusCode

from advantaged.model import InvalidRolloutError, NonFiniteError, TooLargeError
from advantaged.server import metrics
from advantaged.server.admission import (
    PATIENCE_SECONDS,
    SLOWEST_BYTES_PER_SECOND,
    Admission,
    Call,
    Refusal,
)
from advantaged.server.logs import log
from advantaged.server.metrics import MethodMetrics, record_refusal
from advantaged.server.runs.intake import INTAKE
from advantaged.server.runs.names import Caller
from advantaged.server.sessions import Answer, Batches, Chunks, OneBatch
from advantaged.server.settings import MIB, Limits
from advantaged.v1 import advantage_pb2 as pb
from advantaged.wire import protocol
from advantaged.wire.parts import PART_TAG, read_part
from advantaged.wire.results import write_error

Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"
Session: TypeAlias = Batches | Chunks

# A step takes at least a byte, so this much work is done before others would notice.
_INLINE_BYTES = 3 * MIB
_HUGE_BYTES = 8 * MIB
_REQUEST_COPIES = 3  # The request, and room for a response of its size.
_RESPONSE_COPIES = 2  # Ours and gRPC's.
_LINGER_SECONDS = 0.5
_SESSIONS: dict[str, type[Session]] = {
    "Compute": OneBatch,
    "ComputeStream": Batches,
    "ContinueRollout": Chunks,
}
_REFUSALS = {
    InvalidRolloutError: ("invalid", StatusCode.INVALID_ARGUMENT),
    NonFiniteError: ("non_finite", StatusCode.INVALID_ARGUMENT),
    TooLargeError: ("too_large", StatusCode.RESOURCE_EXHAUSTED),
}


class Handlers:
    def __init__(self, limits: Limits, admission: Admission) -> None:
        self._limits = limits
        self._admission = admission
        self._metrics = {method: MethodMetrics(method) for method in metrics.METHOD_TYPES}
        # One request at a time on each, which bounds the working memory. There are two so that
        # a huge request does not hold up those that are merely large.
        self._large = ThreadPoolExecutor(1, "large")
        self._huge = ThreadPoolExecutor(1, "huge")
        self._info = pb.GetInfoResponse(version=version("advantaged"), **asdict(limits))
        self._message_limits = protocol.MessageLimits(
            limits.max_message_bytes, limits.max_request_steps, limits.max_request_bytes
        )
        self._headers = self._message_limits.headers()

    def generic_handler(self) -> grpc.GenericRpcHandler:
        # Compute is served as a stream of one message, which is the same on the wire. That way it
        # passes admission before gRPC reads its request.
        handlers = {method: self._handler(method, kind) for method, kind in _SESSIONS.items()}
        handlers["GetInfo"] = grpc.stream_unary_rpc_method_handler(self._get_info)
        return grpc.method_handlers_generic_handler(protocol.SERVICE, handlers)

    async def _get_info(self, _: object, context: Context) -> bytes:
        self._metrics["GetInfo"].started.inc()
        self._metrics["GetInfo"].handled(StatusCode.OK).inc()
        return self._info.SerializeToString()

    def _handler(self, method: str, kind: type[Session]) -> Any:
        series = self._metrics[method]

        async def handle(_: object, context: Context) -> None:
            series.started.inc()
            headers = dict(context.invocation_metadata() or ())
            call = Call(context.peer(), Caller.of(headers), str(headers.get("authorization", "")))
            session, code = kind(self._limits, tally=bool(call.caller.run)), StatusCode.CANCELLED
            beats = protocol.HEARTBEAT_HEADER in headers and kind is not OneBatch
            heartbeats = asyncio.create_task(_send_heartbeats(call, context)) if beats else None
            try:
                code = await self._run(call, session, context, series)
            finally:
                if heartbeats:
                    heartbeats.cancel()
                self._admission.leave(call)
                if call.caller.run:
                    INTAKE.add(call.caller, session.close(), 0)
                series.handled(code).inc()

        return grpc.stream_stream_rpc_method_handler(handle)

    async def _run(
        self, call: Call, session: Session, context: Context, series: MethodMetrics
    ) -> StatusCode:
        """Serve a call to its end, and set its status."""
        try:
            self._admission.enter(call)
            await self._serve(call, session, context, series)
        except Refusal as refusal:
            return _set_status(context, call, refusal)
        except asyncio.CancelledError:
            if call.ending and call.reading:
                return _set_status(context, call, call.ending)
            raise
        except grpc.aio.BaseError:
            return _set_status(context, call, Refusal(StatusCode.CANCELLED, "the client has gone"))
        except Exception:
            log.exception("failed on a message from %s", call.peer)
            fault = Refusal(StatusCode.INTERNAL, "see the server's log", "internal")
            return _set_status(context, call, fault)
        return StatusCode.OK

    async def _serve(
        self, call: Call, session: Session, context: Context, series: MethodMetrics
    ) -> None:
        charge, unary = self._admission.charge, isinstance(session, OneBatch)
        if not unary:
            await context.send_initial_metadata(self._headers)
        while (request := await _read(call, context)) is not None:
            if request.startswith(PART_TAG) and not unary:
                request = await self._join(call, context, request)
            read_at = monotonic()
            if session.held_bytes + len(request) <= _INLINE_BYTES:
                started_at, answer, answered_at = read_at, session.answer(request), monotonic()
            else:
                started_at, answer, answered_at = await self._on_a_thread(call, session, request)
            del request

            # A response can be many times its request, so it has to be admitted too.
            held_bytes = session.held_bytes
            charge(call, held_bytes + _RESPONSE_COPIES * sum(map(len, answer.responses)))
            metrics.steps.inc(answer.steps)
            if call.caller.run:
                INTAKE.add(call.caller, answer.tallies, len(answer.refusals))
            for error in answer.refusals:
                record_refusal(_REFUSALS[type(error)][0], call.peer, str(error), call.caller)
            call.waiting_since = answered_at
            await _write(call, context, answer.responses)
            call.waiting_since = None
            charge(call, held_bytes)
            series.request.observe(monotonic() - read_at)
            series.queue.observe(started_at - read_at)
            series.compute.observe(answered_at - started_at)

            if answer.refusals and not session.survives_refusals:
                if not unary:
                    await _linger(context)
                raise Refusal(_REFUSALS[type(error)][1], error)
            if unary:
                return
            del answer  # An idle stream must not keep its last response.
        if unary:
            raise Refusal(StatusCode.INVALID_ARGUMENT, "no request arrived whole")
        if isinstance(session, Chunks) and session.unanswered:
            why = f"closed with {session.unanswered} chunks unanswered; send a flush first"
            raise Refusal(StatusCode.FAILED_PRECONDITION, why)

    async def _on_a_thread(
        self, call: Call, session: Session, request: bytes
    ) -> tuple[float, Answer, float]:
        """The answer, between the times at which the work began and ended."""
        self._admission.charge(call, session.held_bytes + _REQUEST_COPIES * len(request))
        thread = self._large if session.held_bytes + len(request) <= _HUGE_BYTES else self._huge
        work = thread.submit(lambda: (monotonic(), session.answer(request), monotonic()))
        return await asyncio.wrap_future(work)

    async def _join(self, call: Call, context: Context, first: bytes) -> bytes:
        """The request that starts with this part. It is admitted whole, or not at all."""
        try:
            size, data = read_part(first)
            if excess := self._message_limits.excess(size, 0):
                raise TooLargeError("request", excess)
            self._admission.charge(call, call.held_bytes + _REQUEST_COPIES * size)
            request = io.BytesIO()
            call.waiting_since = monotonic()
            call.stalled_at = call.waiting_since + PATIENCE_SECONDS
            while request.tell() + len(data) < size:
                request.write(data)
                # A fast start earns no time to be idle later.
                call.stalled_at = min(call.stalled_at, monotonic() + PATIENCE_SECONDS)
                call.stalled_at += len(data) / SLOWEST_BYTES_PER_SECOND
                stated, data = read_part(await _read(call, context) or b"")
                if stated != size:
                    problem = f"must follow: {request.tell()} of a request's {size} bytes have come"
                    raise InvalidRolloutError("part", problem)
            request.write(data)
            if request.tell() > size:
                raise InvalidRolloutError("part", f"goes past the request's {size} bytes")
        except InvalidRolloutError as error:
            if call.caller.run:
                INTAKE.add(call.caller, (), 1)
            reason, code = _REFUSALS[type(error)]
            raise Refusal(code, error, reason) from None
        call.waiting_since = None
        return request.getvalue()


async def _read(call: Call, context: Context) -> bytes | None:
    """The next message, or None if the client has closed its side."""
    if call.ending:
        raise call.ending
    call.reading = True
    message = await context.read()
    if not isinstance(message, bytes):
        # A call that broke, as on an oversized message, reads like one that was closed. gRPC
        # cancels its task a moment later, which one more read gives it time for.
        await context.read()
        message = None
    call.reading = False
    return message


async def _write(call: Call, context: Context, responses: list[bytes]) -> None:
    for response in responses:
        call.stalled_at = monotonic() + PATIENCE_SECONDS + len(response) / SLOWEST_BYTES_PER_SECOND
        if call.heartbeat:  # gRPC takes one write at a time.
            await call.heartbeat
        await context.write(response)


async def _send_heartbeats(call: Call, context: Context) -> None:
    with suppress(grpc.aio.BaseError):  # The client has gone.
        while True:
            await asyncio.sleep(protocol.HEARTBEAT_SECONDS)
            if call.reading:
                call.heartbeat = asyncio.create_task(context.write(b""))
                await call.heartbeat
                call.heartbeat = None


async def _linger(context: Context) -> None:
    """Let the client read an error first: a write that fails makes gRPC drop what is unread."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_LINGER_SECONDS):
            while isinstance(await context.read(), bytes):
                pass


def _set_status(context: Context, call: Call, refusal: Refusal) -> StatusCode:
    refusal.__traceback__ = None  # Its frames hold the call, and the call may hold it.
    trailers: list[tuple[str, str | bytes]] = []
    if refusal.reason:
        record_refusal(refusal.reason, call.peer, str(refusal), call.caller)
        trailers.append((protocol.REASON_TRAILER, refusal.reason))
    if refusal.error:
        status = status_pb2.Status(code=refusal.code.value[0], message=str(refusal))
        status.details.add().Pack(write_error(refusal.error))
        trailers.append(("grpc-status-details-bin", status.SerializeToString()))
    context.set_trailing_metadata(tuple(trailers))
    context.set_code(refusal.code)
    context.set_details(str(refusal))
    return refusal.code
