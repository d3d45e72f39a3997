"""Arrays as users hold them, and the messages for those that are ambiguous."""

import pickle
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest

from advantaged.engine import compute
from advantaged.model import (
    GAE,
    GDPO,
    GRPO,
    RLOO,
    TD,
    UPGO,
    InvalidRolloutError,
    MonteCarlo,
    NonFiniteError,
    NStep,
    Retrace,
    Rollout,
    VTrace,
)
from tests.support.problems import plain_rollout
from tests.support.reference import assert_same, reference

ROLLOUT = plain_rollout(6, 4, ends=0.3)
ARRAYS = ("rewards", "values", "last_values", "terminated")


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


FORMS = {
    "lists": lambda a: a.tolist(),
    "list of rows": list,
    "fortran": np.asfortranarray,
    "strided": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
    "big-endian": lambda a: a.astype(">f4"),
    "float64": lambda a: a.astype(float),
    "long double": lambda a: a.astype(np.longdouble),
    "objects": lambda a: a.astype(object),
    "read-only": read_only,
    "unaligned": lambda a: np.frombuffer(b"x" + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
    "masked array": np.ma.array,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_numbers(api, form):
    rollout = replace(ROLLOUT, **{name: FORMS[form](getattr(ROLLOUT, name)) for name in ARRAYS})
    assert_same(api.compute(rollout, GAE()), reference(ROLLOUT, GAE()), 1e-5)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i8", "u8", "f2", "?"])
def test_narrow_dtypes_are_widened_before_any_arithmetic(api, dtype):
    rollout = Rollout(rewards=np.ones(3000, dtype), values=np.ones(3000, dtype), last_values=0)
    result = api.compute(rollout, MonteCarlo(1))
    assert result.returns.dtype == np.float32
    assert result.advantages[0] == 2999


def test_inputs_are_left_alone_and_read_at_each_call(api):
    rollout = replace(plain_rollout(6, 4), terminated=np.zeros((6, 4)), mask=np.ones((6, 4)))
    before = pickle.dumps(rollout)
    first = api.compute(rollout, GAE(), normalize=True)
    assert pickle.dumps(rollout) == before
    kept = first.returns.copy()
    rollout.values[:] = 3
    rollout.terminated[2] = 1
    assert_same(api.compute(rollout, GAE()), reference(rollout, GAE()))
    np.testing.assert_array_equal(first.returns, kept)


@pytest.mark.parametrize("shape", [(0,), (0, 3), (4, 0), (0, 0), (2, 0, 3)])
def test_an_empty_rollout_gives_an_empty_result(api, shape):
    result = api.compute(
        Rollout(rewards=np.zeros(shape), values=np.zeros(shape)), GAE(), normalize=True
    )
    assert result.advantages.shape == result.returns.shape == result.mask.shape == shape
    assert result.moments.count == 0


def flag_of(value):
    flags = np.zeros((6, 4))
    flags[3, 1] = value
    return flags


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"values": np.zeros((6, 4, 1))}, r"values has shape \[6, 4, 1\].*axis of length 1"),
        ({"values": np.zeros((7, 4))}, r"values has shape \[7, 4\].*last_values"),
        ({"values": np.zeros((4, 6))}, "values has shape.*transpose"),
        ({"values": None}, "values is missing; GAE needs it"),
        ({"values": np.zeros((6, 4), complex)}, "values has dtype complex128"),
        ({"values": np.ma.array(ROLLOUT.values, mask=flag_of(1))}, r"values\[3, 1\] is nan"),
        ({"rewards": [[1.0], [1.0, 2.0]]}, "rewards is not a rectangular.*compute_episodes"),
        ({"rewards": [["1"] * 4] * 6}, "rewards has dtype str"),
        ({"rewards": 1.0}, r"rewards has shape \[\]"),
        ({"rewards": {"a": 1}}, "rewards is not a rectangular"),
        ({"terminated": flag_of(0.5)}, r"terminated\[3, 1\] is 0.5"),
        ({"mask": flag_of(np.nan)}, r"mask\[3, 1\] is nan"),
        ({"truncated": np.zeros(6)}, r"truncated has shape \[6\]"),
        ({"last_values": np.zeros((4, 1))}, r"last_values has shape \[4, 1\].*\[4\]"),
        ({"last_values": np.zeros(1)}, r"last_values has shape \[1\]"),
        ({"last_values": np.zeros(6)}, "last_values has shape.*time_axis=1"),
        ({"autoreset": "nextstep"}, "autoreset is 'nextstep'"),
        ({"autoreset": "next_step"}, "starts_with_reset is required"),
        ({"starts_with_reset": True}, "starts_with_reset is set, but only"),
        ({"time_axis": 2}, "time_axis is 2"),
        ({"time_axis": -3}, "time_axis is -3"),
        ({"time_axis": 0.5}, "time_axis is 0.5"),
        ({"masked_rewards": "keep"}, "masked_rewards is 'keep'.*carry"),
        ({"loss_mask": flag_of(2)}, r"loss_mask\[3, 1\] is 2"),
        ({"loss_mask": np.ones(4)}, r"loss_mask has shape \[4\]"),
        ({"final_values": np.ones(4)}, r"final_values has shape \[4\]"),
        ({"next_values": ROLLOUT.values}, "(?=.*next_values).*last_values"),
        (
            {"next_values": ROLLOUT.values, "last_values": None, "final_values": 0},
            "(?=.*next_values).*final_values",
        ),
        ({"next_values": np.ones(4), "last_values": None}, r"next_values has shape \[4\]"),
        ({"rewards": np.full((6, 4), 3e38, "f4")}, "rewards.* overflows float32"),
    ],
)
def test_a_refusal_says_what_arrived_and_the_mend(api, changes, message):
    with pytest.raises(InvalidRolloutError, match=message):
        api.compute(replace(ROLLOUT, **changes), GAE())


