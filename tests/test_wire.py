"""The protocol as a client built from the schema alone sees it."""

import itertools
from operator import attrgetter

import grpc
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from advantaged import engine
from advantaged.model import GAE, GRPO, TD, Rollout
from advantaged.v1 import advantage_pb2 as pb
from tests.support import raw
from tests.support.problems import plain_rollout, problems, rows

ROLLOUT = plain_rollout(6, 2, ends=0.2)


@given(problems(), st.integers(0, 7))
def test_tensors_may_lie_anywhere_in_a_payload_and_the_answer_may_be_compact(stub, problem, gap):
    request, payload = raw.request(*problem, compact=True), b""
    rollout = request.rollout if request.HasField("rollout") else request.strict_rollout
    for _, value in rollout.ListFields():
        if isinstance(value, pb.Tensor):
            value.payload_offset = len(payload) + gap
            payload, value.data = payload + bytes(gap) + value.data, b""
    request.payload = payload
    response, expected = stub.Compute(request), engine.compute(*problem)

    def field(name, absent):
        present = response.result.HasField(name)
        return raw.array(getattr(response.result, name), response.payload) if present else absent

    advantages, mask = field("advantages", None), field("mask", 1)
    np.testing.assert_array_equal(advantages, expected.advantages)
    np.testing.assert_array_equal(mask, expected.mask)
    returns = field("returns", None)
    if returns is None:
        returns = np.where(mask, advantages + problem[0].values, 0)
    np.testing.assert_array_equal(returns, expected.returns)
    assert field("packed_moments", None)[0] == expected.moments.count


def test_fields_may_come_in_any_order_and_the_last_payload_counts(server):
    rewards = {"dtype": pb.DTYPE_FLOAT32, "shape": [1], "payload_offset": 0}
    parts = [
        pb.ComputeRequest(payload=np.float32(1).tobytes()),
        pb.ComputeRequest(rollout={"rewards": rewards, "last_values": {"numbers": [0]}}),
        pb.ComputeRequest(payload=np.float32(2).tobytes()),
        pb.ComputeRequest(estimator={"total_reward": {}}),
    ]
    with server.channel() as channel:
        call = channel.unary_unary("/advantaged.v1.AdvantageService/Compute")
        for order in itertools.permutations(parts):
            data = b"".join(part.SerializeToString() for part in order)
            result = raw.Result(pb.ComputeResponse.FromString(call(data)).result)
            assert result.returns.tobytes() == pb.ComputeRequest.FromString(data).payload


def test_one_number_is_a_vector_where_a_scalar_would_not_do(stub):
    rollout = {"rewards": {"shape": [2, 1], "numbers": [1, 2]}, "groups": {"numbers": [7]}}
    request = pb.ComputeRequest(rollout=rollout, estimator={"grpo": {"group_size": 1}})
    assert stub.Compute(request).result.returns.numbers == [3, 3]
    responses = {name: {"numbers": [2]} for name in ("scores", "groups", "tokens", "trajectories")}
    request = pb.ComputeRequest(responses=responses, estimator={"grpo": {"group_size": 1}})
    assert raw.Result(stub.Compute(request).result).returns.tolist() == [2]


def test_a_tensor_that_is_mostly_0_may_list_its_positions(stub):
    rewards = {"shape": [4], "numbers": [1, 8], "positions": {"numbers": [0, 3]}}
    rollout = {"rewards": rewards, "last_values": {"numbers": [0]}}
    request = pb.ComputeRequest(
        payload=bytes(4), strict_rollout=rollout, estimator={"monte_carlo": {"gamma": 0.5}}
    )
    assert raw.Result(stub.Compute(request).result).returns.tolist() == [2, 2, 4, 8]
    for positions in ([3, 0], [1, 1], [0, 4], [-1, 0], [0], [0, 0.5]):
        request.strict_rollout.rewards.positions.numbers[:] = positions
        with pytest.raises(grpc.RpcError, match="rewards") as caught:
            stub.Compute(request)
        assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_batch_that_is_spread_over_requests_may_state_its_std(stub):
    request = raw.request({"scores": [0.0, 4], "groups": [0, 0]}, GRPO("batch", eps=1))
    request.responses.batch_std = 3
    assert raw.Result(stub.Compute(request).result).advantages.tolist() == [-0.5, 0.5]


