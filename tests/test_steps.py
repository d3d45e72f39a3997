"""Worked rollouts with next values, waiting players and loss masks."""

from dataclasses import replace

import numpy as np
import pytest

from advantaged.model import (
    GAE,
    RLOO,
    TD,
    UPGO,
    InvalidRolloutError,
    MonteCarlo,
    NonFiniteError,
    NStep,
    Result,
    Retrace,
    Rollout,
    TotalReward,
)
from tests.support.problems import rows

nan = np.nan


@pytest.mark.parametrize("estimator", [GAE(), TD(), NStep(n=5), UPGO()])
def test_next_values_that_are_filled_only_at_the_ends_are_refused(api, estimator):
    rollout = Rollout.from_next_values(rewards=[1.0, 1], values=[0.0, 0], next_values=[nan, 5])
    with pytest.raises(NonFiniteError, match=r"^next_values\[0\] is nan"):
        api.compute(rollout, estimator)
    assert api.compute(rollout, MonteCarlo(1)).returns.tolist() == [7, 6]
    assert api.compute(rollout, TotalReward()).returns.tolist() == [7, 7]


@pytest.mark.parametrize(("flag", "expected"), [("terminated", 1), ("truncated", 11)])
def test_an_end_on_a_masked_step_belongs_to_the_valid_step_before(api, flag, expected):
    rollout = Rollout.from_next_values(
        rewards=[1.0, 0, 1],
        values=[0.0, nan, 0],
        next_values=[10.0, nan, 100],
        mask=[1, 0, 1],
        **{flag: [0, 1, 0]},
    )
    assert api.compute(rollout, GAE(1, 1)).returns.tolist() == [expected, 0, 101]


@pytest.mark.parametrize("step", range(3))
def test_retrace_needs_a_finite_ratio_at_every_valid_step(api, step):
    fields = {name: np.zeros(3) for name in ("rewards", "values", "next_values", "log_ratios")}
    fields["log_ratios"][step] = nan
    with pytest.raises(NonFiniteError, match=rf"^log_ratios\[{step}\]"):
        api.compute(Rollout.from_next_values(**fields, terminated=[1, 0, 0]), Retrace())


def test_upgo_follows_a_step_that_did_exactly_as_expected(api):
    rollout = Rollout(rewards=[0.0, 0, 4], values=[0.0, 0, 0], last_values=0)
    assert api.compute(rollout, UPGO(0.5)).advantages.tolist() == [1, 2, 4]


GAME = Rollout(
    rewards=np.array([[0.0, 0], [0, 0], [1, -1]]),
    mask=np.array([[1, 0], [0, 1], [1, 0]]),
    terminated=np.array([[0, 0], [0, 0], [1, 1]]),
    groups=[0, 0],
    autoreset="same_step",
)


@pytest.mark.parametrize("estimator", [MonteCarlo(0.5), RLOO()])
def test_the_losers_reward_arrives_while_it_waits(api, estimator):
    with pytest.raises(InvalidRolloutError, match=r"\[2, 1\](?=.*drop)(?=.*carry)"):
        api.compute(GAME, estimator)
    for choice, loser in (("drop", 0), ("carry", -1)):
        assert api.compute(replace(GAME, masked_rewards=choice), estimator).returns[1, 1] == loser


def test_a_waiting_reward_is_carried_or_refused_across_chunks(client):
    def streamed(rollout):
        with client.stream(MonteCarlo(0.5), batch_shape=(2,)) as stream:
            results = [r for t in range(3) for r in stream.push(rows(rollout, t, t + 1))]
            return Result.concat(results + stream.flush())

    assert streamed(replace(GAME, masked_rewards="carry")).returns[1, 1] == -1
    with pytest.raises(InvalidRolloutError, match=r"chunk 2: masked_rewards\[0, 1\]"):
        streamed(GAME)


def test_a_reward_on_a_filler_row_or_before_the_first_valid_step_is_ignored(api):
    rollout = Rollout(
        rewards=[9.0, 1, 9, 9, 2],
        mask=[0, 1, 0, 0, 1],
        terminated=[0, 1, 0, 0, 1],
        autoreset="next_step",
        starts_with_reset=False,
    )
    for choice in (None, "carry"):
        result = api.compute(replace(rollout, masked_rewards=choice), MonteCarlo(1))
        assert result.returns.tolist() == [0, 1, 0, 0, 2]


def test_a_step_that_is_not_trained_on_is_out_of_the_normalization_and_must_be_finite(api):
    rollout = Rollout(rewards=[1.0, 100, 3], values=[0.0, 0, 0], last_values=0, loss_mask=[1, 0, 1])
    result = api.compute(rollout, TD(), normalize=True)
    np.testing.assert_allclose(result.advantages, [-(0.5**0.5), 0, 0.5**0.5])
    assert (result.moments.count, result.moments.mean) == (2, 2)
    with pytest.raises(NonFiniteError, match=r"rewards\[1\] is nan"):
        api.compute(replace(rollout, rewards=[1, nan, 3]), TD())


def test_one_final_value_serves_every_truncation(api):
    rollout = Rollout(rewards=[1.0, 2], truncated=[1, 1], final_values=10)
    assert api.compute(rollout, MonteCarlo(0.5)).returns.tolist() == [6, 7]


def test_one_episodes_choice_does_not_cover_anothers_rewards(api):
    with pytest.raises(InvalidRolloutError, match="rollout 1: masked_rewards must be stated every"):
        api.compute_episodes([replace(GAME, masked_rewards="drop"), GAME], MonteCarlo())
