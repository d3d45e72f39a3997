"""Each estimator as its formula over resolved steps.

A formula gives advantages and returns. None for the returns stands for advantages + values.
"""

from functools import singledispatch

import numpy as np

from advantaged.engine.groups import GroupScores
from advantaged.engine.scan import scan, window_sums
from advantaged.engine.steps import Steps
from advantaged.model import GAE, GRPO, RLOO, TD, Estimator, MonteCarlo, NStep, TotalReward, VTrace
from advantaged.model.arrays import Array

Outputs = tuple[Array, Array | None]


def residuals(steps: Steps) -> Array:
    """δ_t = r_t + γ W_t − V_t."""
    values = steps["values"]
    delta = steps.discounted_next(values, steps.setting("gamma"))
    delta -= values  # Before the reward, since large and near values cancel exactly.
    delta += steps["rewards"]
    return delta


def rewards_to_go(steps: Steps, gamma: float | Array) -> Array:
    """G_t = r_t + γ G_{t+1}, where G after the end of a trace is its bootstrap."""
    terms = steps.discounted_next(None, gamma)
    terms += steps["rewards"]
    return scan(terms, steps.decay(gamma))


@singledispatch
def formula(estimator: Estimator, steps: Steps) -> Outputs:
    raise TypeError(f"{type(estimator).__name__} has no formula")


@formula.register
def _gae(estimator: GAE, steps: Steps) -> Outputs:
    gamma, delta = steps.setting("gamma"), residuals(steps)
    returns = None
    if estimator.value_lam is not None:
        returns = scan(delta.copy(), steps.decay(gamma * steps.setting("value_lam")))
        returns += steps["values"]
    return scan(delta, steps.decay(gamma * steps.setting("lam"))), returns


@formula.register
def _td(estimator: TD, steps: Steps) -> Outputs:
    return residuals(steps), None


@formula.register
def _n_step(estimator: NStep, steps: Steps) -> Outputs:
    return window_sums(residuals(steps), steps.decay(steps.setting("gamma")), estimator.n), None


@formula.register
def _monte_carlo(estimator: MonteCarlo, steps: Steps) -> Outputs:
    returns = rewards_to_go(steps, steps.setting("gamma"))
    return returns - steps["values"] if "values" in steps else returns.copy(), returns


@formula.register
def _total_reward(estimator: TotalReward, steps: Steps) -> Outputs:
    # Each episode's first step holds its total. A scan of the reversed rows hands that down.
    to_go = rewards_to_go(steps, 1.0)
    follows = np.roll(steps.decay(1.0), 1, axis=0)[::-1].copy()
    totals = scan(to_go[::-1] * (1 - follows), follows)[::-1]
    return totals.copy(), totals.copy()


@formula.register
def _v_trace(estimator: VTrace, steps: Steps) -> Outputs:
    log_ratios = steps["log_ratios"]
    ratios = np.exp(log_ratios)
    ratios += log_ratios * 0  # Clipping must not hide an infinity.
    delta = residuals(steps)
    decay = steps.decay(steps.setting("gamma") * steps.setting("lam"))
    corrections = scan(
        np.minimum(ratios, estimator.rho_clip) * delta, np.minimum(ratios, estimator.c_clip) * decay
    )
    delta[:-1] += decay[:-1] * corrections[1:]
    delta *= np.minimum(ratios, estimator.pg_rho_clip)
    return delta, corrections + steps["values"]


@formula.register
def _grpo(estimator: GRPO, steps: Steps) -> Outputs:
    groups = GroupScores(steps, estimator.group_size)
    scale = groups.std + 1e-6 if estimator.scale else 1.0
    return groups.spread(groups.centred / scale), groups.spread(groups.scores)


@formula.register
def _rloo(estimator: RLOO, steps: Steps) -> Outputs:
    groups = GroupScores(steps, estimator.group_size)
    others = np.maximum(groups.sizes - 1, 1)
    return groups.spread(groups.centred * groups.sizes / others), groups.spread(groups.scores)