@pytest.mark.parametrize(
    "pair", list(itertools.combinations(["rollout", "strict_rollout", "responses"], 2))
)
def test_a_request_holds_one_batch(stub, pair):
    batches = dict.fromkeys(["rollout", "strict_rollout"], raw.rollout_message(ROLLOUT))
    batches["responses"] = {"scores": {"numbers": [1]}}
    request = pb.ComputeRequest(estimator={"monte_carlo": {}}, **{n: batches[n] for n in pair})
    with pytest.raises(grpc.RpcError, match=pair[1]):
        stub.Compute(request)


@pytest.mark.parametrize("lengths", [[0, 0], [2, 0]])
def test_a_group_may_be_sent_token_by_token_even_if_it_has_none(stub, lengths):
    tensors = {"lengths": lengths, "token_rewards": np.ones(sum(lengths)), "scores": [1.0, 5]}
    responses = {name: raw.tensor(value) for name, value in tensors.items()}
    request = pb.ComputeRequest(
        responses=responses | {"group_names": ["p", "p"]}, estimator={"rloo": {}}
    )
    result = raw.Result(stub.Compute(request).result)
    assert result.advantages.tolist() == [-2] * sum(lengths)
    assert result.groups.mean.tolist() == [3 + sum(lengths) / 2] * 2


UNKNOWN_FIELD = b"\xf8\x06\x01"  # Number 111, with the value 1.


@pytest.mark.parametrize("path", ["", "rollout", "rollout.values", "estimator", "estimator.gae"])
def test_a_field_that_the_server_does_not_know_is_refused(stub, path):
    good, bad = (raw.request(ROLLOUT, GAE(), pb.ComputeStreamRequest) for _ in range(2))
    (attrgetter(path)(bad) if path else bad).MergeFromString(UNKNOWN_FIELD)
    before, refusal, after = stub.ComputeStream(iter([good, bad, good]))
    assert refusal.error.reason == pb.REASON_INVALID and "know" in refusal.error.problem
    assert before.HasField("result") and before == after


@pytest.mark.parametrize(
    ("position", "path"), [(0, "start"), (0, "start.estimator.td"), (1, "chunk"), (2, "flush")]
)
def test_so_it_is_in_a_continuing_rollout(stub, position, path):
    requests = [start(), chunk(ROLLOUT, 0, 6), pb.ContinueRolloutRequest(flush={})]
    attrgetter(path)(requests[position]).MergeFromString(UNKNOWN_FIELD)
    with pytest.raises(grpc.RpcError, match="know") as caught:
        list(stub.ContinueRollout(iter(requests)))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lengths": [2, 2]}, "lengths|values"),
        ({"lengths": [4, -1]}, "lengths"),
        ({"lengths": [1.5, 1.5]}, "lengths"),
        ({"tokens": [1, 1]}, "tokens"),
        ({"tokens": [1, -1, 1]}, "tokens"),
        ({"trained_tokens": [1, 2, 1]}, "trained_tokens"),
        ({"scores": [1, 2, 3]}, "scores|lengths"),
        ({"scores": [1, np.inf]}, r"scores\[1\] is inf"),
        ({"values": [0, np.nan, 0]}, r"values\[0, 1\] is nan"),
        ({"token_rewards": [0, 0, np.nan]}, r"token_rewards\[1, 0\] is nan"),
        ({"last_values": [1, 2]}, "last_values .*truncated"),
    ],
)
def test_malformed_responses_are_refused_by_name(stub, changes, message):
    fields = {"lengths": [2, 1], "scores": [1, 2], "values": [0, 0, 0]} | changes
    responses = {name: {"numbers": numbers} for name, numbers in fields.items()}
    with pytest.raises(grpc.RpcError, match=message) as caught:
        stub.Compute(pb.ComputeRequest(responses=responses, estimator={"gae": {}}))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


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
    return raw.chunk_request(rows(rollout, start, stop))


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
