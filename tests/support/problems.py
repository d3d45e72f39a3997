"""Random rollouts and estimators that mix every option, with NaN wherever it must not matter."""

from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

from advantaged.model import GAE, GRPO, RLOO, TD, MonteCarlo, NStep, Rollout, TotalReward, VTrace
from tests.support.reference import PER_STEP, used_entries

STREAMING = (GAE, TD, NStep, MonteCarlo, VTrace)
KINDS = (*STREAMING, TotalReward, GRPO, RLOO)
BATCH_SHAPES = ((), (1,), (3,), (5,), (2, 3), (2, 1, 2))


def random_estimator(rng, kind, shape, constant_axis=None):
    def fraction():
        if rng.random() < 0.6:
            return rng.choice([0.0, 0.5, 0.9, 0.99, 1.0])
        sizes = [1 if i == constant_axis or rng.random() < 0.5 else n for i, n in enumerate(shape)]
        return rng.choice([0.0, 0.3, 0.8, 0.95, 1.0], sizes)

    def clip():
        return rng.choice([0.5, 1.0, 1.3, np.inf])

    return {
        GAE: lambda: GAE(fraction(), fraction(), fraction() if rng.random() < 0.3 else None),
        TD: lambda: TD(fraction()),
        NStep: lambda: NStep(fraction(), rng.choice([1, 2, 3, 5, 6, 7, 11, 1000])),
        MonteCarlo: lambda: MonteCarlo(fraction()),
        VTrace: lambda: VTrace(fraction(), fraction(), clip(), clip(), clip()),
        GRPO: lambda: GRPO(scale=bool(rng.integers(2))),
    }.get(kind, kind)()


def random_rollout(rng, estimator, length, batch, time_axis=0, autoreset="same_step", dtype=None):
    shape = (*batch[:time_axis], length, *batch[time_axis:])
    dtype = dtype or rng.choice([np.float32, np.float64])

    def numbers(shape):
        return np.asarray(rng.standard_normal(shape)).astype(dtype)

    def flags(*rates):
        rate = rng.choice([None, *rates])
        return None if rate is None else rng.random(shape) < rate

    next_step = autoreset == "next_step"
    with_values = "values" in estimator.needs or next_step or rng.random() < 0.5
    rollout = Rollout(
        rewards=numbers(shape),
        values=numbers(shape) if with_values else None,
        last_values=numbers(batch if rng.random() < 0.8 else ()),
        terminated=flags(0, 0.05, 0.3, 0.8),
        truncated=flags(0.05, 0.3, 0.8),
        final_values=numbers(shape),
        mask=flags(None, 1, 0.9, 0.6, 0.1),
        autoreset=autoreset,
        starts_with_reset=rng.random(batch) < 0.4 if next_step else None,
        log_ratios=0.3 * numbers(shape),
        groups=rng.choice([[7, -2, 40], ["a", "bb", ""]][rng.integers(2)], batch),
        time_axis=time_axis,
    )
    return poisoned(rng, rollout, estimator)


def poisoned(rng, rollout, estimator):
    changes = {}
    for name, used in used_entries(rollout, estimator).items():
        array = np.array(getattr(rollout, name))
        array[~used] = rng.choice([np.nan, np.inf, -np.inf], np.count_nonzero(~used))
        changes[name] = array if used.any() or name in ("rewards", "values", "log_ratios") else None
        if changes[name] is None and rng.random() < 0.5:
            changes[name] = array
    return replace(rollout, **changes)


@st.composite
def problems(draw, kinds=KINDS, max_length=24, constant_in_time=False):
    """A rollout and an estimator."""
    kind = draw(st.sampled_from(kinds))
    length, batch = draw(st.integers(0, max_length)), draw(st.sampled_from(BATCH_SHAPES))
    time_axis = draw(st.integers(0, 1)) if batch else 0
    autoreset = draw(st.sampled_from(["same_step", "next_step"]))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape = (*batch[:time_axis], length, *batch[time_axis:])
    estimator = random_estimator(rng, kind, shape, time_axis if constant_in_time else None)
    return random_rollout(rng, estimator, length, batch, time_axis, autoreset), estimator


def rows(rollout, start, stop, **changes):
    """Some steps of a rollout, as a chunk."""
    key = (*[slice(None)] * rollout.time_axis, slice(start, stop))
    fields = {name: getattr(rollout, name) for name in PER_STEP}
    fields = {name: array[key] for name, array in fields.items() if array is not None}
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
