"""The messages that our clients send, and the responses that they read."""

import numpy as np

from advantaged.model.arrays import Array
from advantaged.model.batch import Batch, Estimate
from advantaged.v1 import advantage_pb2 as pb
from advantaged.wire.estimators import write_estimator
from advantaged.wire.frames import Decoder, Fields, Plan
from advantaged.wire.results import plan_estimate, read_error
from advantaged.wire.rollouts import write_batch
from advantaged.wire.tensors import TensorWriter


def batch_request(batch: Batch) -> bytes:
    tensors = TensorWriter()
    return tensors.frame(
        pb.ComputeStreamRequest,
        ("rollout", write_batch(batch, tensors)),
        ("estimator", write_estimator(batch.estimator, tensors)),
        ("compact", True),
    )


def start_request(first_chunk: Batch, lookahead: int | None) -> bytes:
    tensors = TensorWriter()
    start = {
        "estimator": write_estimator(first_chunk.estimator, tensors),
        "batch_shape": (first_chunk.trajectories,),
        "lookahead": lookahead,
        "compact": True,
    }
    return tensors.frame(pb.ContinueRolloutRequest, ("start", Fields(start.items())))


def resuming(start: bytes, resume_state: bytes) -> bytes:
    """A start request with `resume_state` set. Protobuf merges messages that are concatenated."""
    addition = pb.ContinueRolloutRequest(start=pb.Start(resume_state=resume_state))
    return start + addition.SerializeToString()


def chunk_request(chunk: Batch) -> bytes:
    tensors = TensorWriter()
    return tensors.frame(pb.ContinueRolloutRequest, ("chunk", write_batch(chunk, tensors)))


def flush_request(last_values: Array | None) -> bytes:
    tensors = TensorWriter()
    flush = Fields([] if last_values is None else [("last_values", tensors.write(last_values))])
    return tensors.frame(pb.ContinueRolloutRequest, ("flush", flush))


def sequence_request(requests: list[bytes]) -> bytes:
    tensors = TensorWriter()
    parts = tuple(tensors.write(np.frombuffer(request, np.uint8)) for request in requests)
    return tensors.frame(pb.ContinueRolloutRequest, ("sequence", Fields([("requests", parts)])))


def _plan_batch_response(response: pb.ComputeStreamResponse) -> Plan[Estimate]:
    if response.HasField("error"):
        raise read_error(response.error)
    return plan_estimate(response.result)


def _plan_chunk_response(
    response: pb.ContinueRolloutResponse,
) -> Plan[tuple[list[Estimate], int, bytes]]:
    """The results, how many requests are acknowledged, and the state to resume from."""
    if response.HasField("error"):
        raise read_error(response.error)
    plans = [plan_estimate(result) for result in response.results]
    acknowledged, resume_state = response.acknowledged, response.resume_state
    return lambda payload: ([read(payload) for read in plans], acknowledged, resume_state)


read_batch_response = Decoder(pb.ComputeStreamResponse, _plan_batch_response)
read_chunk_response = Decoder(pb.ContinueRolloutResponse, _plan_chunk_response)
