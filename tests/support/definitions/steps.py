"""Trajectories as lists of steps, and what the estimators that are not of groups make of them."""

import math
from dataclasses import dataclass, field

from advantaged.model import GAE, TD, UPGO, MonteCarlo, NStep, Retrace, TotalReward, VTrace


@dataclass
class Step:
    """One decision. An entry is the name of one of the caller's arrays and an index into it."""

    places: list
    """The indices that get its outputs. Its value, ratio, γ and λ are those at the first."""
    rewards: list
    """The entries whose sum is its reward."""
    bootstrap: tuple | None = None
    """The entry that holds W; None after a termination."""
    score: float = 0.0
    """What it earns beside `rewards`."""


@dataclass
class Trajectory:
    episodes: list
    """Each is a list of steps, and none is empty."""
    slots: list
    """Its indices in `groups`."""
    group: object = None
    score: float | None = None
    functions: list = field(default_factory=list)
    """The weight and the score, or None, of each reward function."""
    epsilon: float = 0.0

    @property
    def places(self):
        return [place for episode in self.episodes for step in episode for place in step.places]


def entries_read(estimator, episode, with_values):
    """The entries of an episode that must be finite."""
    sums_rewards = isinstance(estimator, MonteCarlo | TotalReward)
    for step in episode:
        yield from step.rewards
        if with_values and not isinstance(estimator, TotalReward):
            yield "values", step.places[0]
        if step.bootstrap and (step is episode[-1] or not sums_rewards):
            yield step.bootstrap
        if isinstance(estimator, VTrace | Retrace):
            yield "log_ratios", step.places[0]


def outputs(estimator, episode, arrays):
    """The advantages and the returns of an episode's steps."""

    def each(name):
        return [float(arrays[name][step.places[0]]) for step in episode]

    def bootstrap(t):
        entry = episode[t].bootstrap
        return float(arrays[entry[0]][entry[1]]) if entry else 0.0

    length = len(episode)
    times = range(length)
    r = [math.fsum([s.score, *(arrays[name][at] for name, at in s.rewards)]) for s in episode]
    if isinstance(estimator, TotalReward):
        total = [math.fsum(r) + bootstrap(-1)] * length
        return total, total

    gamma = each("gamma")
    v = each("values") if "values" in arrays else [0.0] * length
    if isinstance(estimator, MonteCarlo | NStep):
        stops = [min(t + getattr(estimator, "n", length), length) for t in times]
        g = [_sum([*r[t:end], bootstrap(end - 1)], gamma[t:end]) for t, end in enumerate(stops)]
        return [g[t] - v[t] for t in times], g

    delta = [r[t] + gamma[t] * bootstrap(t) - v[t] for t in times]

    def traced(terms, traces):
        hops = [gamma[t] * traces[t] for t in times[:-1]]
        return [_sum(terms[t:], hops[t:]) for t in times]

    def plus_values(numbers):
        return [numbers[t] + v[t] for t in times]

    if isinstance(estimator, TD):
        return delta, plus_values(delta)
    if isinstance(estimator, UPGO):
        a = traced(delta, [later >= 0 for later in delta[1:]])
        return a, plus_values(a)
    lam = each("lam")
    if isinstance(estimator, GAE):
        value_lam = each("value_lam") if "value_lam" in arrays else lam
        return traced(delta, lam), plus_values(traced(delta, value_lam))
    ratios = [math.exp(x) for x in each("log_ratios")]
    if isinstance(estimator, Retrace):
        a = traced(delta, [lam[t] * min(1, ratios[t + 1]) for t in times[:-1]])
        return a, plus_values(a)
    assert isinstance(estimator, VTrace)
    d = traced(
        [min(ratios[t], estimator.rho_clip) * delta[t] for t in times],
        [lam[t] * min(ratios[t], estimator.c_clip) for t in times],
    )
    ahead = [delta[t] + gamma[t] * lam[t] * [*d, 0][t + 1] for t in times]
    return [min(ratios[t], estimator.pg_rho_clip) * ahead[t] for t in times], plus_values(d)


def _sum(terms, hops):
    """The terms, each weighted by the product of the hops before it."""
    total, weight = terms[0], 1.0
    for term, hop in zip(terms[1:], hops, strict=True):
        weight *= hop
        total += weight * term
    return total
