"""Trajectories' scores, compared within their groups."""

import numpy as np

from advantaged.engine.steps import Steps
from advantaged.model.arrays import Array, id_codes
from advantaged.model.errors import InvalidRolloutError


class GroupScores:
    """Float64 vectors with an entry for each trajectory that has a valid step."""

    def __init__(self, steps: Steps, group_size: int | None) -> None:
        self._steps = steps
        rewards, offsets = steps["rewards"], steps.offsets
        if offsets is None:
            counts = np.ones(steps.shape[1]) if steps.valid is None else steps.valid.any(axis=0)
        elif steps.valid is None or steps.kept is not None:
            counts = np.diff(offsets)
        else:
            counts = np.diff(np.flatnonzero(steps.valid).searchsorted(offsets))
        self._present = present = np.flatnonzero(counts)
        if offsets is None:
            self.scores = rewards.sum(axis=0)[present]
        else:
            self.scores = np.add.reduceat(rewards[:, 0], offsets[present])

        codes = id_codes(steps.batch.per_trajectory["groups"][present])
        sizes = np.bincount(codes)
        self.sizes = sizes[codes]
        if group_size is not None and (wrong := self.sizes != group_size).any():
            raise InvalidRolloutError(
                "groups",
                f"is a group of {self.sizes[wrong][0]} trajectories with a valid step, but "
                f"group_size is {group_size}; gather the whole group first (its scores are "
                "enough: rewards=scores[None])",
                present[wrong][:1],
            )
        # Measured from one member, equal scores give exact zeros.
        member = np.empty(len(sizes))
        member[codes] = self.scores
        shifted = self.scores - member[codes]
        self.centred = shifted - (np.bincount(codes, shifted) / sizes)[codes]
        squares = np.bincount(codes, self.centred**2)
        squares += squares * 0  # Dividing by an overflow must not pass for zero.
        self.std = np.sqrt(squares / np.maximum(sizes - 1, 1))[codes]

    def spread(self, numbers: Array) -> Array:
        """Each trajectory's number at each of its valid steps."""
        steps = self._steps
        each = np.zeros(steps.batch.trajectories, steps.batch.dtype)
        each[self._present] = numbers
        if steps.offsets is None:
            spread = np.tile(each, (steps.shape[0], 1))
        else:
            spread = np.repeat(each, np.diff(steps.offsets))
        if steps.valid is not None and steps.kept is None:
            spread[~steps.valid] = 0
        return spread
