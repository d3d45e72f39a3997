"""Runs that send rollouts, and work out from the results what their figures should be."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import psutil
import pytest

from advantaged.client import GRPO, NonFiniteError, Rollout, VTrace
from tests.support.servers import run_cli


class Run:
    def __init__(self, seed, offset=0.0):
        self._rng, self._offset = np.random.default_rng(seed), offset
        self.forget()

    def forget(self):
        self._kept = {name: [] for name in ("rewards", "advantages", "returns", "values")}
        self._counts, self._refusals = Counter(), Counter()

    def rollout(self, length=32, width=4):
        rewards, values, log_ratios = self._rng.normal(0.3, 1, (3, length, width))
        return Rollout(
            rewards=rewards,
            values=values + self._offset,
            last_values=self._offset,
            terminated=self._rng.random((length, width)) < (0 if self._offset else 0.1),
            autoreset="same_step",
            log_ratios=log_ratios,
        )

    def send_steps(self, client, count, **shape):
        rollouts = [self.rollout(**shape) for _ in range(count)]
        results = client.pipeline(rollouts, VTrace(gamma=1.0))
        for rollout, result in zip(rollouts, results, strict=True):
            self.keep(rollout, result)

    def keep(self, rollout, result):
        arrays = rollout.rewards, result.advantages, result.returns, rollout.values
        for kept, array in zip(self._kept.values(), arrays, strict=True):
            kept.extend(array[result.mask])
        self._counts.update(
            episodes=rollout.terminated.sum(),
            ratios=result.mask.sum(),
            clipped=(rollout.log_ratios[result.mask] > 0).sum(),
        )

    def send_responses(self, client, count):
        for _ in range(count):
            scores = self._rng.integers(0, 2, (8, 3)).astype(float)
            mask = np.arange(10) < self._rng.integers(1, 11, (24, 1))
            groups = np.arange(24) // 3
            rollout = Rollout.from_responses(mask=mask, scores=scores.ravel(), groups=groups)
            self._kept["advantages"].extend(client.compute(rollout, GRPO()).advantages[mask])
            self._kept["rewards"].extend(scores.ravel())
            self._counts.update(episodes=24, groups=8, tied=(np.ptp(scores, axis=1) == 0).sum())

    def send_nan(self, client, actor, count):
        rollout = replace(self.rollout(2, 1), rewards=np.full((2, 1), np.nan))
        for future in [client.submit(rollout, VTrace()) for _ in range(count)]:
            assert isinstance(future.exception(), NonFiniteError)
        self._refusals[actor] += count

    def figures(self):
        rewards, advantages, returns, values = map(np.array, self._kept.values())
        counts = self._counts
        return {
            "steps": len(advantages),
            "episodes": counts["episodes"],
            "reward_mean": rewards.sum() / len(advantages),
            "advantage_mean": advantages.mean(),
            "advantage_std": advantages.std(ddof=1),
            "explained_variance": (
                1 - (returns - values).var() / returns.var() if len(values) else None
            ),
            "tied_groups": counts["tied"] / counts["groups"] if counts["groups"] else None,
            "clipped_ratios": counts["clipped"] / counts["ratios"] if counts["ratios"] else None,
            "refusals": dict(self._refusals),
        }

    def expected(self):
        return {
            name: figure and pytest.approx(figure, rel=1e-6, abs=1e-7)
            for name, figure in self.figures().items()
        }


def top(*replicas):
    done = run_cli("top", "--json", *(replica.metrics_url for replica in replicas))
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["runs"]


def workers_of(server):
    children = psutil.Process(server.process.pid).children()
    return [child for child in children if "spawn_main" in " ".join(child.cmdline())]
