"""Random rollouts and estimators that mix every option, with NaN wherever it must not matter."""

from collections import Counter
from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

from advantaged.model import (
    GAE,
    GDPO,
    GRPO,
    RLOO,
    TD,
    UPGO,
    MonteCarlo,
    NStep,
    Retrace,
    Rollout,
    TotalReward,
    VTrace,
)
from tests.support.definitions.groups import GROUPED
from tests.support.definitions.rollouts import waiting_steps
from tests.support.reference import read, used_entries

STREAMING = (GAE, TD, NStep, MonteCarlo, VTrace, Retrace, UPGO)
KINDS = (*STREAMING, TotalReward, *GROUPED)
WITHOUT_CRITIC = (MonteCarlo, TotalReward, *GROUPED)
BATCH_SHAPES = ((), (1,), (3,), (5,), (2, 3), (2, 1, 2))
PER_STEP = (
    *("rewards", "values", "next_values", "final_values", "log_ratios"),
    *("terminated", "truncated", "mask", "loss_mask"),
)
JUNK = (np.nan, np.inf, -np.inf, 1e6)

seeds = st.integers(0, 2**32)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def random_estimator(rng, kind, shape, constant_axis=None):
    """With a `shape` of None, no setting is an array."""

    def fraction():
        if shape is None or rng.random() < 0.6:
            return rng.choice([0.0, 0.5, 0.9, 0.99, 1.0])
        sizes = [1 if i == constant_axis or rng.random() < 0.5 else n for i, n in enumerate(shape)]
        return rng.choice([0.0, 0.3, 0.8, 0.95, 1.0], sizes)

    def clip():
        return rng.choice([0.5, 1.0, 1.3, np.inf])

    grouping = {"group_size": "any", "drop_ties": pick(rng, False, False, True)}
    eps = pick(rng, 1e-6, 1e-6, 1e-4, 0.1, 0.0)
    scale = pick(rng, True, False, "batch", "mean", "others")
    baseline = pick(rng, "mean", "others", "length")
    return {
        GAE: lambda: GAE(fraction(), fraction(), fraction() if rng.random() < 0.3 else None),
        TD: lambda: TD(fraction()),
        NStep: lambda: NStep(fraction(), rng.choice([1, 2, 3, 5, 6, 7, 11, 1000])),
        MonteCarlo: lambda: MonteCarlo(fraction()),
        VTrace: lambda: VTrace(fraction(), fraction(), clip(), clip(), clip()),
        Retrace: lambda: Retrace(fraction(), fraction()),
        UPGO: lambda: UPGO(fraction()),
        GRPO: lambda: GRPO(scale, baseline=baseline, eps=eps, **grouping),
        RLOO: lambda: RLOO(**grouping),
        GDPO: lambda: GDPO(eps=eps, **grouping),
    }.get(kind, kind)()


def with_group_size(rng, estimator, batch):
    """The estimator, with one of the settings of `group_size` that accept the batch."""
    if not isinstance(estimator, GROUPED):
        return estimator
    sizes = set(Counter(trajectory.group for trajectory in read(batch)[2]).values())
    choices = ["any", *[None] * (max(sizes, default=0) > 1), *(sizes if len(sizes) == 1 else ())]
    return replace(estimator, group_size=pick(rng, *choices))


def random_ids(rng, shape, count=3):
    numbers = rng.integers(count, size=shape)
    return np.asarray(pick(rng, numbers, numbers * 21 - 2, numbers.astype(str)))


def tie_prone(rng, shape, dtype):
    """Scores that are often equal, or one rounding step apart."""
    common = dtype(pick(rng, 0.3, 0.3, -700.1))
    scores = np.array([common, np.nextafter(common, dtype(1)), 0, 1], dtype)
    return rng.choice(scores, shape, p=[0.45, 0.3, 0.15, 0.1])


