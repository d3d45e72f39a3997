"""The protocol as a client built from the schema alone sees it."""

import grpc
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from advantaged import engine
from advantaged.model import GAE, TD, InvalidRolloutError, Rollout
from advantaged.model.checks import check
from advantaged.v1 import advantage_pb2 as pb
from advantaged.wire.frames import Decoder, Payload
from advantaged.wire.outgoing import batch_request, read_batch_response
from tests.support import raw
from tests.support.problems import plain_rollout, problems, rows
from tests.support.reference import assert_same

ROLLOUT = plain_rollout(6, 2, ends=0.2)


@given(problems())
def test_the_thin_serializer_and_generated_code_read_each_other(stub, problem):
    batch, layout = check(*problem)
    request = pb.ComputeStreamRequest.FromString(batch_request(batch))
    [response] = stub.ComputeStream(iter([request]))
    estimate = read_batch_response(response.SerializeToString())
    result = estimate.result(layout, batch.per_step.get("values"))
    assert_same(result, engine.compute(*problem), 0)


@given(
    st.lists(
        st.one_of(
            st.binary(max_size=6),
            st.binary(max_size=200).map(
                lambda data: pb.ComputeRequest(payload=data, normalize=True).SerializeToString()
            ),
            st.just(b"\x0a"),
        ),
        max_size=3,
    )
)
def test_the_thin_parser_agrees_with_generated_code_on_any_bytes(parts):
    data = b"".join(parts)
    decode = Decoder(pb.ComputeRequest, lambda message: lambda payload: (message, payload))
    try:
        expected = pb.ComputeRequest.FromString(data)
    except Exception:
        with pytest.raises(InvalidRolloutError):
            decode(data)
    else:
        message, payload = decode(data)
        message.payload = bytes(payload)
        assert message == expected


@pytest.mark.parametrize("size", [0, 1, 125, 126, 1 << 14, 1 << 21])
def test_a_payload_of_any_length_is_framed(size):
    payload, array = Payload(), np.arange(size, dtype=np.uint8)
    offset = payload.add(array)
    assert (
        pb.ComputeRequest.FromString(payload.frame(pb.ComputeRequest)).payload[offset:]
        == array.tobytes()
    )


def test_plain_numbers_are_answered_in_kind(stub):
    numbers = {"rewards": [2, 1, -0.5], "values": [0, 0, 0], "last_values": [0]}
    rollout = {name: {"numbers": value} for name, value in numbers.items()}
    request = pb.ComputeRequest(rollout=rollout, estimator={"gae": {"gamma": 0.9, "lam": 0.95}})
    assert stub.Compute(request).result.advantages.numbers[0] == pytest.approx(2.4895, abs=1e-4)


def test_half_precision_is_widened(stub):
    request = raw.request(Rollout(rewards=np.float16([1.5]), values=[0], last_values=0), TD())
    request.rollout.values.CopyFrom(pb.Tensor(dtype=pb.DTYPE_BFLOAT16, shape=[1], data=b"\x80\x3f"))
    assert raw.Result(stub.Compute(request).result).advantages.tolist() == [0.5]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": {"dtype": 1, "shape": [6, 2], "data": b"abc"}}, "rewards has 3 bytes.*48"),
        ({"rewards": {"dtype": 1, "shape": [2**32 - 1] * 16, "data": b"a"}}, "rewards has 1 bytes"),
        ({"rewards": {"dtype": 1, "shape": [1] * 99}}, "rewards has 99 axes"),
        ({"rewards": {"dtype": 77, "shape": [1], "data": b"a"}}, "rewards has dtype 77"),
        ({"rewards": {"shape": [1], "data": b"abcd"}}, "rewards has dtype 0"),
        ({"rewards": {"dtype": 1, "shape": [1], "payload_offset": 9}}, "rewards has 0 bytes"),
        ({"rewards": {"shape": [6, 2], "numbers": [1]}}, "rewards has 1 numbers"),
        ({"rewards": {"dtype": 7, "numbers": [1], "data": b"a"}}, "rewards has more than one"),
        ({"rewards": {"dtype": 8, "shape": [8], "data": b"a"}}, "for flags only"),
        ({"mask": {"dtype": 7, "shape": [6, 2], "data": b"\1" * 11 + b"\2"}}, r"mask\[5, 1\] is 2"),
        ({"autoreset": 9}, "autoreset is 9"),
        ({"time_axis": 5}, "time_axis is 5"),
        ({"lengths": {"numbers": [12]}}, "lengths and rewards must be vectors"),
        ({"group_names": ["a"]}, "group_names has 1 names for 2"),
        ({"sparse_final_values": {"numbers": [1]}}, "truncated is missing"),
    ],
)
def test_a_malformed_rollout_is_refused_by_name(stub, changes, message):
    request = raw.request(ROLLOUT, GAE())
    for name in changes:
        request.rollout.ClearField(name)
    request.rollout.MergeFrom(pb.Rollout(**changes))
    with pytest.raises(grpc.RpcError, match=message) as caught:
        stub.Compute(request)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_bytes_that_are_no_message_cost_one_reply(server):
    good = raw.request(ROLLOUT, GAE(), pb.ComputeStreamRequest).SerializeToString()
    with server.channel() as channel:
        call = channel.stream_stream("/advantaged.v1.AdvantageService/ComputeStream")
        replies = [pb.ComputeStreamResponse.FromString(x) for x in call(iter([b"\xff", b"", good]))]
    assert [reply.error.field for reply in replies] == ["message", "estimator", ""]


