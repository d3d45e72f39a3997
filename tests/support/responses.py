"""Random arguments of `Rollout.from_responses` that mix every option."""

import numpy as np
from hypothesis import strategies as st

from advantaged.model import GDPO, Retrace, Rollout, VTrace
from tests.support.definitions.responses import trajectory_rows
from tests.support.problems import (
    JUNK,
    KINDS,
    WITHOUT_CRITIC,
    pick,
    random_estimator,
    random_ids,
    seeds,
    tie_prone,
    with_group_size,
)
from tests.support.reference import used_entries

RESPONSE_KINDS = tuple(kind for kind in KINDS if kind not in (VTrace, Retrace))


def as_rollout(batch):
    return Rollout.from_responses(**batch) if isinstance(batch, dict) else batch


def random_responses(rng, estimator, shape):
    """`shape` is [B, T], or [B] for responses with no mask."""
    count, dtype = shape[0], pick(rng, np.float32, np.float64)

    def numbers(shape):
        return rng.standard_normal(shape).astype(dtype)

    def sometimes(rate=0.4):
        return rng.random() < rate

    given = {"groups": random_ids(rng, count, max(2, count // 4)), "skip_nan": sometimes()}
    if len(shape) == 2:
        mask = rng.random(shape) < rng.choice([1, 1, 0.7, 0.7, 0.3, 0], (count, 1))
        given["mask"] = mask & (
            np.arange(shape[1]) < rng.integers(2 * shape[1] + 1, size=(count, 1))
        )
        if sometimes():
            given["turns"] = pick(
                rng, "mask", rng.integers(2, size=shape), np.cumsum(~mask, 1) // 2
            )
        if sometimes() and not isinstance(estimator, GDPO):
            padding = rng.choice([0, 0, np.nan, np.inf], shape)
            given["token_rewards"] = np.where(given["mask"], numbers(shape), padding).astype(dtype)
    if "token_rewards" not in given or sometimes(0.7):
        given |= _scores(rng, count, dtype, alone="token_rewards" not in given)
    if not isinstance(estimator, WITHOUT_CRITIC) or sometimes():
        given["values"] = numbers(shape)
    if sometimes():
        given["loss_mask"] = rng.random(shape) < 0.7
    if sometimes():
        given |= {"truncated": rng.random(count) < 0.5, "last_values": numbers(count)}
    if sometimes():
        given["trajectories"] = random_ids(rng, count, max(1, count * 2 // 3))
    _make_rows_agree(rng, given)
    for name, used in used_entries(given, estimator).items():
        if name != "token_rewards":
            given[name][~used] = rng.choice(JUNK, np.count_nonzero(~used))
    return given


def _scores(rng, count, dtype, alone):
    shape = pick(rng, (count,), (count,), (count, 1), (count, 2), (count, 3))
    if rng.random() < 0.4:
        scores = rng.standard_normal(shape).astype(dtype)
    elif alone and shape[1:] in ((), (1,)):
        scores = tie_prone(rng, shape, dtype)
    else:
        # Sums of these are exact, so that no tie depends on the order of the additions.
        scores = rng.choice([0, 1, -0.5], shape, p=[0.15, 0.75, 0.1]).astype(dtype)
    if len(shape) == 1 or rng.random() < 0.3:
        return {"scores": scores}
    return {"scores": scores, "weights": rng.choice([1, 2, 0.25, -1, 0], shape[1]).astype(dtype)}


def _make_rows_agree(rng, given):
    """Gives each trajectory one group and one score, parts of which may be missing."""
    for rows in trajectory_rows(given):
        given["groups"][rows] = given["groups"][rows[-1]]
        if (scores := given.get("scores")) is None:
            continue
        if given["skip_nan"] or ("mask" in given and not given["mask"][rows].any()):
            missing = rng.random(scores.shape[1:]) < pick(rng, 0, 0, 0.5, 1)
            scores[rows[-1]] = np.where(missing, np.nan, scores[rows[-1]])
        for row in rows[:-1]:
            scores[row] = pick(rng, scores[rows[-1]], 0, np.nan)


@st.composite
def response_problems(draw, kinds=RESPONSE_KINDS, counts=(0, 12), widths=(0, 10), arrays=True):
    """The arguments of `from_responses`, and an estimator. `arrays` allows them as its settings."""
    kind = draw(st.sampled_from(kinds))
    count, width = draw(st.integers(*counts)), draw(st.integers(*widths))
    rng = np.random.default_rng(draw(seeds))
    shape = (count, width) if rng.random() < 0.85 else (count,)
    estimator = random_estimator(rng, kind, shape if arrays and len(shape) == 2 else None)
    given = random_responses(rng, estimator, shape)
    return given, with_group_size(rng, estimator, given)


def response_rows(given, start, stop):
    """Some of the responses."""
    whole = [name for name, value in given.items() if name == "weights" or not np.ndim(value)]
    return {name: value if name in whole else value[start:stop] for name, value in given.items()}
