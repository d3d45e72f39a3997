"""The estimators that compare trajectories' scores within their groups, in float64."""

import math

import numpy as np

from advantaged.engine.tally import Tally
from advantaged.model import GDPO, GRPO, RLOO, Moments, NonFiniteError
from advantaged.model.arrays import Array, first_index
from advantaged.model.batch import Batch, Estimate
from advantaged.model.scores import Groups, Spread

_RLOO = GRPO(scale=False, baseline="others")


def estimate_groups(batch: Batch, tallies: list[Tally] | None) -> Estimate:
    """The answer to a batch of responses: each trajectory's numbers at each of its steps."""
    estimator = batch.estimator
    assert isinstance(estimator, GRPO | RLOO | GDPO)
    with np.errstate(all="ignore"):
        groups = Groups(batch)
        scores, tied = groups.scores, groups.tied
        if isinstance(estimator, GDPO):
            advantages, tied = _gdpo(groups, estimator.eps)
        else:
            settings = _RLOO if isinstance(estimator, RLOO) else estimator
            advantages = _grpo(groups, settings, batch.options.get("batch_std"))

        kept = scores.scored & ~tied if estimator.drop_ties else scores.scored
        of_step = batch.spread(scores.of_row)
        counts = kept[of_step] * batch.per_step.get(
            "trained_tokens", batch.per_step.get("tokens", True)
        )
        mask = counts > 0
        advantages, returns = (
            np.where(mask, each[of_step], 0).astype(batch.dtype)
            for each in (advantages, groups.totals)
        )
        moments = Moments.of(advantages, counts)
        finite = np.isfinite(groups.spread.m2).all() and np.isfinite(returns).all()
        if not (finite and math.isfinite(moments.m2)):
            raise _diagnose(batch)
        stats = groups.stats(tied)
    if tallies is not None:
        trained = np.unique(of_step[mask])
        tallies.append(
            Tally(
                moments,
                episodes=len(trained),
                reward_sum=float(groups.totals[trained].sum()),
                groups=int(groups.codes.max()) + 1,
                tied_groups=len(np.unique(groups.codes[tied])),
            )
        )
    return Estimate(advantages, returns, None if mask.all() else mask, moments, stats)


def _grpo(groups: Groups, settings: GRPO, batch_std: float | None) -> Array:
    """(S − baseline) / scale."""
    spread, scored = groups.spread, groups.scores.scored
    # Measured from one member, large and near scores lose nothing.
    shifted = np.where(scored, groups.totals - spread.lowest, 0)
    weights = groups.scores.tokens * scored if settings.baseline == "length" else scored
    means = np.bincount(groups.codes, shifted * weights) / np.bincount(groups.codes, weights)
    centred = shifted - means[groups.codes]
    if settings.baseline == "others":
        centred *= spread.size / (spread.size - 1)

    scale: Array | float
    match settings.scale:
        case False:
            scale = 1.0
        case True:
            scale = spread.std + settings.eps
        case "batch":
            scale = (groups.batch_std() if batch_std is None else batch_std) + settings.eps
            scale += 0 * scale  # Dividing by an overflow must not pass for zero.
        case "mean":
            scale = np.where(spread.mean > spread.rounding(groups.epsilon), spread.mean, np.inf)
        case "others":
            scale = _scale_by_others(groups, settings.eps)
    return np.where(groups.tied, 0, centred / scale)


def _scale_by_others(groups: Groups, eps: float) -> Array:
    """The std of the group's other scores + eps, or 1 if those are tied."""
    spread, totals, scored = groups.spread, groups.totals, groups.scores.scored
    m2 = spread.m2 - (totals - spread.mean) ** 2 * spread.size / (spread.size - 1)
    scale = np.sqrt(m2 / (spread.size - 2)) + eps
    # Only a group's extremes can leave the others tied, or make that subtraction cancel.
    for extreme in (spread.lowest, spread.highest):
        holders = np.flatnonzero(scored & (totals == extreme))
        included = scored.copy()
        included[holders[np.unique(groups.codes[holders], return_index=True)[1]]] = False
        others = Spread.of(totals, included, groups.codes)
        tied = others.tied(spread.rounding(groups.epsilon))
        scale[holders] = np.where(tied, 1, others.std + eps)[holders]
    return np.asarray(scale)


def _gdpo(groups: Groups, eps: float) -> tuple[Array, Array]:
    """Σ_k w_k (S_k − mean_k) / (std_k + eps), and where every function's scores are tied."""
    advantages, all_tied = np.zeros(len(groups.codes)), np.ones(len(groups.codes), bool)
    for scores, weight in zip(groups.scores.parts.T, groups.scores.weights, strict=True):
        scored = ~np.isnan(scores)
        spread = Spread.of(scores, scored, groups.codes)
        tied = spread.tied(spread.rounding(groups.epsilon))
        standardized = (scores - spread.mean) / (spread.std + eps) + 0 * spread.m2
        advantages += weight * np.where(scored & ~tied, standardized, 0)
        all_tied &= tied
    return advantages, all_tied


def _diagnose(batch: Batch) -> NonFiniteError:
    token_rewards = batch.per_step.get("token_rewards")
    if token_rewards is not None and (bad := ~np.isfinite(token_rewards)).any():
        problem = f"is {token_rewards[bad][0]}; it must be finite"
        return NonFiniteError("token_rewards", problem, batch.coordinates(bad.argmax()))
    problem = f"is too large: the answer overflows {batch.dtype}; scale the rewards down"
    if "scores" not in batch.per_trajectory:
        return NonFiniteError("token_rewards", problem)
    sizes = np.nan_to_num(np.abs(batch.per_trajectory["scores"].T))
    return NonFiniteError("scores", problem, first_index(sizes == sizes.max()))
