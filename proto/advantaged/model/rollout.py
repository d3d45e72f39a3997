"""What a call takes, and the constructors for other libraries' conventions."""

from dataclasses import dataclass
from enum import Enum
from typing import Any, Self

import numpy as np

from advantaged.model.arrays import (
    Array,
    ArrayLike,
    as_flags,
    as_floats,
    as_numbers,
    first_index,
    float_dtype,
)
from advantaged.model.errors import InvalidRolloutError, NonFiniteError
from advantaged.model.layout import Layout

STEP_FLAGS = ("terminated", "truncated", "mask")
PER_STEP_FIELDS = ("rewards", "values", "final_values", "log_ratios", *STEP_FLAGS)
PER_TRAJECTORY_FIELDS = ("last_values", "starts_with_reset", "groups")


@dataclass(kw_only=True, eq=False, slots=True)
class Rollout:
    """A batch of trajectories: arrays of [T, *batch], or [B, T, ...] with `time_axis=1`.

    It holds what it is given. Each call reads and checks the arrays as they are at that moment.
    """

    rewards: ArrayLike
    """The reward for the action taken at step t."""
    values: ArrayLike | None = None
    """V(s_t)."""
    last_values: ArrayLike | None = None
    """V of the state after the last step: [*batch] or a scalar."""
    terminated: ArrayLike | None = None
    """Step t ended its episode for good: no bootstrap. Wins over `truncated`."""
    truncated: ArrayLike | None = None
    """Step t was cut short: bootstrap from `final_values[t]`."""
    final_values: ArrayLike | None = None
    """V of the true last observation, shaped like `rewards`."""
    mask: ArrayLike | None = None
    """False marks a step that is not there. It spends no discount and its outputs are 0."""
    autoreset: str | Enum | None = None
    """"same_step", "next_step" (the row after an episode end is filler), or an AutoresetMode."""
    starts_with_reset: ArrayLike | None = None
    """With "next_step": row 0 is filler. [*batch] or a scalar."""
    log_ratios: ArrayLike | None = None
    """log π(a_t) − log μ(a_t), for VTrace."""
    groups: ArrayLike | None = None
    """[*batch] ids, integers or strings, for GRPO and RLOO."""
    time_axis: int = 0

    @classmethod
    def from_episode_starts(
        cls,
        *,
        rewards: ArrayLike,
        values: ArrayLike,
        episode_starts: ArrayLike,
        last_values: ArrayLike,
        last_dones: ArrayLike,
        autoreset: str | Enum | None = None,
    ) -> Self:
        """From Stable-Baselines3's or CleanRL's flags, which are set one row after an end.

        Such flags do not tell a time limit from a termination, so every end is a termination.
        """
        rewards = as_numbers("rewards", rewards)
        layout = Layout.of(rewards.shape, 0)
        starts = layout.checked("episode_starts", as_flags("episode_starts", episode_starts))
        dones = _last_row("last_dones", as_flags("last_dones", last_dones), layout)
        flags = np.concatenate([starts, dones[None]])
        if last_values is not None:
            last_values = _last_row("last_values", as_numbers("last_values", last_values), layout)
        return cls(
            rewards=rewards,
            values=values,
            last_values=last_values,
            terminated=flags[1:],
            autoreset=autoreset,
            starts_with_reset=flags[0] if autoreset_mode(autoreset) == "next_step" else None,
        )

    @classmethod
    def from_next_values(
        cls,
        *,
        rewards: ArrayLike,
        values: ArrayLike,
        next_values: ArrayLike,
        mask: ArrayLike | None = None,
        time_axis: int = 0,
        **fields: Any,
    ) -> Self:
        """From TorchRL's or Tianshou's V(s') per step, which supplies both bootstraps.

        It becomes `final_values` and `last_values`, and errors name those. Within an episode V(s')
        is the next step's `values`, so a flattened batch needs `truncated` at its seams.
        """
        rewards = as_numbers("rewards", rewards)
        layout = Layout.of(rewards.shape, time_axis)
        after = layout.checked("next_values", as_numbers("next_values", next_values))
        after = np.moveaxis(after, time_axis, 0)
        if mask is not None:
            # A masked step stands for the valid step before it.
            mask = layout.checked("mask", as_flags("mask", mask))
            rows = np.arange(len(after)).reshape(-1, *[1] * (after.ndim - 1))
            latest = np.maximum.accumulate(rows * np.moveaxis(mask, time_axis, 0), axis=0)
            after = np.take_along_axis(after, latest, axis=0)
        return cls(
            rewards=rewards,
            values=values,
            last_values=after[-1] if len(after) else None,
            final_values=np.moveaxis(after, 0, time_axis),
            mask=mask,
            time_axis=time_axis,
            **fields,
        )

    @classmethod
    def from_responses(
        cls,
        *,
        mask: ArrayLike,
        scores: ArrayLike | None = None,
        token_rewards: ArrayLike | None = None,
        values: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """From [B, T] token batches. A score lands on its row's last valid token, the end."""
        mask = as_flags("mask", mask)
        if mask.ndim != 2:
            raise InvalidRolloutError("mask", f"has shape {list(mask.shape)}; pass [B, T]")
        if scores is None and token_rewards is None:
            raise InvalidRolloutError("scores", "is missing; pass scores, token_rewards or both")
        layout = Layout.of(mask.shape, 1)
        if token_rewards is None:
            scores = as_numbers("scores", scores)
            rewards = np.zeros(mask.shape, float_dtype(scores))
        else:
            rewards = _token_rewards(token_rewards, mask, layout)
        if values is not None and (values := as_numbers("values", values)).shape != mask.shape:
            raise InvalidRolloutError(
                "values",
                f"has shape {list(values.shape)} but mask has {list(mask.shape)}; pass one value "
                "per token, that of the state in which the token was chosen",
            )
        present = mask.any(axis=1)
        rows = np.flatnonzero(present)
        ends = mask.shape[1] - 1 - mask[:, ::-1].argmax(axis=1)[rows] if rows.size else rows
        if scores is not None:
            scores = as_floats("scores", scores, rewards.dtype)
            layout.checked_batch("scores", scores, scalar=False)
            _require_finite("scores", scores, present)
            rewards[rows, ends] += scores[rows]
        terminated = np.zeros(mask.shape, bool)
        terminated[rows, ends] = True
        return cls(
            rewards=rewards,
            values=values,
            terminated=terminated,
            mask=mask,
            groups=groups,
            autoreset="same_step",
            time_axis=1,
        )


# Gymnasium's AutoresetMode by value. With autoreset disabled, every row is a real transition.
_MODES = {
    **dict.fromkeys(("same_step", "SameStep", "Disabled"), "same_step"),
    **dict.fromkeys(("next_step", "NextStep"), "next_step"),
}


def autoreset_mode(autoreset: str | Enum | None) -> str | None:
    if autoreset is None:
        return None
    name = getattr(autoreset, "value", autoreset)
    if not isinstance(name, str) or name not in _MODES:
        raise InvalidRolloutError("autoreset", f"is {name!r:.40}; pass 'same_step' or 'next_step'")
    return _MODES[name]


def _last_row(field: str, array: Array, layout: Layout) -> Array:
    """[*batch], from that, a scalar, or the critic's [N, 1] or [1, N]."""
    batch = layout.batch_shape
    if array.shape in ((*batch, 1), (1, *batch)) or array.size == layout.trajectories == 1:
        array = array.reshape(batch)
    return layout.checked_batch(field, array).reshape(batch)


def _token_rewards(token_rewards: ArrayLike, mask: Array, layout: Layout) -> Array:
    given = layout.checked("token_rewards", as_numbers("token_rewards", token_rewards), "mask")
    rewards = given.astype(float_dtype(given))
    lost = (rewards != 0) & np.isfinite(rewards) & ~mask
    if lost.any():
        index = first_index(lost)
        raise InvalidRolloutError(
            "token_rewards",
            f"is {rewards[index]} on a masked token and would be lost; move it to a valid token "
            "or to scores, or set it to 0",
            index,
        )
    _require_finite("token_rewards", rewards, mask)
    return rewards


def _require_finite(field: str, array: Array, used: Array) -> None:
    bad = ~np.isfinite(array) & used
    if bad.any():
        index = first_index(bad)
        raise NonFiniteError(field, f"is {array[index]}; it must be finite", index)
