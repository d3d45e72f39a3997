"""Declared inputs to a Batch: the checks of shapes, dtypes and flags. Both ends run them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from advantaged.model.arrange.axes import Axes, Ragged, ResponseRows
from advantaged.model.arrays import (
    BOOL,
    FLOAT32,
    FLOAT64,
    Array,
    ArrayLike,
    DType,
    as_counts,
    as_flags,
    as_floats,
    as_ids,
    as_numbers,
    float_dtype,
    is_single,
)
from advantaged.model.batch import Batch
from advantaged.model.errors import InvalidRolloutError
from advantaged.model.estimators import GDPO, Estimator, GroupEstimator
from advantaged.model.fields import Field, fields_of, getter_of, options_of
from advantaged.model.responses import PackedResponses, checked_scores
from advantaged.model.rollout import Rollout


def check_rollout(
    rollout: Rollout,
    estimator: Estimator,
    *,
    packed: bool | None = None,
    lengths: Array | None = None,
    earlier: Mapping[str, Any] = {},
) -> tuple[Batch, Axes]:
    """The rollout as a batch, and the way back to its axes.

    `packed` forces a form. `lengths` says that the rollout is packed already. `earlier` holds the
    options that earlier chunks have stated, which carry over.
    """
    if rollout.rewards is None:
        raise InvalidRolloutError("rewards", "is missing; every estimator needs it")
    rewards = as_numbers("rewards", rollout.rewards)
    if lengths is None:
        axes = Axes.of(rewards.shape, rollout.time_axis, packed)
    else:
        axes = Ragged(rewards.shape, rollout.time_axis, lengths)
    known = {"rewards": rewards}
    if rollout.values is not None:
        known["values"] = as_numbers("values", rollout.values)
    dtype = read_as = float_dtype(known.get("values", rewards))
    if isinstance(estimator, GroupEstimator):  # Scores are compared as exactly as they came.
        read_as = FLOAT32 if is_single(rewards) else FLOAT64
    batch = _read(Rollout, rollout, known, estimator, axes, read_as)
    batch.dtype = dtype
    if earlier:
        batch.options = {**earlier, **batch.options}
    _check_autoreset(batch, axes, continued="autoreset" in earlier)
    if "next_values" in batch.per_step:
        for name in ("last_values", "final_values"):
            if getattr(rollout, name) is not None:
                raise InvalidRolloutError(
                    name, "is given beside next_values, which takes its place"
                )
    return batch, axes


def check_responses(
    responses: PackedResponses, estimator: Estimator, lengths: Array | None
) -> tuple[Batch, ResponseRows]:
    """Packed responses as a batch. Without `lengths`, each row is one step."""
    scores = checked_scores(responses)
    known = {
        name: as_numbers(name, given)
        for name in ("values", "token_rewards")
        if (given := getattr(responses, name)) is not None
    }
    for name in set(estimator.needs) - fields_of(PackedResponses).keys():
        problem = f"is {type(estimator).__name__}, which needs {name}; responses have none"
        raise InvalidRolloutError("estimator", problem)
    if isinstance(estimator, GDPO) and "token_rewards" in known:
        problem = "cannot be used by GDPO; sum each row into a column of scores"
        raise InvalidRolloutError("token_rewards", problem)
    if known:
        first = next(iter(known.values()))
        shape = (first.size,)
    elif lengths is None and scores is not None:
        first, shape = scores, (len(scores),)
    else:
        raise InvalidRolloutError("lengths", "needs values or token_rewards, to say what it counts")
    rows = ResponseRows(shape, 0, np.ones(shape, np.int64) if lengths is None else lengths)
    dtype = FLOAT32 if responses.float32_results else float_dtype(first)
    read_as = FLOAT64 if isinstance(estimator, GroupEstimator) else dtype
    batch = _read(PackedResponses, responses, known, estimator, rows, read_as)
    batch.dtype = dtype
    trained = batch.per_step.get("trained_tokens")
    if trained is not None and (over := trained > batch.per_step.get("tokens", 1)).any():
        index = batch.coordinates(over.argmax())[::-1]
        raise InvalidRolloutError("trained_tokens", "is more than the step's tokens", index)
    if any(part is not None and is_single(part) for part in (scores, known.get("token_rewards"))):
        batch.options["float32_scores"] = True
    if scores is not None:
        batch.options.setdefault("weights", (1.0,) * (scores.shape[1] if scores.ndim == 2 else 1))
    return batch, rows


def _read(
    inputs: type,
    given: Rollout | PackedResponses,
    known: Mapping[str, Array],
    estimator: Estimator,
    axes: Axes,
    dtype: DType,
) -> Batch:
    """Each input that `inputs` declares. Those in `known` have been made arrays already."""
    per_step, per_trajectory, options = {}, {}, {}
    for name in estimator.needs:
        if getattr(given, name, None) is None:
            mend = ", as in np.arange(B) // group_size" if name == "groups" else ""
            problem = f"is missing; {type(estimator).__name__} needs it{mend}"
            raise InvalidRolloutError(name, problem)
    for (name, field), value in zip(
        fields_of(inputs).items(), getter_of(inputs)(given), strict=True
    ):
        if value is None or (field.on_demand and name not in estimator.needs):
            continue
        value = known.get(name, value)
        if type(value) is not np.ndarray or value.dtype is not (
            dtype if field.holds == "numbers" else BOOL if field.holds == "flags" else None
        ):
            value = _convert(name, field, value, dtype)
        if field.per == "step":
            ready = axes.is_flat and value.shape == axes.shape
            per_step[name] = value if ready else axes.per_step(name, value, field.scalar)
        elif field.holds == "scores" and value.ndim == 2:
            axes.per_trajectory(name, value[:, 0])
            per_trajectory[name] = value
        else:
            per_trajectory[name] = axes.per_trajectory(name, value, field.scalar)
    for name, check in options_of(inputs).items():
        if (value := getattr(given, name)) is not None and (
            value := check(name, value)
        ) is not None:
            options[name] = value
    for name, setting in estimator.arrays.items():
        varies, array = axes.setting(name, setting)
        (per_step if varies else per_trajectory)[name] = array
    return Batch(
        inputs, per_step, per_trajectory, options, estimator, axes.flat_shape, dtype, axes.lengths()
    )


def _convert(name: str, field: Field, value: ArrayLike, dtype: DType) -> Array:
    match field.holds:
        case "numbers":
            return as_floats(name, value, dtype)
        case "scores":
            return as_floats(name, value, FLOAT64)
        case "flags":
            return as_flags(name, value)
        case "counts":
            return as_counts(name, value)
        case "ids":
            return as_ids(name, value)


def _check_autoreset(batch: Batch, axes: Axes, continued: bool) -> None:
    """A `continued` rollout is a later chunk, which need not say whether it starts with filler."""
    mode = batch.options.get("autoreset")
    if mode is None and ("terminated" in batch.per_step or "truncated" in batch.per_step):
        if axes.batch_shape:
            raise InvalidRolloutError(
                "autoreset",
                "must be stated for a batch with flags: 'next_step' if the row after an episode "
                "end is filler (Gymnasium's vector default), 'same_step' if every row is real",
            )
        batch.options["autoreset"] = "same_step"
    if mode != "next_step":
        starts = batch.per_trajectory.pop("starts_with_reset", None)
        if starts is not None and starts.any():
            raise InvalidRolloutError(
                "starts_with_reset", "is set, but only autoreset='next_step' has filler rows"
            )
    elif "starts_with_reset" not in batch.per_trajectory and not continued:
        raise InvalidRolloutError(
            "starts_with_reset",
            "is required with autoreset='next_step': pass the last rollout's "
            "terminated[-1] | truncated[-1], or False after env.reset()",
        )
