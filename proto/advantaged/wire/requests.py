"""The messages that our clients send, and the responses that they read."""

from advantaged.model.arrays import Array
from advantaged.model.batch import Batch, Estimate
from advantaged.v1 import advantage_pb2 as pb
from advantaged.wire.estimators import write_estimator
from advantaged.wire.frames import parse
from advantaged.wire.results import read_error, read_estimate
from advantaged.wire.rollouts import write_batch
from advantaged.wire.tensors import TensorReader, TensorWriter


def batch_request(batch: Batch) -> bytes:
    request, tensors = pb.ComputeStreamRequest(compact=True), TensorWriter()
    write_batch(request.rollout, batch, tensors)
    write_estimator(request.estimator, batch.estimator, tensors)
    return tensors.frame(request.SerializeToString())


def read_batch_response(data: bytes) -> Estimate:
    response, payload = parse(pb.ComputeStreamResponse, data)
    if response.HasField("error"):
        raise read_error(response.error)
    return read_estimate(response.result, TensorReader(payload))


def start_request(first_chunk: Batch, lookahead: int | None) -> bytes:
    start = pb.Start(batch_shape=[first_chunk.trajectories], lookahead=lookahead, compact=True)
    tensors = TensorWriter()
    write_estimator(start.estimator, first_chunk.estimator, tensors)
    return tensors.frame(pb.ContinueRolloutRequest(start=start).SerializeToString())


def resuming(start: bytes, resume_state: bytes) -> bytes:
    """A start request with `resume_state` set. Protobuf merges messages that are concatenated."""
    addition = pb.ContinueRolloutRequest(start=pb.Start(resume_state=resume_state))
    return start + addition.SerializeToString()


def chunk_request(chunk: Batch) -> bytes:
    request, tensors = pb.ContinueRolloutRequest(), TensorWriter()
    write_batch(request.chunk, chunk, tensors)
    return tensors.frame(request.SerializeToString())


def flush_request(last_values: Array | None) -> bytes:
    request, tensors = pb.ContinueRolloutRequest(flush=pb.Flush()), TensorWriter()
    if last_values is not None:
        tensors.write(request.flush.last_values, last_values)
    return tensors.frame(request.SerializeToString())


def read_chunk_response(data: bytes) -> tuple[list[Estimate], bool, bytes]:
    """The results, whether a request is acknowledged, and the state to resume from."""
    response, payload = parse(pb.ContinueRolloutResponse, data)
    if response.HasField("error"):
        raise read_error(response.error)
    tensors = TensorReader(payload)
    estimates = [read_estimate(result, tensors) for result in response.results]
    return estimates, response.acknowledged, response.resume_state
