"""A rollout as one score for each trajectory, which is all that a group estimator needs."""

import numpy as np

from advantaged.model.arrange.axes import Axes, Layout
from advantaged.model.batch import Batch, Estimate
from advantaged.model.episodes import episodes_of
from advantaged.model.errors import InvalidRolloutError, NonFiniteError


class Totals(Layout):
    """It keeps no view of the caller's memory."""

    def __init__(self, batch: Batch, axes: Axes) -> None:
        self._axes = axes
        self.time_axis = axes.time_axis
        _, _, valid, rewards = episodes_of(batch)
        if valid is not None:
            rewards = np.where(valid, rewards, 0)
        with np.errstate(all="ignore"):
            self.scores = batch.sums(rewards)
        # A bad score goes on as NaN, so that the server refuses it and can name the actor.
        self._fault: NonFiniteError | None = None
        if (bad := ~np.isfinite(self.scores)).any():
            self.scores[bad] = np.nan
            entry = int(np.argmax(np.nan_to_num(np.abs(rewards), nan=np.inf, posinf=np.inf)))
            value = rewards.flat[entry]
            problem = f"is {value} (as {rewards.dtype}) at a valid step; it must be finite"
            if np.isfinite(value):
                problem = "is the largest input, and its trajectory's sum overflows; scale it down"
            self._fault = NonFiniteError("rewards", problem, batch.coordinates(entry))

        self.tokens = np.diff(batch.offsets()) if valid is None else batch.sums(valid)
        self._trained, self.trained_tokens = valid, self.tokens
        if (loss_mask := batch.per_step.get("loss_mask")) is not None:
            self._trained = trained = loss_mask.copy() if valid is None else valid & loss_mask
            self.trained_tokens = batch.sums(trained)
        self.scores[self.tokens == 0] = np.nan
        self._form = Batch(
            batch.inputs, {}, {}, {}, batch.estimator, batch.shape, batch.dtype, batch.lengths
        )

    def restore(self, estimate: Estimate) -> Estimate:
        assert estimate.returns is not None
        spread, mask = self._form.spread, self._trained
        advantages, returns = spread(estimate.advantages), spread(estimate.returns)
        if mask is not None:
            advantages, returns = np.where(mask, advantages, 0), np.where(mask, returns, 0)
        if estimate.mask is not None:
            mask = spread(estimate.mask) if mask is None else spread(estimate.mask) & mask
        per_step = Estimate(advantages, returns, mask, estimate.moments, estimate.groups)
        return self._axes.restore(per_step)

    def locate(self, error: InvalidRolloutError) -> InvalidRolloutError:
        if error.field == "scores":
            error = self._fault or error.at((), "rewards")
        return self._axes.locate(error)
