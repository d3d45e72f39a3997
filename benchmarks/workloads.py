"""The rollouts that are timed."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from advantaged.model import (
    GAE,
    GDPO,
    GRPO,
    RLOO,
    TD,
    UPGO,
    Estimator,
    MonteCarlo,
    NStep,
    Result,
    Retrace,
    Rollout,
    TotalReward,
    VTrace,
)

Shape = tuple[int, int]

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
_PER_STEP = ("rewards", "values", "terminated")


def label(shape: Shape) -> str:
    return f"{shape[0]} × {shape[1]}"


def default(shape: Shape) -> Rollout:
    """Time-major float32, with 1% episode ends."""
    rng = np.random.default_rng(0)
    rewards, values = rng.standard_normal((2, *shape), np.float32)
    return Rollout(
        rewards=rewards,
        values=values,
        last_values=rng.standard_normal(shape[1], np.float32),
        terminated=rng.random(shape, np.float32) < 0.01,
        autoreset="same_step",
    )


def sparse(shape: Shape) -> Rollout:
    """The same, with 1% of the rewards nonzero."""
    rollout = default(shape)
    paid = np.random.default_rng(1).random(shape, np.float32) < 0.01
    return replace(rollout, rewards=np.where(paid, rollout.rewards, np.float32(0)))


def chunks(rollout: Rollout, steps: int) -> list[Rollout]:
    return [
        replace(rollout, **{name: getattr(rollout, name)[t : t + steps] for name in _PER_STEP})
        for t in range(0, len(rollout.rewards), steps)
    ]


def responses(shape: Shape, tool_output: bool) -> dict[str, np.ndarray]:
    """Arguments of `from_responses`, for rows that are padded from a random length on.

    Half of the tokens are valid, or a third if tool output interrupts them.
    """
    length, width = shape
    rng = np.random.default_rng(1)
    mask = np.arange(length) < rng.integers(1, length, (width, 1), endpoint=True)
    if tool_output:
        run = max(length // 16, 1)
        mask &= (np.arange(length) + rng.integers(2 * run, size=(width, 1))) // run % 3 < 2
    return {
        "mask": mask,
        "scores": rng.standard_normal(width, np.float32),
        "values": rng.standard_normal(mask.shape, np.float32),
    }


def variants(shape: Shape, compute: Callable[..., Result]) -> dict[str, Callable[[], Result]]:
    """A call of `compute` for each estimator and option. The first is default GAE."""
    base, rows = default(shape), np.arange(shape[1])
    other = base.values[::-1].copy()
    cut, kept = np.roll(base.terminated, 7, axis=0), base.values > -1
    by_row = {name: getattr(base, name).T.copy() for name in _PER_STEP}
    with_next = {name: getattr(base, name) for name in (*_PER_STEP, "autoreset")}
    with_next["next_values"] = other
    padded, with_tools = (responses(shape, tool_output) for tool_output in (False, True))
    scored = {"mask": with_tools["mask"], "scores": with_tools["scores"], "groups": rows // 8}
    functions = np.random.default_rng(2).standard_normal((shape[1], 3), np.float32)
    functions[::5, 1] = np.nan
    several = scored | {"scores": functions, "weights": [1, 0.5, 0.1], "skip_nan": True}
    ratios = 0.1 * other
    # A batch of one trajectory has only a group of one, which the default refuses.
    size = {"group_size": "any"}

    def steps(estimator: Estimator | None = None, **fields: object) -> Callable[[], Result]:
        return partial(compute, replace(base, **fields), estimator or GAE())

    def built(constructor: Callable, estimator: Estimator, fields: dict) -> Callable[[], Result]:
        return lambda: compute(constructor(**fields), estimator)

    next_values = partial(built, Rollout.from_next_values)
    tokens = partial(built, Rollout.from_responses)
    return {
        "default": steps(),
        **{type(e).__name__: steps(e) for e in (TD(), NStep(n=5), MonteCarlo(), TotalReward())},
        "UPGO": steps(UPGO()),
        "VTrace": steps(VTrace(), log_ratios=ratios),
        "Retrace": next_values(Retrace(), with_next | {"log_ratios": ratios}),
        "GRPO": steps(GRPO(**size), groups=rows // 8),
        "RLOO": steps(RLOO(**size), groups=rows // 8),
        "γ = λ = 1": steps(GAE(1, 1)),
        "λ per trajectory": steps(GAE(lam=np.full((1, shape[1]), LAM))),
        "normalize": partial(compute, base, GAE(), normalize=True),
        "truncations": steps(truncated=cut, final_values=other),
        "next-step autoreset": steps(truncated=cut, autoreset="next_step", starts_with_reset=False),
        "next_values": next_values(GAE(), with_next),
        "batch-major": steps(time_axis=1, **by_row),
        "float64": steps(rewards=base.rewards.astype(float), values=base.values.astype(float)),
        "random loss_mask": steps(loss_mask=kept),
        'random mask, "drop"': steps(mask=kept, masked_rewards="drop"),
        'random mask, "carry"': steps(mask=kept, masked_rewards="carry"),
        "tokens: padding": tokens(GAE(), padded),
        "tokens: tool output": tokens(GAE(), with_tools),
        "tokens: token_rewards": tokens(
            GAE(), with_tools | {"token_rewards": by_row["rewards"] * with_tools["mask"]}
        ),
        "tokens: loss_mask": tokens(GAE(), with_tools | {"loss_mask": with_tools["values"] > -1}),
        "tokens: turns": tokens(GAE(), with_tools | {"turns": "mask"}),
        "tokens: trajectories": tokens(
            GAE(), with_tools | {"trajectories": rows // 4, "scores": functions[rows // 4, 0]}
        ),
        "tokens: GRPO": tokens(GRPO(**size), scored),
        "tokens: GRPO, every option": tokens(
            GRPO("others", baseline="length", drop_ties=True, **size), several
        ),
        "tokens: GDPO of 3 functions": tokens(GDPO(**size), several),
    }
