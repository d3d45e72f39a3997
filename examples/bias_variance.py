"""What λ, n and short chunks do to an advantage estimate, where the truth is known exactly.

A walker moves around a ring of states and earns noisy rewards. The true advantage of a move from s
to s' is A = r(s') + γV(s') − V(s), and a linear system gives V. The service sees only sampled
rewards and a critic that is wrong on purpose.

Needs a running `advantaged serve`, and: pip install matplotlib
"""

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from advantaged.client import GAE, AdvantagedError, Client, NStep, Result, Rollout

STATES = 12
GAMMA = 0.95
REWARD_NOISE = 0.5
STEPS = 256  # These are measured.
TAIL = 256  # These follow, so that the end of the rollout is too far away to matter.

LAMBDAS = (0.0, 0.2, 0.4, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 1.0)
HORIZONS = (1, 2, 4, 8, 16, 32, 64)
CHUNK_STEPS = (1, 2, 4, 8, 16, 32, 64)
CHUNK_ESTIMATOR = GAE(gamma=GAMMA, lam=0.95)

# TRANSITIONS[s, s'] is the chance of that move, and REWARDS[s'] the mean reward for arriving.
TRANSITIONS = 0.6 * np.roll(np.eye(STATES), 1, 1) + 0.4 * np.roll(np.eye(STATES), -1, 1)
REWARDS = 0.5 + 0.5 * np.cos(2 * np.pi * np.arange(STATES) / STATES)
TRUE_VALUES = np.linalg.solve(np.eye(STATES) - GAMMA * TRANSITIONS, TRANSITIONS @ REWARDS)
# Like a critic early in training, it has learned only part of the value.
CRITIC = 0.7 * TRUE_VALUES


class Error(NamedTuple):
    squared_bias: float
    variance: float

    @property
    def squared(self) -> float:
        return self.squared_bias + self.variance


@dataclass
class Walks:
    states: np.ndarray  # [T + 1, walkers]
    rewards: np.ndarray  # [T, walkers]

    @classmethod
    def sample(cls, walkers: int, seed: int) -> "Walks":
        rng = np.random.default_rng(seed)
        thresholds = TRANSITIONS.cumsum(axis=1)
        rows = [rng.integers(STATES, size=walkers)]
        for _ in range(STEPS + TAIL):
            rows.append((rng.random((walkers, 1)) < thresholds[rows[-1]]).argmax(axis=1))
        states = np.stack(rows)
        return cls(states, rng.normal(REWARDS[states[1:]], REWARD_NOISE))

    def chunks(self, steps: int) -> list[Rollout]:
        values = CRITIC[self.states]
        return [
            Rollout(
                rewards=self.rewards[start : start + steps],
                values=values[start : start + steps],
                last_values=values[start + steps],
            )
            for start in range(0, STEPS + TAIL, steps)
        ]

    def error(self, result: Result) -> Error:
        """The bias and variance of each move's estimates, averaged over the moves made."""
        here, there = self.states[:STEPS], self.states[1 : STEPS + 1]
        truth = REWARDS[there] + GAMMA * TRUE_VALUES[there] - TRUE_VALUES[here]
        # The critic's error at s shifts every move from s alike. That is a baseline, which leaves
        # a policy gradient unbiased, so it is not counted.
        baseline = TRUE_VALUES[here] - CRITIC[here]
        errors = (result.advantages[:STEPS] - baseline - truth).ravel()
        moves = (here * STATES + there).ravel()
        bias = np.bincount(moves, errors)[moves] / np.bincount(moves)[moves]
        return Error(float(np.mean(bias**2)), float(np.mean((errors - bias) ** 2)))


@dataclass
class Sweeps:
    by_lambda: dict[float, Error]
    by_horizon: dict[float, Error]
    uncut: Error
    chunked: dict[float, Error]
    streamed: dict[float, Error]


