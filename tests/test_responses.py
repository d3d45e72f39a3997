"""Worked batches of responses, and the messages for those that are ambiguous."""

import numpy as np
import pytest

from advantaged.model import (
    GAE,
    GDPO,
    GRPO,
    RLOO,
    InvalidRolloutError,
    MonteCarlo,
    Result,
    Retrace,
    Rollout,
    VTrace,
)
from tests.support.reference import assert_same, reference

nan, inf = np.nan, np.inf
MASK = np.array([[0, 1, 0, 1, 0], [0, 0, 0, 0, 0], [1, 1, 1, 1, 1], [1, 1, 0, 0, 0]])
GOOD = {"mask": MASK, "scores": [1.0, 2, 3, 4], "values": MASK * 0.5, "groups": ["p"] * 4}


def compute(api, estimator, **arguments):
    return api.compute(Rollout.from_responses(**arguments), estimator)


def test_a_score_lands_on_the_last_valid_token(api):
    penalties = np.where(MASK, -1.0, nan)
    result = compute(
        api, MonteCarlo(0.5), mask=MASK, scores=[9, nan, 1, 3], token_rewards=penalties
    )
    assert result.returns[:3].tolist() == [[0, 3, 0, 8, 0], [0] * 5, [-1.875, -1.75, -1.5, -1, 0]]


@pytest.mark.parametrize(
    ("score", "expected"), [(8, [-3, 0, -1, 0]), (nan, [-5 / 3, 0, 1 / 3, 4 / 3])]
)
def test_an_empty_response_is_in_its_group_if_it_has_a_score(api, score, expected):
    result = compute(api, GRPO(scale=False, group_size=4), **GOOD | {"scores": [1, score, 3, 4]})
    np.testing.assert_allclose(result.advantages[:, 1], expected)


def test_a_reward_function_may_return_none(api):
    scores = [[1, None], [None, None], [0, 4]]
    result = compute(api, RLOO(), scores=scores, weights=[2, 1], groups=[0] * 3, skip_nan=True)
    assert result.advantages.tolist() == [-2, 0, 2]
    assert result.mask.tolist() == [True, False, True]
    assert (result.groups.size.tolist(), result.groups.mean.tolist()) == ([3] * 3, [3] * 3)


def test_a_score_on_a_masked_token_works_as_a_row_sum(api):
    token_scores = np.zeros(MASK.shape)
    token_scores[0, 4] = 6
    with pytest.raises(
        InvalidRolloutError, match=r"token_rewards\[0, 4\] .* masked token.* scores"
    ):
        Rollout.from_responses(mask=MASK, token_rewards=token_scores)
    result = compute(api, MonteCarlo(0.5), mask=MASK, scores=token_scores.sum(axis=1))
    assert result.returns[0].tolist() == [0, 3, 0, 6, 0]


def test_the_length_baseline_counts_tokens_that_are_not_trained_on_and_never_turns(api):
    mask, loss_mask = [[1, 1, 1], [1, 0, 0]], [[1, 0, 0], [1, 0, 0]]
    arguments = {"mask": mask, "loss_mask": loss_mask, "turns": "mask", "groups": [0, 0]}
    result = compute(api, GRPO(scale=False, baseline="length"), scores=[1.0, 0], **arguments)
    assert result.advantages.tolist() == [[0.25, 0, 0], [-0.75, 0, 0]]


def test_batches_of_different_widths_share_groups(api):
    parts = [
        {"mask": [[1, 1, 0], [1, 0, 0]], "scores": [0.0, 8], "trajectories": ["a", "a"]},
        {"mask": [[1]], "scores": [2.0], "trajectories": ["b"]},
    ]
    rollouts = [Rollout.from_responses(**p, groups=["p"] * len(p["mask"])) for p in parts]
    results = api.compute_episodes(rollouts, RLOO())
    assert [r.advantages.tolist() for r in results] == [[[6, 6, 0], [6, 0, 0]], [[-6]]]


def test_a_stream_takes_plain_responses(client):
    arguments = GOOD | {"groups": None}
    with client.stream(GAE(), batch_shape=(4,)) as stream:
        results = stream.push(Rollout.from_responses(**arguments)) + stream.flush()
    assert_same(Result.concat(results), reference(arguments, GAE()))


def changed(array, index, value):
    array = np.array(array, float)
    array[index] = value
    return array


TWO_FUNCTIONS = np.ones((4, 2))
CUT = {"truncated": [0, 0, 1, 0]}
JOINED = {"trajectories": [5, 6, 7, 5], "scores": [4.0, 2, 3, 4]}


