"""Group ids, ties and the sizes of groups."""

import numpy as np
import pytest

from advantaged.model import GAE, GDPO, GRPO, RLOO, InvalidRolloutError, NonFiniteError, Rollout

FORMS = {
    "rollout": lambda scores, groups: Rollout(rewards=np.asarray(scores)[None], groups=groups),
    "responses": lambda scores, groups: Rollout.from_responses(scores=scores, groups=groups),
}


@pytest.fixture(params=FORMS)
def scored(request):
    return FORMS[request.param]


@pytest.mark.parametrize(
    "groups",
    [
        [1, "1", 1, "1"],
        np.array(["b", "a", "b", "a"], object),
        np.array([b"x", b"y", b"x", b"y"]),
        np.array([2.0, 5.0, 2.0, 5.0]),
        np.array([2**64 - 1, 2**64 - 2] * 2, np.uint64),
        np.ma.array([2**24, 2**24 + 1] * 2),
        [10**30, 10**30 + 1] * 2,
        [2**63 + 5, 2**63 + 6] * 2,
        [2**64 - 1, -1] * 2,
    ],
)
def test_group_ids_of_any_kind(api, scored, groups):
    result = api.compute(scored([1.0, 10, 3, 30], groups), RLOO())
    assert result.advantages.ravel().tolist() == [-2, -20, 2, 20]


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        (np.array([2**63 + 5], np.uint64), [2**63 + 5], True),
        (np.array([2**63 + 5], np.uint64), [2**63 + 6], False),
        (np.array([2**64 - 1], np.uint64), [-1], False),
        (np.array([2**64 - 1], np.uint64), np.array([-1]), False),
        (np.array([2**60 + 1], np.uint64), np.array([2**60]), False),
        (np.array([7], np.uint8), [7.0], True),
        ([7], ["7"], False),
    ],
)
def test_an_id_matches_itself_and_no_other_across_rollouts(api, scored, first, second, same):
    rollouts = [scored([1.0], first), scored([3.0], second)]
    results = api.compute_episodes(rollouts, RLOO(group_size="any"))
    assert [result.advantages.item() for result in results] == ([-2, 2] if same else [0, 0])


def test_groups_that_are_not_ids_or_not_whole_are_refused(api, scored):
    with pytest.raises(InvalidRolloutError, match=r"groups\[1\] is nan"):
        api.compute(scored([1, 2], [1, np.nan]), GRPO())
    with pytest.raises(InvalidRolloutError, match=r"groups\[1\] .* 1 .*group_size is 2"):
        api.compute(scored([1, 2, 3], [4, 9, 4]), GRPO(group_size=2))


@pytest.mark.parametrize("kind", [GRPO, RLOO, GDPO])
@pytest.mark.parametrize("groups", [["p7"], [0, 1, 2]])
def test_a_call_of_lone_samples_is_refused_with_both_causes(api, scored, kind, groups):
    rollout = scored(np.arange(len(groups)), groups)
    with pytest.raises(InvalidRolloutError, match=r"^groups(?=.*actors)(?=.*\bids?\b).*any"):
        api.compute(rollout, kind())
    for size in ("any", 1):
        assert not api.compute(rollout, kind(group_size=size)).advantages.any()


def test_the_rows_of_one_trajectory_are_no_group(api):
    rollout = Rollout.from_responses(scores=[1, 1], groups=[0, 0], trajectories=[3, 3])
    with pytest.raises(InvalidRolloutError, match=r"^groups"):
        api.compute(rollout, GRPO())


@pytest.mark.parametrize("kind", [GRPO, RLOO, GDPO])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [2.0**-20, 1, -(2.0**30)])
@pytest.mark.parametrize(("epsilons", "tied"), [(1, True), (4, True), (5, False)])
def test_scores_within_four_epsilons_give_exact_zeros(
    api, scored, kind, dtype, size, epsilons, tied
):
    scores = np.array([size, size * (1 - epsilons * np.finfo(dtype).eps), size], dtype)
    result = api.compute(scored(scores, [0] * 3), kind())
    assert result.groups.tied.tolist() == [tied] * 3
    assert result.advantages.any() != tied


