"""The RPCs: read a message, admit it, have its session answer, write, count."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import version
from typing import Any, TypeAlias

import grpc
from grpc import StatusCode

from advantaged.model import InvalidRolloutError, NonFiniteError, TooLargeError
from advantaged.server import metrics
from advantaged.server.admission import COPIES, WINDOW_BYTES, Admission, Call, Refusal, leaving
from advantaged.server.logs import log
from advantaged.server.metrics import MethodMetrics, record_refusal
from advantaged.server.runs.intake import INTAKE
from advantaged.server.runs.names import Caller
from advantaged.server.sessions import Answer, Batches, Chunks, OneBatch
from advantaged.server.settings import MIB, Limits
from advantaged.v1 import advantage_pb2 as pb
from advantaged.wire import protocol

Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"
Session: TypeAlias = Batches | Chunks

_INLINE_BYTES = 3 * MIB // 2  # Up to here, the work is shorter than others would notice.
_HUGE_BYTES = 8 * MIB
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
        # One message at a time on each, which bounds the working memory. There are two so that
        # a huge message does not hold up those that are merely large.
        self._large = ThreadPoolExecutor(1, "large")
        self._huge = ThreadPoolExecutor(1, "huge")
        self._info = pb.GetInfoResponse(version=version("advantaged"), **asdict(limits))
        self._headers = protocol.MessageLimits(
            limits.max_message_bytes, limits.max_request_steps, limits.max_message_bytes
        ).headers()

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
            splits = protocol.SPLITS_HEADER in headers
            call = Call(context.peer(), Caller.of(headers), may_send_large=not splits)
            session, code = kind(self._limits, tally=bool(call.caller.run)), StatusCode.CANCELLED
            try:
                refusal = await self._run(call, session, context, series)
                code = refusal.code if refusal else StatusCode.OK
            finally:
                self._admission.leave(call)
                series.handled(code).inc()
            if refusal:
                if refusal.reason:
                    record_refusal(refusal.reason, call.peer, str(refusal), call.caller)
                    context.set_trailing_metadata(((protocol.REASON_TRAILER, refusal.reason),))
                context.set_code(code)
                context.set_details(str(refusal))

        return grpc.stream_stream_rpc_method_handler(handle)

    async def _run(
        self, call: Call, session: Session, context: Context, series: MethodMetrics
    ) -> Refusal | None:
        """Serve a call to its end, and say why it ended if not by the client's choice."""
        try:
            self._admission.enter(call)
            if isinstance(session, OneBatch):
                if await self._serve_message(call, session, context, series):
                    return None
                return Refusal(StatusCode.INVALID_ARGUMENT, "no request arrived whole")
            await context.send_initial_metadata(self._headers)
            while await self._serve_message(call, session, context, series):
                pass
        except Refusal as refusal:
            return refusal.with_traceback(None)
        except asyncio.CancelledError:
            if self._admission.draining and call.reading:
                return leaving()
            raise
        except grpc.aio.BaseError:
            return Refusal(StatusCode.CANCELLED, "the client has gone")
        except Exception:
            log.exception("failed on a message from %s", call.peer)
            return Refusal(StatusCode.INTERNAL, "see the server's log", "internal")
        if isinstance(session, Chunks) and session.unanswered:
            why = f"closed with {session.unanswered} chunks unanswered; send a flush first"
            return Refusal(StatusCode.FAILED_PRECONDITION, why)
        return None

    async def _read(self, call: Call, context: Context) -> object:
        if self._admission.draining:
            raise leaving()
        call.reading = True
        if call.may_send_large:
            async with self._admission.reads.turn():
                message = await context.read()
        else:
            message = await context.read()
        call.reading = False
        return message

    async def _serve_message(
        self, call: Call, session: Session, context: Context, series: MethodMetrics
    ) -> bool:
        """Answer the next message. False if there is none."""
        message = await self._read(call, context)
        if not isinstance(message, bytes):
            return False
        read_at = time.monotonic()
        self._admission.admit(call, len(message))
        work_bytes = session.held_bytes + len(message)
        if work_bytes <= _INLINE_BYTES:
            started_at, answer, answered_at = _timed(session, message)
        else:
            thread = self._large if work_bytes <= _HUGE_BYTES else self._huge
            work = thread.submit(_timed, session, message)
            started_at, answer, answered_at = await asyncio.wrap_future(work)
        del message

        # Until the responses are taken, gRPC has copies of them, and the client can send ahead.
        waiting_bytes = COPIES * sum(map(len, answer.responses)) + WINDOW_BYTES
        self._admission.hold(call, session.held_bytes + waiting_bytes)
        metrics.steps.inc(answer.steps)
        if call.caller.run:
            INTAKE.add(call.caller, answer.tallies, len(answer.refusals))
        for error in answer.refusals:
            reason, code = _REFUSALS[type(error)]
            record_refusal(reason, call.peer, str(error), call.caller)
        for response in answer.responses:
            call.writing_since = time.monotonic()
            await context.write(response)
        call.writing_since = None
        self._admission.hold(call, session.held_bytes)
        series.request.observe(time.monotonic() - read_at)
        self._admission.report()
        series.queue.observe(started_at - read_at)
        series.compute.observe(answered_at - started_at)
        if answer.refusals and not session.survives_refusals:
            if isinstance(session, Chunks):
                await _linger(context)
            raise Refusal(code, str(error))
        return True


async def _linger(context: Context) -> None:
    """Let the client read an error first: a write that fails makes gRPC drop what is unread."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_LINGER_SECONDS):
            while isinstance(await context.read(), bytes):
                pass


def _timed(session: Session, message: bytes) -> tuple[float, Answer, float]:
    return time.monotonic(), session.answer(message), time.monotonic()