@pytest.mark.parametrize(
    ("changes", "estimator", "message"),
    [
        ({"scores": None}, GAE(), "scores is missing.*token_rewards"),
        ({"scores": [1, 2]}, GAE(), r"scores has shape \[2\]"),
        ({"scores": np.ones((4, 2, 1))}, GAE(), r"scores has shape \[4, 2, 1\]"),
        ({"scores": [1, inf, 3, 4]}, GRPO(), r"scores\[1\] is inf"),
        ({"scores": [1, 2, -inf, 4], "skip_nan": True}, GRPO(), r"scores\[2\] is -inf"),
        ({"scores": changed(TWO_FUNCTIONS, (3, 1), inf)}, GDPO(), r"scores\[3, 1\] is inf"),
        ({"scores": changed(TWO_FUNCTIONS, (3, 1), nan)}, GAE(), r"scores\[3, 1\] .*skip_nan"),
        ({"scores": [1, 2, None, 4]}, GRPO(), r"scores\[2\] .*skip_nan"),
        ({"scores": TWO_FUNCTIONS, "weights": [1, 2, 3]}, GRPO(), "weights has .*3.* 2"),
        ({"scores": TWO_FUNCTIONS, "weights": [1, nan]}, GRPO(), r"weights\[1\] is nan"),
        ({"scores": None, "token_rewards": MASK, "weights": [2]}, GAE(), "weights .*scores"),
        (JOINED | {"scores": [0.5, 2, 3, 4]}, GAE(), r"scores\[0\] .*trajector"),
        (
            JOINED | {"scores": changed(TWO_FUNCTIONS, (0, 1), 7)},
            GRPO(),
            r"scores\[0, 1\] .*trajector",
        ),
        (JOINED | {"groups": ["q", "p", "p", "p"]}, GRPO(), r"groups\[0\] .*trajector"),
        ({"trajectories": [0, 1]}, GAE(), r"trajectories has shape \[2\]"),
        ({"groups": [0, 1]}, GRPO(), r"groups has shape \[2\]"),
        ({"groups": None}, GRPO(), "groups is missing"),
        (CUT, GAE(), r"last_values\[2\] is missing"),
        (CUT | {"last_values": [0, 0, nan, 0]}, GAE(), r"last_values\[2\] is nan"),
        ({"last_values": np.zeros(4)}, GAE(), "last_values .*truncated"),
        ({"truncated": MASK}, GAE(), r"truncated has shape \[4, 5\]"),
        ({"values": changed(MASK, (0, 3), nan)}, GAE(), r"values\[0, 3\] is nan"),
        ({"values": np.ones((4, 6))}, GAE(), r"values has shape \[4, 6\]"),
        ({"values": None}, GAE(), "values is missing"),
        ({"loss_mask": np.ones(4)}, GAE(), r"loss_mask has shape \[4\]"),
        ({"turns": "tokens"}, GAE(), "turns .*mask"),
        ({"turns": np.ones(4)}, GAE(), r"turns has shape \[4\]"),
        ({"token_rewards": np.ones((4, 5))}, GAE(), r"token_rewards\[0, 0\] is 1.0 on a masked"),
        ({"token_rewards": np.full((4, 5), nan)}, GAE(), r"token_rewards\[0, 1\] is nan"),
        ({"token_rewards": MASK}, GDPO(), "token_rewards .*GDPO"),
        (
            {"mask": None, "values": None, "token_rewards": np.ones(4)},
            GRPO(),
            "token_rewards .*mask",
        ),
        ({"mask": None, "values": None, "turns": "mask"}, GRPO(), "turns .*mask"),
        ({"mask": MASK[0]}, GAE(), r"mask has shape \[5\]"),
        ({}, GAE(lam=np.ones((5, 1))), r"lam has shape \[5, 1\]"),
        ({}, VTrace(), "VTrace"),
        ({}, Retrace(), "Retrace"),
    ],
)
def test_a_refusal_names_the_argument_the_row_and_the_mend(api, changes, estimator, message):
    with pytest.raises(InvalidRolloutError, match=message) as caught:
        compute(api, estimator, **GOOD | changes)
    assert caught.value.field not in ("rewards", "terminated", "lengths", "tokens", "final_values")


def test_a_refusal_among_several_batches_names_the_batch_and_its_row(api):
    bad = GOOD | {"values": changed(MASK, (2, 4), inf)}
    with pytest.raises(InvalidRolloutError, match=r"rollout 1: values\[2, 4\] is inf"):
        api.compute_episodes([Rollout.from_responses(**each) for each in (GOOD, bad, GOOD)], GAE())


@pytest.mark.parametrize("shape", [(4, 1), (4, 2)])
def test_the_batches_of_one_call_have_the_same_reward_functions(api, shape):
    batches = [Rollout.from_responses(**each) for each in (GOOD, GOOD | {"scores": np.ones(shape)})]
    with pytest.raises(InvalidRolloutError, match=r"rollout 1: scores has shape \[4, .*\[4\]"):
        api.compute_episodes(batches, GRPO())


def test_float32_scores_beside_a_missing_one_keep_float32s_rounding(api):
    scores = [np.float32(0.3), np.nextafter(np.float32(0.3), np.float32(1)), None]
    rollout = Rollout.from_responses(scores=scores, groups=[0] * 3, skip_nan=True)
    assert not api.compute(rollout, GRPO()).advantages.any()


def test_rollouts_that_each_number_their_trajectories_are_not_merged(api):
    rollouts = [
        Rollout.from_responses(scores=scores, trajectories=[0, 1], groups=[0, 0])
        for scores in ([0.0, 1], [1.0, 1])
    ]
    with pytest.raises(InvalidRolloutError, match=r"rollout 1: trajectories\[0\] is an id of an"):
        api.compute_episodes(rollouts, GRPO())


def test_a_refusal_names_only_what_was_passed(api):
    with pytest.raises(InvalidRolloutError, match=r"scores\[0\] .*overflows"):
        api.compute(Rollout.from_responses(mask=[[1, 1]], scores=[1e200]), MonteCarlo())
    with pytest.raises(InvalidRolloutError, match="Retrace, which needs next_values"):
        api.compute(Rollout.from_responses(scores=[1], values=[0]), Retrace())