def streamed(client: Client, chunks: list[Rollout], walkers: int) -> Result:
    with client.stream(CHUNK_ESTIMATOR, batch_shape=walkers) as stream:
        results = [result for chunk in chunks for result in stream.push(chunk)]
        return Result.concat(results + stream.flush())


def sweep(client: Client, walkers: int, seed: int) -> Sweeps:
    walks = Walks.sample(walkers, seed)
    [whole] = walks.chunks(STEPS + TAIL)
    cuts = {steps: walks.chunks(steps) for steps in CHUNK_STEPS}
    return Sweeps(
        by_lambda={
            lam: walks.error(client.compute(whole, GAE(gamma=GAMMA, lam=lam))) for lam in LAMBDAS
        },
        by_horizon={
            n: walks.error(client.compute(whole, NStep(gamma=GAMMA, n=n))) for n in HORIZONS
        },
        uncut=walks.error(client.compute(whole, CHUNK_ESTIMATOR)),
        chunked={
            steps: walks.error(Result.concat(client.pipeline(chunks, CHUNK_ESTIMATOR)))
            for steps, chunks in cuts.items()
        },
        streamed={
            steps: walks.error(streamed(client, chunks, walkers)) for steps, chunks in cuts.items()
        },
    )


def report(sweeps: Sweeps) -> None:
    for title, errors in (
        ("GAE, by λ", sweeps.by_lambda),
        ("NStep, by n", sweeps.by_horizon),
        ("each chunk alone, by steps", sweeps.chunked),
        ("client.stream, by steps", sweeps.streamed),
    ):
        print(f"{title:>26}    bias²  variance  squared error")
        for x, error in errors.items():
            print(f"{x:26g} {error.squared_bias:8.3f} {error.variance:9.3f} {error.squared:14.3f}")


def plot(sweeps: Sweeps) -> Figure:
    figure = Figure(figsize=(11.5, 3.8), layout="constrained")
    left, middle, right = figure.subplots(1, 3, sharey=True)
    for axes, errors in ((left, sweeps.by_lambda), (middle, sweeps.by_horizon)):
        axes.plot(list(errors), [e.squared_bias for e in errors.values()], "o-", label="bias²")
        axes.plot(list(errors), [e.variance for e in errors.values()], "s-", label="variance")
        axes.plot(list(errors), [e.squared for e in errors.values()], "k^-", label="squared error")
    left.set(title="GAE", xlabel="λ", ylabel="mean square, against the true advantage")
    middle.set(title="NStep", xlabel="n")

    for errors, style, label in (
        (sweeps.chunked, "C3o-", "bias², each chunk alone"),
        (sweeps.streamed, "C2o", "bias², client.stream"),
    ):
        right.plot(list(errors), [e.squared_bias for e in errors.values()], style, label=label)
    right.axhline(sweeps.uncut.squared_bias, color="gray", ls="--", zorder=1, label="bias², uncut")
    right.set(title=f"GAE in chunks, λ = {CHUNK_ESTIMATOR.lam}", xlabel="steps in a chunk")

    for axes, ticks in ((middle, HORIZONS), (right, CHUNK_STEPS)):
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, [str(tick) for tick in ticks])
    for axes in (left, middle, right):
        axes.grid(alpha=0.3)
    left.legend(loc="center left")
    middle.legend(loc="lower left", bbox_to_anchor=(0, 0.32), fontsize="small")
    right.legend()
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="localhost:50051")
    parser.add_argument("--output", type=Path, default=Path(), help="the folder for the picture")
    parser.add_argument("--walkers", type=int, default=1024)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)

    try:
        with Client(options.target) as client:
            sweeps = sweep(client, options.walkers, options.seed)
    except AdvantagedError as error:
        sys.exit(str(error))
    report(sweeps)
    picture = options.output / "bias_variance.png"
    plot(sweeps).savefig(picture, dpi=110)
    print(f"wrote {picture}")


if __name__ == "__main__":
    main()
