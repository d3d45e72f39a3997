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
from tests.support.reference import reference
from tests.support.responses import as_rollout

CASES = json.loads(Path(__file__).with_name("cases.json").read_text().replace('"NaN"', "NaN"))
GOOD = [pytest.param(c, id=c["name"]) for c in CASES if "refusal_names" not in c]
BAD = [pytest.param(c, id=c["name"]) for c in CASES if "refusal_names" in c]


def batch(case):
    if case["constructor"] == "from_responses":
        return case["arguments"]
    make = {"Rollout": Rollout, "from_next_values": Rollout.from_next_values}[case["constructor"]]
    return make(**case["arguments"])


def estimator(case):
    return getattr(model, case["estimator"])(**case["settings"])


def compute(api, case):
    return api.compute(as_rollout(batch(case)), estimator(case), normalize=case["normalize"])


def request(case, kind):
    """Its settings bypass the estimator's own checks."""
    message = raw.request(batch(case), getattr(model, case["estimator"])(), kind)
    message.estimator.CopyFrom(raw.estimator_message(case["estimator"], case["settings"]))
    return message


def assert_expected(result, case):
    np.testing.assert_allclose(result.advantages, case["advantages"], rtol=1e-8, atol=1e-15)
    np.testing.assert_allclose(result.returns, case["returns"], rtol=1e-8)
    if "mask" in case:
        np.testing.assert_array_equal(result.mask, case["mask"])


@pytest.mark.parametrize("case", GOOD)
def test_right_numbers(api, case):
    assert_expected(compute(api, case), case)


@pytest.mark.parametrize("case", GOOD)
def test_right_numbers_for_a_raw_stub(stub, case):
    assert_expected(raw.compute(stub, batch(case), estimator(case), case["normalize"]), case)


@pytest.mark.parametrize("case", GOOD)
def test_right_numbers_from_the_reference(case):
    assert_expected(reference(batch(case), estimator(case), case["normalize"]), case)


@pytest.mark.parametrize("case", BAD)
def test_refusal_names_the_field(api, case):
    with pytest.raises(InvalidRolloutError, match=case["refusal_names"]):
        compute(api, case)


@pytest.mark.parametrize("case", BAD)
def test_the_server_refuses_by_itself(stub, case):
    with pytest.raises(grpc.RpcError) as caught:
        stub.Compute(request(case, pb.ComputeRequest))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert case["refusal_names"] in caught.value.details()

    requests = [request(c, pb.ComputeStreamRequest) for c in (case, CASES[0])]
    refusal, answer = stub.ComputeStream(iter(requests))
    assert caught.value.details().startswith(refusal.error.field or "a field")
    assert case["refusal_names"] in refusal.error.field + refusal.error.problem
    assert_expected(raw.Result(answer.result), CASES[0])
