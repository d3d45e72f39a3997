"""Rollout to Batch: every check that needs no arithmetic. Client and server both run them."""

import numpy as np

from advantaged.model.arrays import Array, as_flags, as_floats, as_ids, as_numbers, float_dtype
from advantaged.model.batch import Batch
from advantaged.model.errors import InvalidRolloutError
from advantaged.model.estimators import Estimator
from advantaged.model.layout import Layout, RaggedLayout
from advantaged.model.rollout import STEP_FLAGS, Rollout, autoreset_mode


def check(
    rollout: Rollout,
    estimator: Estimator,
    *,
    packed: bool | None = None,
    lengths: Array | None = None,
    continued: bool = False,
) -> tuple[Batch, Layout]:
    """The rollout as a batch, and the layout that leads back to the caller's axes.

    `packed` forces a form. `lengths` says that the rollout is packed already. A `continued`
    rollout is a later chunk, which need not say whether it starts with a filler row.
    """
    require_estimator(estimator)
    if not isinstance(rollout, Rollout):
        raise InvalidRolloutError("rollout", f"is a {type(rollout).__name__}; pass a Rollout")
    for name in ("rewards", *estimator.needs):
        if getattr(rollout, name) is None:
            mend = ", as in np.arange(B) // group_size" if name == "groups" else ""
            problem = f"is missing; {type(estimator).__name__} needs it{mend}"
            raise InvalidRolloutError(name, problem)
    rewards = as_numbers("rewards", rollout.rewards)
    if lengths is None:
        layout = Layout.of(rewards.shape, rollout.time_axis, packed)
        if layout.packed:
            lengths = np.full(layout.trajectories, layout.length)
    else:
        layout = RaggedLayout(rewards.shape, rollout.time_axis, lengths)
        lengths = lengths.astype(np.int64, copy=False)

    values = None if rollout.values is None else as_numbers("values", rollout.values)
    dtype = float_dtype(rewards if values is None else values)
    per_step = {}
    for name, given in (
        ("rewards", rewards),
        ("values", values),
        ("final_values", rollout.final_values),
        ("log_ratios", rollout.log_ratios if "log_ratios" in estimator.needs else None),
    ):
        if given is not None:
            per_step[name] = layout.flatten(layout.checked(name, as_floats(name, given, dtype)))
    for name in STEP_FLAGS:
        if (given := getattr(rollout, name)) is not None:
            per_step[name] = layout.flatten(layout.checked(name, as_flags(name, given)))

    autoreset = _autoreset(rollout, layout, continued)
    per_trajectory = {}
    if rollout.last_values is not None:
        last_values = as_floats("last_values", rollout.last_values, dtype)
        per_trajectory["last_values"] = layout.checked_batch("last_values", last_values)
    if rollout.starts_with_reset is not None:
        starts = as_flags("starts_with_reset", rollout.starts_with_reset)
        if autoreset == "next_step":
            per_trajectory["starts_with_reset"] = layout.checked_batch("starts_with_reset", starts)
        elif starts.any():
            raise InvalidRolloutError(
                "starts_with_reset", "is set, but only autoreset='next_step' has filler rows"
            )
    if "groups" in estimator.needs:
        groups = as_ids("groups", rollout.groups)
        per_trajectory["groups"] = layout.checked_batch("groups", groups, scalar=False)
    estimator = estimator.with_arrays(layout.flatten_setting)
    return Batch(per_step, per_trajectory, lengths, autoreset, estimator), layout


def require_estimator(estimator: object) -> None:
    if not isinstance(estimator, Estimator) or type(estimator) is Estimator:
        raise InvalidRolloutError("estimator", f"is {estimator!r:.60}; pass one such as GAE()")


def require_many(rollouts: object) -> None:
    if isinstance(rollouts, Rollout):
        raise InvalidRolloutError("rollouts", "is one Rollout; pass a list of them, or use compute")


def require_constant_in_time(estimator: Estimator, time_axis: int) -> None:
    for name, array in estimator.arrays.items():
        if array.shape[time_axis] != 1:
            raise InvalidRolloutError(
                name,
                f"has shape {list(array.shape)}; lengths vary here, so its time axis must be 1",
            )


def _autoreset(rollout: Rollout, layout: Layout, continued: bool) -> str | None:
    """The mode, or None if it is not stated and there are no flags for it to act on."""
    mode = autoreset_mode(rollout.autoreset)
    if mode is None and (rollout.terminated is not None or rollout.truncated is not None):
        if layout.batch_shape:
            raise InvalidRolloutError(
                "autoreset",
                "must be stated for a batch with flags: 'next_step' if the row after an episode "
                "end is filler (Gymnasium's vector default), 'same_step' if every row is real",
            )
        return "same_step"
    if mode == "next_step" and rollout.starts_with_reset is None and not continued:
        raise InvalidRolloutError(
            "starts_with_reset",
            "is required with autoreset='next_step': pass the last rollout's "
            "terminated[-1] | truncated[-1], or False after env.reset()",
        )
    return mode
