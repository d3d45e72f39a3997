"""The messages that our clients send, and the responses that they read."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from google.protobuf.message import Message

from advantaged.model import InvalidRolloutError, Rollout
from advantaged.model.arrays import Array
from advantaged.model.batch import Batch, Estimate
from advantaged.v1 import advantage_pb2 as pb
from advantaged.wire.estimators import write_estimator
from advantaged.wire.frames import Decoder, Fields, Plan
from advantaged.wire.inputs import write_inputs
from advantaged.wire.results import plan_estimate, read_error
from advantaged.wire.revisions import new_field, too_old
from advantaged.wire.tensors import TensorWriter


def batch_request(batch: Batch, revision: int, piece: tuple[int, int] | None = None) -> bytes:
    """For revision 1 the batch is a plain rollout, and anything new raises ServerTooOldError."""
    tensors, new = TensorWriter(), revision > 1
    place = ("strict_rollout" if batch.inputs is Rollout else "responses") if new else "rollout"
    request = tensors.frame(
        pb.ComputeStreamRequest,
        (place, write_inputs(batch, tensors, sparse=new)),
        ("estimator", write_estimator(batch, tensors)),
        ("compact", True),
        ("piece", tensors.write(np.array(piece)) if piece and new else None),
    )
    if not new:
        _require_old_batch(request)
    return request


def start_request(first_chunk: Batch, lookahead: int | None, resume: bytes, revision: int) -> bytes:
    """`resume` is that of the latest reply that had one, or empty."""
    tensors = TensorWriter()
    start = {
        "estimator": write_estimator(first_chunk, tensors),
        "batch_shape": (first_chunk.trajectories,),
        "lookahead": lookahead,
        "compact": True,
    }
    # Protobuf merges messages that are concatenated.
    request = tensors.frame(
        pb.ContinueRolloutRequest, ("start", Fields(start.items())), then=resume
    )
    if revision == 1:
        _require_old_continuing(request)
    return request


def chunk_request(chunk: Batch, revision: int) -> bytes:
    tensors, new = TensorWriter(), revision > 1
    inputs = write_inputs(chunk, tensors, sparse=new)
    request = tensors.frame(pb.ContinueRolloutRequest, ("strict_chunk" if new else "chunk", inputs))
    if not new:
        _require_old_continuing(request)
    return request


def flush_request(last_values: Array | None) -> bytes:
    tensors = TensorWriter()
    flush = Fields([] if last_values is None else [("last_values", tensors.write(last_values))])
    return tensors.frame(pb.ContinueRolloutRequest, ("flush", flush))


def sequence_request(requests: list[bytes]) -> bytes:
    tensors = TensorWriter()
    parts = tuple([tensors.write(np.frombuffer(request, np.uint8)) for request in requests])
    return tensors.frame(pb.ContinueRolloutRequest, ("sequence", Fields([("requests", parts)])))


def _plan_nothing_new(request: Message) -> Plan[None]:
    if field := new_field(request):
        raise too_old(field)
    return lambda _: None


_require_old_batch = Decoder(pb.ComputeStreamRequest, _plan_nothing_new)
_require_old_continuing = Decoder(pb.ContinueRolloutRequest, _plan_nothing_new)


class Reply(NamedTuple):
    """One response of a continuing rollout."""

    estimates: list[Estimate]
    acknowledged: int
    resume: bytes
    """With estimates: what `start_request` needs to go on after them."""
    error: InvalidRolloutError | None


def _plan_batch_response(response: pb.ComputeStreamResponse) -> Plan[Estimate]:
    if response.HasField("error"):
        raise read_error(response.error)
    return plan_estimate(response.result)


@lru_cache(1024)
def _plan_result(description: bytes) -> Plan[Estimate]:
    """Replies differ in where they resume, but their results are described alike."""
    return plan_estimate(pb.Result.FromString(description))


def _plan_reply(response: pb.ContinueRolloutResponse) -> Plan[Reply]:
    if response.HasField("error"):
        return lambda _: Reply([], 0, b"", read_error(response.error))
    plans = [_plan_result(result.SerializeToString()) for result in response.results]
    start = pb.Start(resume_state=response.resume_state, resume_schedule=response.resume_schedule)
    resume = pb.ContinueRolloutRequest(start=start).SerializeToString() if plans else b""
    acknowledged = response.acknowledged
    return lambda payload: Reply([read(payload) for read in plans], acknowledged, resume, None)


read_batch_response = Decoder(pb.ComputeStreamResponse, _plan_batch_response)
read_reply = Decoder(pb.ContinueRolloutResponse, _plan_reply)
