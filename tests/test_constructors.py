"""Other libraries' conventions give what the plain form gives."""

from dataclasses import replace

import numpy as np
import pytest

from advantaged.engine import compute
from advantaged.model import GAE, InvalidRolloutError, Rollout
from tests.support.problems import plain_rollout
from tests.support.reference import assert_same, reference


@pytest.mark.parametrize("last_shape", [(3,), (3, 1), (1, 3)])
@pytest.mark.parametrize("autoreset", ["same_step", "next_step"])
def test_episode_starts_are_flags_one_row_later(last_shape, autoreset):
    plain, first = plain_rollout(20, 3, ends=0.2), np.array([True, False, False])
    shifted = Rollout.from_episode_starts(
        rewards=plain.rewards,
        values=plain.values,
        episode_starts=np.vstack([first, plain.terminated[:-1]]).astype(np.float32),
        last_values=plain.last_values.reshape(last_shape),
        last_dones=plain.terminated[-1],
        autoreset=autoreset,
    )
    expected = replace(plain, autoreset=autoreset, starts_with_reset=first)
    assert_same(compute(shifted, GAE()), reference(expected, GAE()))


@pytest.mark.parametrize("time_axis", [0, 1])
def test_next_values_supply_both_bootstraps_despite_padding(time_axis):
    nan = np.nan
    fields = {
        "rewards": [[1, 1, 1, nan], [1, 1, nan, nan]],
        "values": [[0, 0, 0, nan], [0, 0, nan, nan]],
        "next_values": [[10, 0, 20, nan], [0, 30, nan, nan]],
        "truncated": [[1, 0, 0, 0], [0, 0, 0, 1]],
        "mask": [[1, 1, 1, 0], [1, 1, 0, 0]],
    }
    orient = np.array if time_axis else np.transpose
    fields = {name: orient(value) for name, value in fields.items()}
    rollout = Rollout.from_next_values(**fields, time_axis=time_axis, autoreset="same_step")
    assert orient(compute(rollout, GAE(1, 1)).returns).tolist() == [[11, 22, 21, 0], [32, 31, 0, 0]]


def test_episode_starts_take_no_truncations_that_they_would_ignore():
    fields = dict.fromkeys(("rewards", "values", "episode_starts", "truncated"), (0, 1, 0))
    with pytest.raises(InvalidRolloutError, match="truncated cannot be used here"):
        Rollout.from_episode_starts(**fields, last_values=0, last_dones=0)
