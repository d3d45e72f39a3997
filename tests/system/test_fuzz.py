"""Mutated and malformed messages get a refusal or a finite answer, and nothing else."""

import random
from collections import Counter

import grpc
import numpy as np

from advantaged.v1 import advantage_pb2 as pb
from tests.support import raw
from tests.support.problems import BATCH_SHAPES, KINDS, STREAMING, random_estimator, random_rollout
from tests.support.responses import RESPONSE_KINDS, random_responses
from tests.support.servers import Server

INTEGERS = (0, 1, 2, 3, 7, 8, 9, 255, 65536, 2**22, 2**31 - 1)
FLOATS = (0.0, -0.0, 1.0, -1.0, 0.5, 1e-320, 3e38, 1e308, np.inf, -np.inf, np.nan)


def problem(seed, kinds):
    rng = np.random.default_rng(seed)
    batch = BATCH_SHAPES[seed % len(BATCH_SHAPES)]
    estimator = random_estimator(rng, kinds[rng.integers(len(kinds))], (5, *batch), 0)
    mode = str(rng.choice(["same_step", "next_step"]))
    return random_rollout(rng, estimator, 5, batch, 0, mode), estimator


def responses(seed):
    rng = np.random.default_rng(seed)
    estimator = random_estimator(rng, RESPONSE_KINDS[seed % len(RESPONSE_KINDS)], (4, 5))
    return random_responses(rng, estimator, (4, 5)), estimator


def compacted(request):
    """The same request with its tensors in the payload, its flags as bits and sparse rewards."""
    request.compact = True
    for batch in (request.rollout, request.strict_rollout, request.responses):
        for field, tensor in batch.ListFields():
            if not isinstance(tensor, pb.Tensor):
                continue
            array = raw.array(tensor).ravel()
            if tensor.dtype == pb.DTYPE_UINT8:
                tensor.dtype, array = pb.DTYPE_BITS, np.packbits(array, bitorder="little")
            elif field.name == "rewards" and batch is request.strict_rollout:
                tensor.positions.CopyFrom(raw.tensor(np.flatnonzero(array)))
                array = array[array != 0]
            tensor.data, tensor.payload_offset = b"", len(request.payload)
            request.payload += array.tobytes()
    return request


def mutate_field(rng, message):
    """Change one field somewhere inside, so that the message still parses."""
    present = [field for field, _ in message.ListFields()]
    # A part gets no response of its own, so the responses could not be counted.
    fields = [field for field in message.DESCRIPTOR.fields if field.name != "part"]
    field = rng.choice(present if present and rng.random() < 0.7 else [*fields, None])
    if field is None or rng.random() < 0.1:
        return field and message.ClearField(field.name)
    value = getattr(message, field.name)
    choices = {
        field.TYPE_DOUBLE: FLOATS,
        field.TYPE_BOOL: (False, True),
        field.TYPE_STRING: ("", "a", "\n" * 300),
        field.TYPE_BYTES: (b"", rng.randbytes(len(value) if field.type == field.TYPE_BYTES else 0)),
    }.get(field.type, INTEGERS)
    if field.message_type:
        if field.is_repeated:
            value = rng.choice(value) if value and rng.random() < 0.8 else value.add()
        value.SetInParent()
        return mutate_field(rng, value)
    if field.is_repeated:
        at = rng.randint(0, len(value))
        value[:] = [*value[:at], rng.choice(choices), *value[at + rng.randint(0, 1) :]]
        return None
    return setattr(message, field.name, rng.choice(choices))


def mutated(rng, kind, data):
    if rng.random() < 0.6:
        message = kind.FromString(data)
        for _ in range(rng.randint(1, 3)):
            mutate_field(rng, message)
        return message.SerializeToString()
    for _ in range(rng.randint(1, 3)):
        at = rng.randint(0, len(data))
        data = (
            data[:at]
            + rng.randbytes(rng.choice([0, 1, 1, 4]))
            + data[at + rng.choice([0, 1, 1, 4, 999]) :]
        )
    return data


def assert_finite(results, payload):
    for result in results:
        for name in ("advantages", "returns"):
            if result.HasField(name):
                assert np.isfinite(raw.array(getattr(result, name), payload)).all()


def fuzz_batches(rng, channel, count, outcomes):
    seeds = []
    for seed in range(100):
        for batch, estimator in (problem(seed, KINDS), responses(seed)):
            request = raw.request(batch, estimator, pb.ComputeStreamRequest)
            seeds += [request.SerializeToString(), compacted(request).SerializeToString()]

    def message():
        data = mutated(rng, pb.ComputeStreamRequest, rng.choice(seeds))
        if rng.random() < 0.1:
            return pb.ComputeStreamRequest(requests=[data, rng.choice(seeds)]).SerializeToString()
        return data

    call = channel.stream_stream("/advantaged.v1.AdvantageService/ComputeStream")
    for data in call(message() for _ in range(count)):
        response = pb.ComputeStreamResponse.FromString(data)
        if response.responses:
            response = pb.ComputeStreamResponse.FromString(response.responses[0])
        assert_finite([response.result], response.payload)
        assert len(response.error.problem) < 500
        outcomes[pb.Reason.Name(response.error.reason) if response.error.reason else "OK"] += 1


def fuzz_chunks(rng, channel, count, outcomes):
    conversations = []
    for rollout, estimator in (problem(seed, STREAMING) for seed in range(100)):
        request = raw.request(rollout, estimator)
        start = {"estimator": request.estimator, "batch_shape": rollout.rewards.shape[1:]}
        parts = ({"start": start}, {"strict_chunk": raw.rollout_message(rollout)}, {"flush": {}})
        conversations.append([pb.ContinueRolloutRequest(**p).SerializeToString() for p in parts])
    call = channel.stream_stream("/advantaged.v1.AdvantageService/ContinueRollout")
    for _ in range(count):
        messages = [*rng.choice(conversations)]
        if rng.random() < 0.3:
            parts = [raw.tensor(np.frombuffer(data, np.uint8)) for data in messages]
            messages = [pb.ContinueRolloutRequest(sequence={"requests": parts}).SerializeToString()]
        at = rng.randrange(len(messages))
        messages[at] = mutated(rng, pb.ContinueRolloutRequest, messages[at])
        try:
            for data in call(iter(messages)):
                response = pb.ContinueRolloutResponse.FromString(data)
                assert_finite(response.results, response.payload)
            outcomes["OK"] += 1
        except grpc.RpcError as error:
            assert error.code().name in (
                "INVALID_ARGUMENT",
                "RESOURCE_EXHAUSTED",
                "FAILED_PRECONDITION",
            )
            outcomes[error.code().name] += 1


def test_no_message_crashes_the_server_or_makes_it_allocate_much(request):
    count = 100_000 if request.config.getoption("--full") else 10_000
    rng, outcomes = random.Random(0), Counter()
    with Server() as server, server.channel() as channel:
        before = server.peak_mib()
        try:
            fuzz_batches(rng, channel, count * 8 // 10, outcomes)
            fuzz_chunks(rng, channel, count * 2 // 10, outcomes)
        finally:
            assert "Traceback" not in server.log(), server.log()[-3000:]
        print(f"\n{dict(outcomes)}; peak memory grew {server.peak_mib() - before:.0f} MiB")
        assert outcomes.total() == count
        assert min(outcomes["OK"], outcomes["REASON_INVALID"]) > count / 10
        assert server.metric("advantaged_errors_total", reason="internal") == 0
        assert server.peak_mib() - before < 50
