"""Requests that share a message, or are pieces of a call, are treated as the calls would be."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from advantaged.client import GAE, GRPO, Client, NonFiniteError, Rollout
from advantaged.v1 import advantage_pb2 as pb
from tests.support import raw
from tests.support.problems import KINDS, plain_rollout, random_estimator, random_rollout
from tests.support.training import top


@settings(max_examples=80)
@given(
    st.sampled_from(KINDS),
    st.sampled_from([(1, 3), (4, 30), (7, 1), (33, 8)]),
    st.sampled_from(["same_step", "next_step"]),
    st.integers(0, 2**32),
)
def test_requests_that_are_alike_get_the_bytes_that_they_get_alone(stub, kind, shape, mode, seed):
    rng = np.random.default_rng(seed)
    estimator = random_estimator(rng, kind, (1, 1))
    estimator = replace(estimator, **dict.fromkeys(estimator.arrays, 0.9))
    base = random_rollout(rng, estimator, shape[0], shape[1:], 0, mode)
    rewards = [base.rewards * base.rewards.dtype.type(factor) for factor in rng.random(9)]
    if rng.random() < 0.3:
        rewards[4][:] = np.nan
    assert_same_bytes_together(stub, [replace(base, rewards=each) for each in rewards], estimator)


@pytest.mark.parametrize("shape", [(128, 8), (2048, 1), (5, 200), (256, 64)])
def test_so_do_more_than_one_pass_can_take(stub, shape):
    assert_same_bytes_together(stub, [plain_rollout(*shape, seed) for seed in range(20)], GAE())


def assert_same_bytes_together(stub, rollouts, estimator):
    requests = [raw.request(each, estimator, pb.ComputeStreamRequest) for each in rollouts]
    together = pb.ComputeStreamRequest(requests=[each.SerializeToString() for each in requests])
    [shared, *alone] = stub.ComputeStream(iter([together, *requests]))
    assert [*map(pb.ComputeStreamResponse.FromString, shared.responses)] == alone


@pytest.mark.parametrize("bad_columns", [slice(None), slice(0, 1), slice(-1, None)])
def test_a_refused_call_in_pieces_counts_once_and_adds_no_steps(server, request, bad_columns):
    good, bad = plain_rollout(512, 2048), plain_rollout(512, 2048)
    bad.rewards[5, bad_columns] = np.nan
    run = f"pieces-{request.node.callspec.id}"
    with Client(server.address, run=run, actor="one") as client:
        with pytest.raises(NonFiniteError):
            client.compute(bad, GAE())
        client.compute(good, GAE())
    figures = top(server)[run]
    assert (figures["steps"], figures["refusals"]) == (good.rewards.size, {"one": 1})


def test_a_nan_that_the_client_sums_into_a_score_still_names_its_actor(server):
    rollout = Rollout(rewards=[[1.0, 0], [0, np.inf]], groups=[0, 0])
    with Client(server.address, run="summed", actor="one") as client:
        with pytest.raises(NonFiniteError, match=r"rewards\[1, 1\] is inf"):
            client.compute(rollout, GRPO())
        assert top(server)["summed"]["refusals"] == {"one": 1}