def test_an_empty_shape_cannot_claim_many_trajectories(stub):
    rollout = {"rewards": {"dtype": 1, "shape": [0, 2**31]}, "last_values": {"numbers": [0]}}
    with pytest.raises(grpc.RpcError, match="max_request_steps") as caught:
        stub.Compute(pb.ComputeRequest(rollout=rollout, estimator={"monte_carlo": {}}))
    assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def chunk(rollout, start, stop):
    return pb.ContinueRolloutRequest(chunk=raw.rollout_message(rows(rollout, start, stop)))


def start(**fields):
    return pb.ContinueRolloutRequest(start={"estimator": {"td": {}}, "batch_shape": [2]} | fields)


def test_a_raw_client_resumes_a_continuing_rollout(stub):
    rollout = plain_rollout(6, 2, ends=0)
    rollout.terminated[1, 0] = True
    rollout.autoreset, rollout.starts_with_reset = "next_step", False
    first = stub.ContinueRollout(iter([start(), chunk(rollout, 0, 2), chunk(rollout, 2, 6)]))
    answer = next(response for response in first if response.results)
    with pytest.raises(grpc.RpcError, match="1 chunks unanswered"):
        next(first)
    flush = pb.ContinueRolloutRequest(flush={})
    requests = [start(resume_state=answer.resume_state), chunk(rollout, 2, 6), flush]
    [*_, last] = stub.ContinueRollout(iter(requests))
    joined = np.concatenate([raw.array(r.results[0].advantages) for r in (answer, last)])
    np.testing.assert_array_equal(joined, engine.compute(rollout, TD()).advantages)


def sequence(*requests):
    parts = [raw.tensor(np.frombuffer(r.SerializeToString(), np.uint8)) for r in requests]
    return pb.ContinueRolloutRequest(sequence={"requests": parts})


FLUSH = pb.ContinueRolloutRequest(flush={})


def test_a_sequence_is_its_requests_in_one_message(stub):
    together = sequence(start(), chunk(ROLLOUT, 0, 2), chunk(ROLLOUT, 2, 6), FLUSH)
    [response] = stub.ContinueRollout(iter([together]))
    assert response.acknowledged == 4
    joined = np.concatenate([raw.array(result.advantages) for result in response.results])
    np.testing.assert_array_equal(joined, engine.compute(ROLLOUT, TD()).advantages)


@pytest.mark.parametrize(
    ("requests", "field"),
    [
        ([sequence()], "sequence"),
        ([sequence(sequence(start()))], "start"),
        ([sequence(start(), FLUSH, chunk(ROLLOUT, 0, 2))], "start"),
        ([chunk(ROLLOUT, 0, 2)], "start"),
        ([start(), start()], "start"),
        ([start(resume_state=b"x")], "resume_state"),
        ([start(estimator={"rloo": {}})], "estimator"),
        ([start(batch_shape=[3]), chunk(ROLLOUT, 0, 2)], "rewards"),
    ],
)
def test_a_bad_request_ends_a_continuing_rollout(stub, requests, field):
    responses = []
    with pytest.raises(grpc.RpcError) as caught:
        for response in stub.ContinueRollout(iter(requests)):
            responses.append(response)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert responses[-1].error.field == field
