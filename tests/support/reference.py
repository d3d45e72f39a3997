"""The estimators from their definitions: float64, one trajectory and one step at a time."""

import math
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from advantaged.model import GAE, GRPO, RLOO, TD, MonteCarlo, NStep, TotalReward, VTrace

PER_STEP = ("rewards", "values", "terminated", "truncated", "final_values", "mask", "log_ratios")


@dataclass
class Episode:
    rows: list
    bootstrap: tuple | None = None
    """The field and row of the value after the last step; None after a termination."""


def columns(rollout):
    """For each trajectory: its index among the batch axes, and what selects it from an array."""
    shape, axis = np.shape(rollout.rewards), rollout.time_axis
    for index in np.ndindex(shape[:axis] + shape[axis + 1 :]):
        yield index, (*index[:axis], slice(None), *index[axis:])


def per_trajectory(value, index):
    return value if np.ndim(value) == 0 else np.asarray(value)[index]


def episodes(rollout, index, column):
    """One trajectory's valid rows, episode by episode."""
    length = np.shape(rollout.rewards)[rollout.time_axis]

    def flags(name, default):
        given = getattr(rollout, name)
        return np.full(length, default) if given is None else np.asarray(given, bool)[column]

    terminated, truncated = flags("terminated", False), flags("truncated", False)
    present = flags("mask", True)
    next_step = rollout.autoreset == "next_step"
    filler = next_step and bool(per_trajectory(rollout.starts_with_reset, index))
    found, rows = [], []
    for t in range(length):
        if filler:
            filler = False
            continue
        if present[t]:
            rows.append(t)
        if terminated[t] or truncated[t]:
            if terminated[t]:
                bootstrap = None
            elif not next_step:
                bootstrap = "final_values", t
            else:
                bootstrap = ("values", t + 1) if t + 1 < length else ("last_values", None)
            if rows:
                found.append(Episode(rows, bootstrap))
            rows, filler = [], next_step
    return [*found, Episode(rows, ("last_values", None))] if rows else found


def _weighted_sum(terms, hops, start, count=None):
    total, weight = 0.0, 1.0
    for k in range(start, min(len(terms), start + (count or len(terms)))):
        total += weight * terms[k]
        weight *= hops[k]
    return total


def _sums(terms, hops, count=None):
    return np.array([_weighted_sum(terms, hops, t, count) for t in range(len(terms))])


def _one_episode(estimator, e):
    if isinstance(estimator, TotalReward):
        return (e.rewards.sum() + e.bootstrap,) * 2
    if isinstance(estimator, MonteCarlo):
        to_go = _sums([*e.rewards, e.bootstrap], [*e.gamma, 0])[:-1]
        return to_go - (0 if e.values is None else e.values), to_go
    delta = e.rewards + e.gamma * np.append(e.values[1:], e.bootstrap) - e.values
    if isinstance(estimator, TD):
        return delta, delta + e.values
    if isinstance(estimator, NStep):
        advantages = _sums(delta, e.gamma, estimator.n)
        return advantages, advantages + e.values
    if isinstance(estimator, GAE):
        value_lam = e.lam if e.value_lam is None else e.value_lam
        return _sums(delta, e.gamma * e.lam), _sums(delta, e.gamma * value_lam) + e.values
    assert isinstance(estimator, VTrace)
    ratios = np.exp(e.log_ratios)
    hops = e.gamma * e.lam * np.minimum(ratios, estimator.c_clip)
    d = _sums(np.minimum(ratios, estimator.rho_clip) * delta, hops)
    ahead = delta + e.gamma * e.lam * np.append(d[1:], 0)
    return np.minimum(ratios, estimator.pg_rho_clip) * ahead, e.values + d


def _relative(estimator, score, group):
    if len(group) == 1 or min(group) == max(group):
        return 0.0
    if isinstance(estimator, RLOO):
        return score - (math.fsum(group) - score) / (len(group) - 1)
    return (score - np.mean(group)) / (np.std(group, ddof=1) + 1e-6 if estimator.scale else 1)


def reference(rollout, estimator, normalize=False):
    shape = np.shape(rollout.rewards)
    advantages, returns, mask = np.zeros(shape), np.zeros(shape), np.zeros(shape, bool)
    given = {name: getattr(rollout, name) for name in PER_STEP}
    given |= {name: getattr(estimator, name, None) for name in ("gamma", "lam", "value_lam")}
    arrays = {
        name: None if value is None else np.broadcast_to(np.asarray(value, float), shape)
        for name, value in given.items()
    }
    scored = []
    for index, column in columns(rollout):
        for episode in episodes(rollout, index, column):
            rows = episode.rows
            mask[column][rows] = True
            if isinstance(estimator, GRPO | RLOO):
                continue
            match episode.bootstrap:
                case None:
                    bootstrap = 0.0
                case "last_values", _:
                    bootstrap = float(per_trajectory(rollout.last_values, index))
                case field, row:
                    bootstrap = arrays[field][column][row]
            fields = {name: a if a is None else a[column][rows] for name, a in arrays.items()}
            outputs = _one_episode(estimator, SimpleNamespace(bootstrap=bootstrap, **fields))
            advantages[column][rows], returns[column][rows] = outputs
        if isinstance(estimator, GRPO | RLOO) and mask[column].any():
            score = math.fsum(arrays["rewards"][column][mask[column]])
            scored.append((per_trajectory(rollout.groups, index), score, column))
    for name, score, column in scored:
        group = [other for other_name, other, _ in scored if other_name == name]
        advantages[column][mask[column]] = _relative(estimator, score, group)
        returns[column][mask[column]] = score
    raw = advantages[mask]
    if normalize:
        flat = raw.size < 2 or raw.min() == raw.max()
        advantages[mask] = 0 if flat else (raw - raw.mean()) / (raw.std(ddof=1) + 1e-8)
    return SimpleNamespace(advantages=advantages, returns=returns, mask=mask, raw=raw)


def used_entries(rollout, estimator):
    """For each numeric field that is given, the entries that can affect the answer."""
    names = ("rewards", "values", "final_values", "log_ratios", "last_values")
    used = {n: np.zeros(np.shape(getattr(rollout, n)), bool) for n in names}
    grouped = isinstance(estimator, GRPO | RLOO)
    at_steps = ["rewards"]
    if rollout.values is not None and not grouped and not isinstance(estimator, TotalReward):
        at_steps.append("values")
    if isinstance(estimator, VTrace):
        at_steps.append("log_ratios")
    for index, column in columns(rollout):
        for episode in episodes(rollout, index, column):
            for name in at_steps:
                used[name][column][episode.rows] = True
            if episode.bootstrap and not grouped:
                field, row = episode.bootstrap
                if row is not None:
                    used[field][column][row] = True
                else:
                    used[field][index if used[field].ndim else ()] = True
    return {name: flags for name, flags in used.items() if getattr(rollout, name) is not None}


def assert_same(result, expected, tolerance=None):
    """Equal to within `tolerance` of the largest magnitude, and exactly 0 where masked."""
    if tolerance is None:
        tolerance = 1e-5 if result.advantages.dtype == np.float32 else 1e-11
    np.testing.assert_array_equal(result.mask, expected.mask, strict=True)
    scale = max(np.abs(x).max(initial=1) for x in (expected.advantages, expected.returns))
    for name in ("advantages", "returns"):
        got, wanted = getattr(result, name), getattr(expected, name)
        assert got.shape == wanted.shape
        np.testing.assert_allclose(got, wanted, 0, tolerance * scale, equal_nan=False, err_msg=name)
        assert not got[~expected.mask].any()
