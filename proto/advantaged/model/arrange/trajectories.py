"""Responses as a plain rollout, with each trajectory's rows end to end and its score at the end."""

import numpy as np

from advantaged.model.arrange.axes import Layout
from advantaged.model.arrange.pieces import steps_of
from advantaged.model.arrays import Array, first_index
from advantaged.model.batch import Batch, Estimate
from advantaged.model.errors import InvalidRolloutError, NonFiniteError
from advantaged.model.rollout import Rollout
from advantaged.model.scores import Scores


class Trajectories(Layout):
    """`batch` is the rollout, and the way back leads to the batch of responses."""

    def __init__(self, responses: Batch) -> None:
        self._responses = responses
        scores = Scores(responses)
        self._order: Array | None = None
        """The step of the responses behind each of the rollout's, if they differ."""
        if (np.diff(scores.of_row) < 0).any():
            self._order = steps_of(responses, np.argsort(scores.of_row, kind="stable"))
        lengths = scores.sums(responses.lengths).astype(np.int64)
        present = (lengths > 0) & scores.scored
        ends, last_rows = np.cumsum(lengths)[present] - 1, scores.last_rows[present]

        shape, dtype = responses.shape, responses.dtype
        per_step = {name: self._ordered(array) for name, array in responses.per_step.items()}
        given = per_step.pop("token_rewards", None)
        per_step["rewards"] = np.zeros(shape, dtype) if given is None else given.astype(dtype)
        with np.errstate(all="ignore"):  # What overflows is refused with the answer.
            per_step["rewards"][ends] += scores.totals[present]
        per_step["terminated"] = np.zeros(shape, bool)
        per_step["terminated"][ends] = True
        if (truncated := responses.per_trajectory.get("truncated")) is not None:
            cut = truncated[last_rows]
            per_step["terminated"][ends[cut]] = False
            per_step["truncated"], per_step["final_values"] = (
                np.zeros(shape, bool),
                np.zeros(shape, dtype),
            )
            per_step["truncated"][ends[cut]] = True
            per_step["final_values"][ends[cut]] = _bootstraps(responses, last_rows[cut])
        if lengths[~present].any():
            per_step["mask"] = np.repeat(present, lengths)
        # A rollout's loss_mask says whether a step counts. This one also says how many times.
        if (counts := per_step.pop("trained_tokens", per_step.pop("tokens", None))) is not None:
            per_step["loss_mask"] = counts
        for name in responses.estimator.arrays.keys() & responses.per_trajectory.keys():
            per_step[name] = self._ordered(responses.spread(responses.per_trajectory[name]))
        options = {"autoreset": "same_step"}
        self.batch = Batch(
            Rollout, per_step, {}, options, responses.estimator, shape, dtype, lengths
        )

    def _ordered(self, array: Array) -> Array:
        return array if self._order is None else array[self._order]

    def restore(self, estimate: Estimate) -> Estimate:
        if self._order is None:
            return estimate
        inverse = np.empty_like(self._order)
        inverse[self._order] = np.arange(len(inverse))
        returns, mask = (
            None if x is None else x[inverse] for x in (estimate.returns, estimate.mask)
        )
        return Estimate(estimate.advantages[inverse], returns, mask, estimate.moments)

    def locate(self, error: InvalidRolloutError) -> InvalidRolloutError:
        if len(error.index) < 2:
            return error
        position = self.batch.offsets()[error.index[1]] + error.index[0]
        entry = position if self._order is None else self._order[position]
        step, row = self._responses.coordinates(entry)
        if error.field != "rewards":
            return error.at((step, row))
        token_rewards = self._responses.per_step.get("token_rewards")
        if token_rewards is not None and token_rewards[entry]:
            return error.at((step, row), "token_rewards")
        return error.at((row,), "scores")


def _bootstraps(responses: Batch, rows: Array) -> Array:
    given = responses.per_trajectory.get("last_values")
    values = np.full(len(rows), np.nan) if given is None else given[rows]
    if (bad := ~np.isfinite(values)).any():
        kind = InvalidRolloutError if given is None else NonFiniteError
        raise kind(
            "last_values",
            f"is {'missing' if given is None else values[bad][0]}, but the response is truncated: "
            "pass V of the state after its last token, or leave truncated False to end it there",
            [rows[first_index(bad)]],
        )
    return values
