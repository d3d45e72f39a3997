"""A call's arguments as the smallest batch that its estimator needs, with the way back."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from advantaged.model.arrange.axes import Layout, require_broadcastable
from advantaged.model.arrange.joins import EndToEnd, require_alike
from advantaged.model.arrange.tokens import Spans, TokenLayout, Tokens
from advantaged.model.arrange.totals import Totals
from advantaged.model.arrange.trajectories import Trajectories
from advantaged.model.arrays import FLOAT32, Array, as_flags, float_dtype, is_single
from advantaged.model.batch import Batch
from advantaged.model.checks import check_responses, check_rollout
from advantaged.model.errors import InvalidRolloutError
from advantaged.model.estimators import (
    ESTIMATORS,
    Estimator,
    GroupEstimator,
    MonteCarlo,
    require_estimator,
)
from advantaged.model.fields import fields_of, options_of
from advantaged.model.responses import PackedResponses
from advantaged.model.rollout import Rollout

_PER_TOKEN = ("values", "log_ratios", "loss_mask")


def prepare(
    rollout: Rollout,
    estimator: Estimator,
    *,
    packed: bool | None = None,
    lengths: Array | None = None,
) -> tuple[Batch, Layout]:
    """The arguments of one `compute`. `packed` and `lengths` are as for `check_rollout`."""
    if type(estimator) not in ESTIMATORS or not isinstance(rollout, Rollout):
        require_estimator(estimator)
        require_rollout(rollout)
    if rollout.responses is not None:
        return _prepare_responses(rollout, estimator)
    batch, axes = check_rollout(rollout, estimator, packed=packed, lengths=lengths)
    if not isinstance(estimator, GroupEstimator):
        return batch, axes
    try:
        totals = Totals(batch, axes)
    except InvalidRolloutError as error:
        raise axes.locate(error) from None
    responses = PackedResponses(
        scores=totals.scores,
        tokens=totals.tokens,
        trained_tokens=totals.trained_tokens,
        groups=batch.per_trajectory["groups"],
        float32_scores=is_single(batch.per_step["rewards"]),
        float32_results=batch.dtype == FLOAT32,
    )
    return check_responses(responses, estimator, None)[0], totals


class PassedForm:
    """What `prepare` made of a rollout without reading or converting any of its arrays.

    Another with the same shapes, dtypes, options and estimator would pass in the same way.
    """

    def __init__(self, batch: Batch, layout: Layout) -> None:
        self._per_step, self._per_trajectory = [*batch.per_step], [*batch.per_trajectory]
        self._rest = batch.options, batch.estimator, batch.shape, batch.dtype
        self.layout = layout

    @classmethod
    def of(cls, rollout: Rollout, batch: Batch, layout: Layout) -> "PassedForm | None":
        arrays = batch.per_step | batch.per_trajectory
        as_given = all(getattr(rollout, name) is arrays.get(name) for name in fields_of(Rollout))
        plain = as_given and batch.lengths is None and not batch.estimator.arrays
        return cls(batch, layout) if plain else None

    def batch(self, rollout: Rollout) -> Batch:
        per_step = {name: getattr(rollout, name) for name in self._per_step}
        per_trajectory = {name: getattr(rollout, name) for name in self._per_trajectory}
        return Batch(Rollout, per_step, per_trajectory, *self._rest)


def prepare_episodes(rollouts: Iterable[Rollout], estimator: Estimator) -> EndToEnd | None:
    """The arguments of one `compute_episodes`, or None if there are no rollouts."""
    require_estimator(estimator)
    require_many(rollouts)
    members: list[tuple[Batch, Layout]] = []
    options: dict[str, Any] = {}
    trajectories: set[object] = set()
    for position, rollout in enumerate(rollouts):
        try:
            batch, layout = prepare(rollout, estimator, packed=True)
            require_constant_in_time(batch)
            batch.detach()  # The iterable may reuse its arrays.
            first = members[0][0] if members else batch
            if batch.inputs is not first.inputs:
                problem = "must come from Rollout.from_responses every time or never"
                raise InvalidRolloutError("rollout", problem)
            _require_same_functions(batch, first)
            _require_own_trajectories(batch, trajectories)
            require_alike(batch, {*first.per_step, *first.per_trajectory}, options)
            for name in (
                "masked_rewards",
                "skip_nan",
            ):  # One rollout must not speak for another.
                if (name in batch.options) != (name in first.options):
                    raise InvalidRolloutError(name, "must be stated every time or never")
        except InvalidRolloutError as error:
            raise error.within(position) from None
        members.append((batch, layout))
        options |= batch.options
    return EndToEnd(members) if members else None


def _require_same_functions(batch: Batch, first: Batch) -> None:
    scores, earlier = batch.per_trajectory.get("scores"), first.per_trajectory.get("scores")
    if scores is not None and earlier is not None and scores.shape[1:] != earlier.shape[1:]:
        problem = f"has shape {list(scores.shape)} but had {list(earlier.shape)}"
        raise InvalidRolloutError("scores", f"{problem}; only the number of rows may differ")


def _require_own_trajectories(batch: Batch, earlier: set[object]) -> None:
    """A shared id may be one trajectory, or two that were each numbered from 0."""
    ids = (
        batch.per_trajectory["trajectories"].tolist()
        if "trajectories" in batch.per_trajectory
        else []
    )
    for row in (row for row, each in enumerate(ids) if each in earlier):
        problem = (
            "is an id of an earlier rollout too; put a trajectory's rows in one rollout, or else "
            "give each its own id"
        )
        raise InvalidRolloutError("trajectories", problem, [row])
    earlier.update(ids)


def require_rollout(rollout: object) -> None:
    if not isinstance(rollout, Rollout):
        raise InvalidRolloutError("rollout", f"is a {type(rollout).__name__:.60}; pass a Rollout")


def require_many(rollouts: object) -> None:
    if isinstance(rollouts, Rollout):
        raise InvalidRolloutError("rollouts", "is one Rollout; pass a list of them, or use compute")


def require_constant_in_time(batch: Batch) -> None:
    for name, array in batch.estimator.arrays.items():
        if name in batch.per_step:
            problem = (
                f"has shape {list(array.shape)}; lengths vary here, so its time axis must be 1"
            )
            raise InvalidRolloutError(name, problem)


def _prepare_responses(rollout: Rollout, estimator: Estimator) -> tuple[Batch, TokenLayout]:
    assert rollout.responses is not None
    for name in {*fields_of(Rollout), *options_of(Rollout)} - {"mask", "groups", *_PER_TOKEN}:
        if getattr(rollout, name) is not None:
            raise InvalidRolloutError(name, "cannot be set on a rollout from from_responses")
    mask = None if rollout.mask is None else as_flags("mask", rollout.mask)
    given, arrays = rollout.responses.checked(mask, {n: getattr(rollout, n) for n in _PER_TOKEN})
    shape = (len(given.scores),) if mask is None else mask.shape
    if mask is None:
        mask, arrays = np.ones((*shape, 1), bool), {n: a[:, None] for n, a in arrays.items()}
    dtype = float_dtype(
        next((arrays[n] for n in ("values", "token_rewards") if n in arrays), given.scores)
    )

    grouped, loss_mask = isinstance(estimator, GroupEstimator), arrays.get("loss_mask")
    layout: TokenLayout
    if grouped:
        layout = Spans(mask, loss_mask, shape, None)
    elif given.turns is not None:
        layout = Spans(mask, loss_mask, shape, arrays.get("turns", "mask"))
    else:
        layout = Tokens(mask, loss_mask, shape)
    responses = PackedResponses(
        scores=given.scores,
        groups=rollout.groups,
        trajectories=given.trajectories,
        truncated=given.truncated,
        last_values=given.last_values,
        weights=given.weights,
        skip_nan=given.skip_nan,
        float32_scores=given.float32_scores,
        float32_results=dtype == FLOAT32,
        tokens=layout.counts.get("tokens"),
        trained_tokens=layout.counts.get("trained_tokens"),
    )
    if "token_rewards" in arrays:
        responses.token_rewards = layout.sums(arrays["token_rewards"])
    if grouped:
        return check_responses(responses, estimator, None)[0], layout

    for name in {"values", *estimator.needs}:
        if name in arrays:
            setattr(responses, name, layout.first(arrays[name]))
    if responses.values is None and responses.token_rewards is None:
        responses.token_rewards = np.zeros(layout.lengths.sum(), dtype)
    settings = {}
    for name, array in estimator.arrays.items():
        require_broadcastable(name, array, shape)
        array = array[:, None] if array.ndim == 1 else array
        if array.shape[1] == 1:
            settings[name] = np.broadcast_to(array, (len(mask), 1))
        else:
            settings[name] = layout.first(np.broadcast_to(array, mask.shape))
    estimator = replace(estimator, **settings) if settings else estimator
    return check_responses(responses, estimator, layout.lengths)[0], layout


def as_plain_rollout(rollout: Rollout) -> Rollout:
    """Responses as [B, T] rewards and flags, which a stream can join to its other chunks."""
    assert rollout.responses is not None
    for name in ("trajectories", "turns"):
        if getattr(rollout.responses, name) is not None or rollout.mask is None:
            problem = "needs a mask and no trajectories or turns in a stream; use pipeline"
            raise InvalidRolloutError("from_responses", problem)
    batch, layout = _prepare_responses(rollout, MonteCarlo())
    try:
        per_step = Trajectories(batch).batch.per_step
    except InvalidRolloutError as error:
        raise layout.locate(error) from None
    padded: dict[str, Any] = {name: layout.spread(array) for name, array in per_step.items()}
    return replace(rollout, responses=None, autoreset="same_step", time_axis=1, **padded)
