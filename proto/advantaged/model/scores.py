"""The rules for responses' scores: weights, missing scores, trajectories and groups."""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from advantaged.model.arrays import FLOAT32, FLOAT64, Array, first_index, id_codes
from advantaged.model.batch import Batch
from advantaged.model.errors import InvalidRolloutError, NonFiniteError
from advantaged.model.result import GroupStats


class Scores:
    """The trajectories of a batch of responses, numbered in order of first appearance."""

    def __init__(self, batch: Batch) -> None:
        rows = np.arange(batch.trajectories)
        ids = batch.per_trajectory.get("trajectories")
        self.of_row = rows if ids is None else id_codes(ids)
        """Each row's trajectory."""
        self.last_rows = np.zeros(self.of_row.max(initial=-1) + 1, np.int64)
        np.maximum.at(self.last_rows, self.of_row, rows)
        tokens = batch.per_step.get("tokens")
        self.tokens = self.sums(batch.lengths if tokens is None else batch.sums(tokens))

        self.parts = np.where(self.tokens > 0, 0.0, np.nan)[:, None]
        """[trajectories, reward functions], with NaN where a function gave no score."""
        if (given := batch.per_trajectory.get("scores")) is not None:
            self._require_consistent(given, "skip_nan" in batch.options)
            self.parts = (given if given.ndim == 2 else given[:, None])[self.last_rows]
        self.weights = np.array(batch.options.get("weights", [1.0]))
        missing = np.isnan(self.parts)
        self.scored: Array = ~np.asarray(missing.all(axis=1))
        with np.errstate(all="ignore"):  # What overflows is refused with the answer.
            self.totals = (np.where(missing, 0, self.parts) * self.weights).sum(axis=1)
        """The weighted score, without token rewards."""

    def sums(self, per_row: Array | None) -> Array:
        return np.bincount(self.of_row, per_row, len(self.last_rows))

    def _require_consistent(self, scores: Array, skip_nan: bool) -> None:
        # Transposed, an index is (function, row) or (row,), which is the order of a batch's errors.
        given, last_rows = scores.T, self.last_rows[self.of_row]
        last, missing = given[..., last_rows], np.isnan(given)
        needed = (last_rows == np.arange(len(last_rows))) & (self.tokens > 0)[self.of_row]
        if not skip_nan and (missing & needed).any():
            problem = "is nan or None; pass a number, or skip_nan=True if it means no score"
            raise NonFiniteError("scores", problem, first_index(missing & needed))
        if (differs := (given != last) & (given != 0) & ~missing).any():
            index = first_index(differs)
            raise InvalidRolloutError(
                "scores",
                f"is {given[index]}, but its trajectory's last row has {last[index]}; an earlier "
                "row must hold that score, 0 or NaN. Pass a reward for one row as token_rewards",
                index,
            )


class Spread(NamedTuple):
    """For each trajectory, the statistics of some scores of its group."""

    size: Array
    mean: Array
    m2: Array
    lowest: Array
    highest: Array

    @classmethod
    def of(cls, scores: Array, included: Array, groups: Array) -> Self:
        """`groups` are numbered from 0."""
        codes, scores, count = groups[included], scores[included], groups.max(initial=-1) + 1
        lowest, highest = np.full(count, np.inf), np.full(count, -np.inf)
        np.minimum.at(lowest, codes, scores)
        np.maximum.at(highest, codes, scores)
        sizes = np.bincount(codes, minlength=count)
        # Measured from one member, large and near scores lose nothing.
        shifted = scores - lowest[codes]
        mean = np.bincount(codes, shifted, count) / sizes
        m2 = np.bincount(codes, (shifted - mean[codes]) ** 2, count)
        return cls(*(each[groups] for each in (sizes, mean + lowest, m2, lowest, highest)))

    @property
    def std(self) -> Array:
        return np.where(self.size > 1, np.sqrt(self.m2 / (self.size - 1)), np.nan)

    def rounding(self, epsilon: float) -> Array:
        return np.asarray(4 * epsilon * np.maximum(np.abs(self.lowest), np.abs(self.highest)))

    def tied(self, rounding: Array) -> Array:
        return np.asarray((self.size < 2) | (self.highest - self.lowest <= rounding))


class Groups:
    """The groups of a batch of responses, with an entry for each trajectory.

    Use it with NumPy's warnings off: an empty group has a mean of 0 / 0.
    """

    def __init__(self, batch: Batch) -> None:
        self.scores = scores = Scores(batch)
        of_row = id_codes(batch.per_trajectory["groups"])
        self.codes = of_row[scores.last_rows]
        if (differs := of_row != self.codes[scores.of_row]).any():
            problem = "differs from that of its trajectory's last row; give all its rows one group"
            raise InvalidRolloutError("groups", problem, first_index(differs))
        self.sizes = np.bincount(self.codes)[self.codes]
        self._require_size(batch.estimator.settings["group_size"])

        self.totals = scores.totals
        """S: the weighted score and the token rewards."""
        if (token_rewards := batch.per_step.get("token_rewards")) is not None:
            self.totals = self.totals + scores.sums(batch.sums(token_rewards))
        self.epsilon = float(
            np.finfo(FLOAT32 if "float32_scores" in batch.options else FLOAT64).eps
        )
        self.spread = Spread.of(self.totals, scores.scored, self.codes)
        self.tied = self.spread.tied(self.spread.rounding(self.epsilon))

    def batch_std(self) -> float:
        totals = self.totals[self.scores.scored]
        return float(totals.std(ddof=1)) if len(totals) > 1 else 0.0

    def stats(self, tied: Array) -> GroupStats:
        """With an entry for each row."""
        stats = GroupStats(self.spread.mean, self.spread.std, self.sizes, tied)
        return stats.map(lambda each: each[self.scores.of_row])

    def _require_size(self, group_size: int | str | None) -> None:
        if group_size is None and self.sizes.max(initial=0) == 1:
            raise InvalidRolloutError(
                "groups",
                "has no id that two trajectories share, so every advantage would be 0. Either the "
                "group is spread over actors, and its scores must be gathered into one call, or "
                "these ids name trajectories rather than prompts. If lone samples are expected, "
                "pass group_size='any'",
            )
        if isinstance(group_size, int) and (wrong := self.sizes != group_size).any():
            row = int(wrong[self.scores.of_row].argmax())
            raise InvalidRolloutError(
                "groups",
                f"is a group of {self.sizes[self.scores.of_row[row]]} trajectories, but group_size "
                f"is {group_size}; gather the whole group into one call (its scores are enough)",
                [row],
            )


def with_whole_view(batch: Batch) -> Batch:
    """The same groups, with what needs the whole batch settled, so that it can go in pieces."""
    with np.errstate(all="ignore"):
        batch_std = Groups(batch).batch_std()
    options = dict(batch.options)
    if batch.estimator.settings.get("scale") == "batch":
        options["batch_std"] = batch_std
    settings = batch.estimator.settings
    estimator = type(batch.estimator)(**settings | {"group_size": settings["group_size"] or "any"})
    return replace(batch, options=options, estimator=estimator)