@pytest.mark.parametrize(
    ("extra", "tied"),
    [
        ({}, False),
        ({"values": np.ones((2, 1), np.float32)}, False),
        ({"weights": np.ones(1, np.float32)}, True),
        ({"token_rewards": np.zeros((2, 1), np.float32)}, True),
        ({"token_rewards": np.zeros((2, 1), np.float16)}, True),
    ],
)
@pytest.mark.parametrize("scores", [[[1.0], [1 + 1e-7]], [[10**7], [10**7 + 1]]])
def test_any_narrow_part_of_a_score_sets_the_rounding(api, scores, extra, tied):
    rollout = Rollout.from_responses(mask=[[1], [1]], scores=scores, groups=[0, 0], **extra)
    assert api.compute(rollout, GRPO()).groups.tied.tolist() == [tied] * 2


def test_float64_rewards_are_not_rounded_to_the_dtype_of_values(api):
    rewards, values = [[1.0, 1 + 1e-9]], np.zeros((1, 2), np.float32)
    result = api.compute(Rollout(rewards=rewards, values=values, groups=[0, 0]), RLOO())
    np.testing.assert_allclose(result.advantages, [[-1e-9, 1e-9]], rtol=1e-5)


@pytest.mark.parametrize("scores", [[0.1, 0.2, -0.3], [1, -1 + 2**-52], [1.0, -1], [-1.0, -2]])
def test_a_mean_that_is_not_above_rounding_gives_zeros(api, scored, scores):
    result = api.compute(scored(scores, [0] * len(scores)), GRPO(scale="mean"))
    assert not result.advantages.any() and not result.groups.tied.any()


def test_the_others_are_tied_within_the_whole_groups_rounding(api, scored):
    result = api.compute(scored([1, 0, 1e-17], [0] * 3), GRPO(scale="others", baseline="others"))
    assert result.advantages.flat[0] == pytest.approx(1)


def test_a_batch_std_that_overflows_does_not_give_zeros(api, scored):
    with pytest.raises(NonFiniteError, match="overflow"):
        api.compute(scored([1e160, 1e160, 0, 1], [0, 0, 1, 1]), GRPO(scale="batch"))


def test_the_statistics_have_the_shape_of_the_ids(api):
    rollout = Rollout(rewards=[[[1.0, 3], [5, 2]]], groups=[["a", "a"], ["b", "a"]])
    groups = api.compute(rollout, GRPO(), normalize=True).groups
    assert groups.mean.tolist() == [[2, 2], [5, 2]]
    np.testing.assert_array_equal(groups.std, [[1, 1], [np.nan, 1]])
    assert groups.size.tolist() == [[3, 3], [1, 3]]
    assert (groups.tied.dtype, groups.tied.tolist()) == (bool, [[0, 0], [1, 0]])
    rollout.values, rollout.last_values = rollout.rewards, 0
    assert api.compute(rollout, GAE()).groups is None


@pytest.mark.parametrize(
    "estimator", [GRPO(), GRPO("batch"), GRPO("others"), GRPO(False), RLOO(), GDPO()]
)
def test_scores_that_overflow_are_refused_or_answered_rightly(api, scored, estimator):
    expected = api.compute(scored([1e10, -1e10, 0, 5e9], [0] * 4), estimator).advantages
    try:
        result = api.compute(scored([1e200, -1e200, 0, 5e199], [0] * 4), estimator)
    except InvalidRolloutError as error:
        assert "overflow" in str(error)
    else:
        unit = 1e190 if np.abs(expected).max() > 1e9 else 1
        np.testing.assert_allclose(result.advantages / unit, expected)
