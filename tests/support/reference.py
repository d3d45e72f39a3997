"""The right answers, from the definitions: float64, one trajectory and one step at a time.

A batch is a `Rollout`, or a dict of the arguments of `Rollout.from_responses`. Nothing here
passes through the code that it is compared with.
"""

from dataclasses import dataclass, fields
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.definitions import responses, rollouts
from tests.support.definitions.groups import GROUPED, compared
from tests.support.definitions.rollouts import columns, episodes  # noqa: F401
from tests.support.definitions.steps import entries_read, outputs

NUMBERS = (
    *("rewards", "values", "next_values", "final_values", "last_values"),
    *("log_ratios", "token_rewards"),
)
STATISTICS = {"mean": float, "std": float, "size": int, "tied": bool}


@dataclass
class Expected:
    advantages: np.ndarray
    returns: np.ndarray
    mask: np.ndarray
    groups: SimpleNamespace | None
    raw: np.ndarray | None = None
    """The valid advantages before normalization."""

    def rows(self, start, stop):
        """The part for some of the responses."""
        arrays = [array[start:stop] for array in (self.advantages, self.returns, self.mask)]
        groups = self.groups and {k: v[start:stop] for k, v in vars(self.groups).items()}
        return Expected(*arrays, groups and SimpleNamespace(**groups))


def read(batch):
    """What a batch was given, the shape of its result, and its trajectories."""
    if isinstance(batch, dict):
        given, shape = batch, responses.result_shape(batch)
        trajectories = responses.trajectories(batch)
    else:
        given = {field.name: getattr(batch, field.name) for field in fields(batch)}
        shape, trajectories = np.shape(batch.rewards), rollouts.trajectories(batch)
    return {name: value for name, value in given.items() if value is not None}, shape, trajectories


def reference(batch, estimator, normalize=False):
    return references([batch], estimator, normalize)[0]


def references(batches, estimator, normalize=False):
    """The results of one call, which groups and normalization span."""
    parts = [read(batch) for batch in batches]
    everyone = [trajectory for *_, trajectories in parts for trajectory in trajectories]
    results = [_result(*part, estimator, everyone) for part in parts]
    if normalize and results:
        raw = np.concatenate([result.raw for result in results])
        flat = raw.size < 2 or raw.min() == raw.max()
        for r in results:
            r.advantages[r.mask] = 0 if flat else (r.raw - raw.mean()) / (raw.std(ddof=1) + 1e-8)
    return results


def _result(given, shape, trajectories, estimator, everyone):
    advantages, returns, mask = np.zeros(shape), np.zeros(shape), np.zeros(shape, bool)
    arrays = {name: np.asarray(given[name], float) for name in NUMBERS if name in given}
    for name in ("gamma", "lam", "value_lam"):
        if (value := getattr(estimator, name, None)) is not None:
            arrays[name] = np.broadcast_to(value, shape)
    groups = None
    if isinstance(estimator, GROUPED):
        like = np.shape(given["groups"])
        groups = SimpleNamespace(**{k: np.zeros(like, kind) for k, kind in STATISTICS.items()})

    for trajectory in trajectories:
        if groups is None:
            for episode in trajectory.episodes:
                for step, a, g in zip(episode, *outputs(estimator, episode, arrays), strict=True):
                    for at in step.places:
                        advantages[at], returns[at], mask[at] = a, g, True
            continue
        group = compared(estimator, trajectory, everyone)
        for at in trajectory.places:
            advantages[at], returns[at] = group.advantage, trajectory.score
            mask[at] = not (estimator.drop_ties and group.tied)
        for name in STATISTICS:
            for slot in trajectory.slots:
                getattr(groups, name)[slot] = getattr(group, name)

    mask &= np.asarray(given.get("loss_mask", True), bool)
    advantages[~mask] = returns[~mask] = 0
    return Expected(advantages, returns, mask, groups, advantages[mask])


def used_entries(batch, estimator):
    """For each numeric field that is given, the entries that must be finite."""
    given, _, trajectories = read(batch)
    used = {name: np.zeros(np.shape(given[name]), bool) for name in NUMBERS if name in given}
    for episode in (episode for trajectory in trajectories for episode in trajectory.episodes):
        if isinstance(estimator, GROUPED):
            entries = [entry for step in episode for entry in step.rewards]
        else:
            entries = entries_read(estimator, episode, "values" in given)
        for name, at in entries:
            used[name][at] = True
    return used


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
    assert (result.groups is None) == (expected.groups is None)
    for name in STATISTICS if expected.groups is not None else ():
        got, wanted = (np.asarray(getattr(r.groups, name), float) for r in (result, expected))
        assert got.shape == wanted.shape
        np.testing.assert_allclose(got, wanted, tolerance, tolerance, err_msg=f"groups.{name}")


def is_well_spread(*expected):
    """Whether normalizing these results leaves their rounding errors small."""
    raw = np.concatenate([[], *(result.raw for result in expected)])
    if raw.size < 2 or not raw.any():
        return True
    return raw.std() > 0.1 * max(1, np.abs(raw).max())


def assert_moments(result):
    """They describe the valid advantages of a result that is not normalized."""
    moments, numbers = result.moments, result.advantages[result.mask].astype(float)
    assert moments.count == numbers.size
    if numbers.size:
        assert (moments.minimum, moments.maximum) == (numbers.min(), numbers.max())
        rounding = 1e-13 * max(1, np.abs(numbers).max())
        assert moments.mean == pytest.approx(numbers.mean(), rel=1e-12, abs=rounding)
        assert moments.m2 == pytest.approx(numbers.var() * numbers.size, rel=1e-11, abs=rounding**2)