def random_rollout(rng, estimator, length, batch, time_axis=0, autoreset="same_step", dtype=None):
    axis = time_axis % (len(batch) + 1)
    shape = (*batch[:axis], length, *batch[axis:])
    dtype = dtype or rng.choice([np.float32, np.float64])

    def numbers(shape):
        return np.asarray(rng.standard_normal(shape)).astype(dtype)

    def flags(*rates):
        rate = rng.choice([None, *rates])
        return None if rate is None else rng.random(shape) < rate

    next_step = autoreset == "next_step"
    with_next_values = isinstance(estimator, Retrace) or rng.random() < 0.3
    with_values = not isinstance(estimator, WITHOUT_CRITIC) or next_step or rng.random() < 0.5
    if with_next_values:
        bootstraps = {"next_values": numbers(shape)}
    else:
        bootstraps = {
            "last_values": numbers(batch if rng.random() < 0.8 else ()),
            "final_values": numbers(shape if rng.random() < 0.8 else ()),
        }
    rollout = Rollout(
        rewards=numbers(shape),
        values=numbers(shape) if with_values or with_next_values else None,
        **bootstraps,
        terminated=flags(0, 0.05, 0.3, 0.8),
        truncated=flags(0.05, 0.3, 0.8),
        mask=flags(None, 1, 0.9, 0.6, 0.1),
        loss_mask=flags(None, None, 1, 0.7, 0.1),
        masked_rewards=pick(rng, None, "drop", "carry"),
        autoreset=autoreset,
        starts_with_reset=rng.random(batch) < 0.4 if next_step else None,
        log_ratios=0.3 * numbers(shape),
        groups=random_ids(rng, batch, max(2, np.prod(batch, dtype=int) // 3)),
        time_axis=time_axis,
    )
    if isinstance(estimator, GROUPED) and rng.random() < 0.5:
        rollout.rewards[...] = 0
        scores = tie_prone(rng, batch, np.dtype(dtype).type)
        for trajectory in read(rollout)[2]:
            for at in trajectory.places[-1:]:
                rollout.rewards[at] = np.asarray(scores)[trajectory.slots[0]]
    return poisoned(rng, rollout, estimator)


def poisoned(rng, rollout, estimator):
    changes = {}
    for name, used in used_entries(rollout, estimator).items():
        array = np.array(getattr(rollout, name))
        array[~used] = rng.choice(JUNK, np.count_nonzero(~used))
        optional = name in ("last_values", "final_values") and not used.any()
        changes[name] = None if optional and rng.random() < 0.5 else array
    if rollout.masked_rewards is None:
        changes["rewards"][waiting_steps(rollout) & np.isfinite(changes["rewards"])] = 0
    return replace(rollout, **changes)


@st.composite
def problems(draw, kinds=KINDS, max_length=24, constant_in_time=False):
    """A rollout and an estimator. `time_axis` may be negative, unless `constant_in_time`."""
    kind = draw(st.sampled_from(kinds))
    length, batch = draw(st.integers(0, max_length)), draw(st.sampled_from(BATCH_SHAPES))
    axis = draw(st.integers(0, len(batch)))
    autoreset = draw(st.sampled_from(["same_step", "next_step"]))
    rng = np.random.default_rng(draw(seeds))
    shape = (*batch[:axis], length, *batch[axis:])
    estimator = random_estimator(rng, kind, shape, axis if constant_in_time else None)
    if not constant_in_time:
        axis = pick(rng, axis, axis - len(shape))
    rollout = random_rollout(rng, estimator, length, batch, axis, autoreset)
    return rollout, with_group_size(rng, estimator, rollout)


def rows(rollout, start, stop, **changes):
    """Some steps of a rollout, as a chunk."""
    key = (*[slice(None)] * (rollout.time_axis % rollout.rewards.ndim), slice(start, stop))
    fields = {name: getattr(rollout, name) for name in PER_STEP}
    fields = {name: array[key] for name, array in fields.items() if np.ndim(array)}
    if start:
        fields["starts_with_reset"] = None
    return replace(rollout, **fields | changes)


def plain_rollout(length, width, seed=0, ends=0.01):
    """Time-major float32, with some terminations."""
    rng = np.random.default_rng(seed)
    return Rollout(
        rewards=rng.standard_normal((length, width), np.float32),
        values=rng.standard_normal((length, width), np.float32),
        last_values=rng.standard_normal(width, np.float32),
        terminated=rng.random((length, width), np.float32) < ends,
        autoreset="same_step",
    )
