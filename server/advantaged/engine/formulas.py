"""Each estimator that follows time, as its formula over resolved steps.

A formula gives advantages and returns. None for the returns stands for advantages + values. Every
input that it reads must reach an output, since finite outputs are the proof of finite inputs.
"""

from collections.abc import Callable

import numpy as np

from advantaged.engine.scan import scan, window_sums
from advantaged.engine.steps import Steps
from advantaged.model import GAE, TD, UPGO, MonteCarlo, NStep, Retrace, TotalReward, VTrace
from advantaged.model.arrays import Array

Outputs = tuple[Array, Array | None]


def residuals(steps: Steps) -> Array:
    """δ_t = r_t + γ W_t − V_t."""
    delta = steps.discounted_bootstraps()
    delta -= steps["values"]  # Before the reward, since large and near values cancel exactly.
    delta += steps["rewards"]
    return delta


def rewards_and_final_values(steps: Steps) -> Array:
    """r_t, plus γ W_t where an episode or the rollout ends."""
    terms = steps.discounted_bootstraps(only_at_ends=True)
    terms += steps["rewards"]
    return terms


def ratios(steps: Steps) -> Array:
    """ρ_t = π(a_t) / μ(a_t). It is NaN for an infinite logarithm, which clipping would hide."""
    log_ratios = steps["log_ratios"]
    return np.asarray(np.exp(log_ratios) + 0 * log_ratios)


def gae(steps: Steps) -> Outputs:
    """A_t = δ_t + γλ A_{t+1}."""
    delta, returns = residuals(steps), None
    if steps["value_lam"] is not None:
        returns = scan(delta.copy(), steps.decay(steps["gamma"] * steps["value_lam"]))
        returns += steps["values"]
    return scan(delta, steps.decay(steps["gamma"] * steps["lam"])), returns


def td(steps: Steps) -> Outputs:
    """A_t = δ_t."""
    return residuals(steps), None


def n_step(steps: Steps) -> Outputs:
    """A_t = Σ_{l<n} γ^l r_{t+l} + γ^n W_{t+n−1} − V_t, cut short at an episode's end."""
    last_terms = steps.discounted_bootstraps()
    last_terms += steps["rewards"]
    terms = rewards_and_final_values(steps)
    returns = window_sums(terms, steps.decay(steps["gamma"]), steps["n"], last_terms)
    returns -= steps["values"]
    return returns, None


def monte_carlo(steps: Steps) -> Outputs:
    """G_t = r_t + γ G_{t+1}, and A_t = G_t − V_t."""
    returns = scan(rewards_and_final_values(steps), steps.decay(steps["gamma"]))
    return returns - steps.inputs.get("values", 0), returns


def total_reward(steps: Steps) -> Outputs:
    """The G of each episode's first step, undiscounted, at all of its steps."""
    to_go = scan(rewards_and_final_values(steps), steps.decay(1.0))
    # A scan of the reversed rows hands each first step's total down.
    follows = np.roll(steps.decay(1.0), 1, axis=0)[::-1].copy()
    totals = scan(to_go[::-1] * (1 - follows), follows)[::-1]
    return totals.copy(), totals.copy()


def v_trace(steps: Steps) -> Outputs:
    """D_t = ρ_t δ_t + γλ c_t D_{t+1}, and A_t = ρ^pg_t (δ_t + γλ D_{t+1})."""
    rho, delta = ratios(steps), residuals(steps)
    decay = steps.decay(steps["gamma"] * steps["lam"])
    corrections = scan(
        np.minimum(rho, steps["rho_clip"]) * delta, np.minimum(rho, steps["c_clip"]) * decay
    )
    delta[:-1] += decay[:-1] * corrections[1:]
    delta *= np.minimum(rho, steps["pg_rho_clip"])
    return delta, corrections + steps["values"]


def retrace(steps: Steps) -> Outputs:
    """A_t = δ_t + γλ min(1, ρ_{t+1}) A_{t+1}."""
    traces, delta = np.minimum(ratios(steps), 1), residuals(steps)
    delta[:1] += 0 * traces[:1]  # No step comes before these, yet they too must be finite.
    decay = steps.decay(steps["gamma"] * steps["lam"])
    decay[:-1] *= traces[1:]
    return scan(delta, decay), None


def upgo(steps: Steps) -> Outputs:
    """A_t = δ_t + γ A_{t+1} if δ_{t+1} ≥ 0, and otherwise δ_t."""
    delta, decay = residuals(steps), steps.decay(steps["gamma"])
    decay[:-1] *= delta[1:] >= 0
    return scan(delta, decay), None


FORMULAS: dict[type, Callable[[Steps], Outputs]] = {
    GAE: gae,
    TD: td,
    NStep: n_step,
    MonteCarlo: monte_carlo,
    TotalReward: total_reward,
    VTrace: v_trace,
    Retrace: retrace,
    UPGO: upgo,
}