def test_returns_that_overflow_alone_are_refused(api):
    big = np.float32([3e38])
    with pytest.raises(NonFiniteError, match="overflows"):
        api.compute(Rollout(rewards=big, values=big, last_values=3e38), TD(1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: GAE(lam=-0.1), "lam is -0.1"),
        (lambda: GAE(gamma=np.nan), "gamma is nan"),
        (lambda: GAE(gamma=None), "gamma is nan"),
        (lambda: GAE(value_lam=[[0.5, 2]]), r"value_lam\[0, 1\] is 2"),
        (lambda: GAE(gamma=np.full(4, 0.9)), r"gamma has shape \[4\]"),
        (lambda: NStep(), "n must be a whole number"),
        (lambda: NStep(n=2.5), "n must be a whole number"),
        (lambda: VTrace(c_clip=-1), "c_clip must be"),
        (lambda: VTrace(), "log_ratios is missing"),
        (lambda: Retrace(), "(next_values|log_ratios) is missing"),
        (lambda: UPGO(gamma=2), "gamma is 2"),
        (lambda: GRPO(scale="no"), "scale .*batch"),
        (lambda: GRPO(baseline="median"), "baseline .*length"),
        (lambda: GRPO(eps=-1), "eps "),
        (lambda: GDPO(eps=np.nan), "eps "),
        (lambda: RLOO(group_size="all"), "group_size .*any"),
        (lambda: RLOO(group_size=0), "group_size "),
        (lambda: RLOO(drop_ties="yes"), "drop_ties "),
        (lambda: RLOO(), "groups is missing"),
        (lambda: GAE, "estimator is <class"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(InvalidRolloutError, match=message):
        compute(ROLLOUT, make())


@pytest.mark.parametrize("base", [GAE, GRPO])
def test_a_subclass_of_an_estimator_is_refused(api, base):
    @dataclass(frozen=True, eq=False)
    class Clipped(base):
        limit: float = 1.0

    with pytest.raises(InvalidRolloutError, match=r"^estimator .*Clipped.*subclass"):
        api.compute(replace(ROLLOUT, groups=[0, 0, 1, 1]), Clipped())


def as_responses(*, rewards, values, mask=None, loss_mask=None, groups, turns=None, **_):
    masks = {"mask": np.ones(values.shape, bool) if mask is None else mask, "loss_mask": loss_mask}
    masks = {name: flags.T for name, flags in masks.items() if flags is not None}
    return Rollout.from_responses(
        **masks, scores=rewards[0], values=values.T, groups=groups, turns=turns
    )


@pytest.mark.parametrize("make", [Rollout, as_responses, partial(as_responses, turns="mask")])
@pytest.mark.parametrize("masks", [(), ("mask",), ("loss_mask",), ("mask", "loss_mask")])
@pytest.mark.parametrize("width", [1, 4])
@pytest.mark.parametrize("estimator", [GAE(), GRPO(group_size="any")])
def test_a_source_of_episodes_may_reuse_its_arrays(api, make, masks, width, estimator):
    rng = np.random.default_rng(0)

    def arrays():
        return {
            **{name: rng.standard_normal((6, width)) for name in ("rewards", "values")},
            **{name: rng.random((6, width)) < 0.6 for name in ("terminated", *masks)},
            "last_values": rng.standard_normal(width),
            "groups": rng.integers(2, size=width),
        }

    make = partial(make, autoreset="same_step", masked_rewards="drop")
    episodes, buffers = [arrays() for _ in range(4)], arrays()

    def reusing():
        for episode in episodes:
            for name, array in episode.items():
                buffers[name][...] = array
            yield make(**buffers)

    expected = api.compute_episodes([make(**episode) for episode in episodes], estimator)
    for result, wanted in zip(api.compute_episodes(reusing(), estimator), expected, strict=True):
        assert_same(result, wanted, 0)


def test_an_error_survives_pickling():
    error = pickle.loads(
        pickle.dumps(NonFiniteError("values", "is nan", (3, 1)).within(7, "chunk"))
    )
    assert isinstance(error, ValueError)
    assert (error.field, error.index, error.position) == ("values", (3, 1), 7)
    assert str(error) == "chunk 7: values[3, 1] is nan"
