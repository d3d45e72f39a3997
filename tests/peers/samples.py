"""Seeded random rollouts, in our convention and in the forms that peers take."""

from dataclasses import dataclass

import numpy as np

from advantaged.client import Rollout

SHAPES = [(1, 3), (128, 8), (2048, 1), (24, 4096)]
DISCOUNTS = [(0.99, 0.95), (1.0, 1.0), (0.9, 0.0)]


@dataclass
class Sample:
    """Time-major. A step may be both terminated and truncated."""

    rewards: np.ndarray
    values: np.ndarray
    final_values: np.ndarray
    log_ratios: np.ndarray
    last_values: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray

    @classmethod
    def of(cls, shape, dtype=np.float32):
        rng = np.random.default_rng(shape)
        numbers = rng.standard_normal((4, *shape)).astype(dtype)
        last_values = rng.standard_normal(shape[1:]).astype(dtype)
        return cls(*numbers, last_values, *rng.random((2, *shape)) < 0.02)

    def rollout(self):
        return Rollout(**vars(self), autoreset="same_step")

    @property
    def done(self):
        return self.terminated | self.truncated

    @property
    def values_after(self):
        """The next row's value, even where that row starts another episode."""
        return np.concatenate([self.values[1:], self.last_values[None]])

    @property
    def next_values(self):
        """V(s') of each transition."""
        return np.where(self.done, self.final_values, self.values_after)

    def folded_rewards(self, gamma):
        """For a peer with one kind of episode end: a time limit's bootstrap joins the reward."""
        return self.rewards + gamma * self.final_values * (self.truncated & ~self.terminated)
