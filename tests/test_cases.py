"""Small worked inputs, one for each kind of fault that users of other libraries report."""

import json
from pathlib import Path

import grpc
import numpy as np
import pytest

from advantaged import model
from advantaged.model import InvalidRolloutError, Rollout
from advantaged.v1 import advantage_pb2 as pb
from tests.support import raw

CASES = json.loads(Path(__file__).with_name("cases.json").read_text().replace('"NaN"', "NaN"))
GOOD = [pytest.param(c, id=c["name"]) for c in CASES if "refusal_names" not in c]
BAD = [pytest.param(c, id=c["name"]) for c in CASES if "refusal_names" in c]


def compute(api, case):
    estimator = getattr(model, case["estimator"])(**case["settings"])
    return api.compute(Rollout(**case["rollout"]), estimator, normalize=case["normalize"])


def request(case, kind):
    return kind(
        rollout=raw.rollout_message(Rollout(**case["rollout"])),
        estimator=raw.estimator_message(case["estimator"], case["settings"]),
        normalize=case["normalize"],
    )


def assert_expected(result, case):
    np.testing.assert_allclose(result.advantages, case["advantages"], rtol=1e-8)
    np.testing.assert_allclose(result.returns, case["returns"], rtol=1e-8)


@pytest.mark.parametrize("case", GOOD)
def test_right_numbers(api, case):
    assert_expected(compute(api, case), case)


@pytest.mark.parametrize("case", GOOD)
def test_right_numbers_for_a_raw_stub(stub, case):
    assert_expected(raw.Result(stub.Compute(request(case, pb.ComputeRequest)).result), case)


@pytest.mark.parametrize("case", BAD)
def test_refusal_names_the_field(api, case):
    with pytest.raises(InvalidRolloutError, match=case["refusal_names"]) as caught:
        compute(api, case)
    assert caught.value.field == case["refusal_names"]


@pytest.mark.parametrize("case", BAD)
def test_the_server_refuses_by_itself(stub, case):
    with pytest.raises(grpc.RpcError) as caught:
        stub.Compute(request(case, pb.ComputeRequest))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert caught.value.details().startswith(case["refusal_names"])

    requests = [request(c, pb.ComputeStreamRequest) for c in (case, CASES[0])]
    refusal, answer = stub.ComputeStream(iter(requests))
    assert refusal.error.field == case["refusal_names"]
    assert_expected(raw.Result(answer.result), CASES[0])
