"""The rollouts that are timed."""

from dataclasses import replace

import numpy as np

from advantaged.cli.load import random_rollout
from advantaged.model import GAE, GRPO, RLOO, TD, MonteCarlo, NStep, Rollout, TotalReward, VTrace

# Atari, MuJoCo, Procgen, Isaac Lab, PufferLib, RLHF and long reasoning.
SHAPES = [(128, 8), (2048, 1), (256, 64), (24, 4096), (64, 8192), (512, 1024), (8192, 256)]
OTHER_SHAPES = [
    (5, 16),
    (400, 20),
    (1000, 100),
    (50, 3001),
    (300_000, 1),
    (30_000, 12),
    (1500, 700),
]
GAMMA, LAM = 0.99, 0.95


def label(shape: tuple[int, int]) -> str:
    return f"{shape[0]} × {shape[1]}"


def default(shape: tuple[int, int]) -> Rollout:
    return random_rollout(*shape, GAE())


def batch_major(rollout: Rollout) -> Rollout:
    arrays = {name: getattr(rollout, name).T.copy() for name in ("rewards", "values", "terminated")}
    return replace(rollout, time_axis=1, **arrays)


def responses(shape: tuple[int, int], turns: bool) -> Rollout:
    """Token batches, padded from a random length on. With `turns`, tool output interrupts them."""
    length, width = shape
    rng, base = np.random.default_rng(1), batch_major(default(shape))
    mask = np.arange(length) < rng.integers(length // 4, length, (width, 1), endpoint=True)
    if turns:
        run = max(length // 16, 1)
        mask &= (np.arange(length) + rng.integers(3 * run, size=(width, 1))) // run % 3 > 0
    return Rollout.from_responses(mask=mask, scores=base.last_values, values=base.values)


def variants(shape: tuple[int, int]) -> dict[str, tuple]:
    """The arguments of `compute` for each feature: rollout, estimator and normalize."""
    base = default(shape)
    cut = np.roll(base.terminated, 7, axis=0)
    estimators = [TD(), NStep(n=5), MonteCarlo(), TotalReward(), VTrace(), GRPO(), RLOO()]
    rollouts = {
        "truncations": replace(base, truncated=cut, final_values=base.values[::-1].copy()),
        "next-step autoreset": replace(
            base, truncated=cut, autoreset="next_step", starts_with_reset=False
        ),
        "batch-major": batch_major(base),
        "float64": replace(
            base, rewards=base.rewards.astype(float), values=base.values.astype(float)
        ),
        "padded mask": responses(shape, turns=False),
        "multi-turn mask": responses(shape, turns=True),
        "random time-major mask": replace(base, mask=base.values > -1),
    }
    return {
        "default": (base, GAE(), False),
        **{type(e).__name__: (random_rollout(*shape, e), e, False) for e in estimators},
        **{name: (rollout, GAE(), False) for name, rollout in rollouts.items()},
        "γ = λ = 1": (base, GAE(1, 1), False),
        "λ per trajectory": (base, GAE(lam=np.full((1, shape[1]), LAM)), False),
        "normalize": (base, GAE(), True),
    }
