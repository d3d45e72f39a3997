"""What a call takes: the declaration of a rollout's fields, and other libraries' conventions."""

from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal, Self

import numpy as np

from advantaged.model.arrange.axes import Axes
from advantaged.model.arrays import Array, ArrayLike, as_flags, as_numbers, has_single
from advantaged.model.errors import InvalidRolloutError
from advantaged.model.fields import Field, declare
from advantaged.model.responses import PaddedResponses

# Gymnasium's AutoresetMode by value. With autoreset disabled, every row is a real transition.
_MODES = {
    **dict.fromkeys(("same_step", "SameStep", "Disabled"), "same_step"),
    **dict.fromkeys(("next_step", "NextStep"), "next_step"),
}


def _autoreset(field: str, value: str | Enum) -> str:
    name = value.value if isinstance(value, Enum) else value
    if not isinstance(name, str) or name not in _MODES:
        raise InvalidRolloutError(field, f"is {name!r:.40}; pass 'same_step' or 'next_step'")
    return _MODES[name]


def _masked_rewards(field: str, value: str) -> str:
    if not isinstance(value, str) or value not in ("drop", "carry"):
        raise InvalidRolloutError(field, f"is {value!r:.40}; pass 'drop' or 'carry'")
    return value


_AFTER_FILLER = (
    "with autoreset='next_step' this filler row's value bootstraps the truncated step before it"
)
_STILL_RUNNING = (
    "the episode is still running at the last step: pass V of the state after it, or flag the "
    "step as terminated"
)
_TRUNCATED = "the step is truncated: pass V of the episode's true last observation"
_NOT_TERMINATED = "the step is not terminated: pass V of the state after it"


@dataclass(kw_only=True, eq=False, slots=True)
class Rollout:
    """A batch of trajectories: arrays of [T, *batch], or with time on another `time_axis`.

    It holds what it is given. Each call reads and checks the arrays as they are at that moment.
    """

    rewards: ArrayLike = declare(Field("step", "numbers", at_valid_steps=True))
    """The reward for the action taken at step t. Required."""
    values: ArrayLike | None = declare(
        Field("step", "numbers", at_valid_steps=True, bootstraps=_AFTER_FILLER)
    )
    """V(s_t)."""
    last_values: ArrayLike | None = declare(
        Field("trajectory", "numbers", absent=np.nan, scalar=True, bootstraps=_STILL_RUNNING)
    )
    """V of the state after the last step: [*batch] or a scalar."""
    terminated: ArrayLike | None = declare(Field("step", "flags", absent=False))
    """Step t ended its episode for good: no bootstrap. Wins over `truncated`."""
    truncated: ArrayLike | None = declare(Field("step", "flags", absent=False))
    """Step t was cut short: bootstrap from `final_values[t]`."""
    final_values: ArrayLike | None = declare(
        Field("step", "numbers", absent=np.nan, scalar=True, bootstraps=_TRUNCATED)
    )
    """V of the true last observation: shaped like `rewards`, or a scalar."""
    next_values: ArrayLike | None = declare(Field("step", "numbers", bootstraps=_NOT_TERMINATED))
    """What each step bootstraps from, in place of `last_values` and `final_values`."""
    mask: ArrayLike | None = declare(Field("step", "flags", absent=True))
    """False marks a step that is not there. It spends no discount and its outputs are 0."""
    masked_rewards: Literal["drop", "carry"] | None = declare(_masked_rewards)
    """Whether a reward on a masked step is ignored, or added to its episode's latest valid step."""
    loss_mask: ArrayLike | None = declare(Field("step", "flags", absent=True))
    """False marks a step that takes part in the estimate but is not trained on."""
    autoreset: str | Enum | None = declare(_autoreset)
    """"same_step", "next_step" (the row after an episode end is filler), or an AutoresetMode."""
    starts_with_reset: ArrayLike | None = declare(
        Field("trajectory", "flags", absent=False, scalar=True)
    )
    """With "next_step": row 0 is filler. [*batch] or a scalar."""
    log_ratios: ArrayLike | None = declare(
        Field("step", "numbers", on_demand=True, at_valid_steps=True)
    )
    """log π(a_t) − log μ(a_t), for VTrace and Retrace."""
    groups: ArrayLike | None = declare(Field("trajectory", "ids", on_demand=True))
    """[*batch] ids, integers or strings, for GRPO, RLOO and GDPO."""
    time_axis: int = 0
    """Any axis, counted from either end."""
    responses: PaddedResponses | None = None
    """What `from_responses` takes in place of rewards, flags and bootstraps."""

    @classmethod
    def from_episode_starts(
        cls,
        *,
        rewards: ArrayLike,
        values: ArrayLike,
        episode_starts: ArrayLike,
        last_values: ArrayLike,
        last_dones: ArrayLike,
        time_axis: int = 0,
        **fields: Any,
    ) -> Self:
        """From Stable-Baselines3's or CleanRL's flags, which are set one row after an end.

        Such flags do not tell a time limit from a termination, so every end is a termination.
        `fields` are others of a Rollout, such as `autoreset` or `mask`.
        """
        for name in fields.keys() & {"terminated", "truncated", "final_values", "next_values"}:
            problem = "cannot be used here, where every end is a termination; pass it to Rollout"
            raise InvalidRolloutError(name, problem)
        rewards = as_numbers("rewards", rewards)
        axes = Axes.of(rewards.shape, time_axis)
        starts = axes.checked("episode_starts", as_flags("episode_starts", episode_starts))
        dones = _last_row("last_dones", as_flags("last_dones", last_dones), axes)
        flags = np.concatenate([np.moveaxis(starts, time_axis, 0), dones[None]])
        if last_values is not None:
            last_values = _last_row("last_values", as_numbers("last_values", last_values), axes)
        if (mode := fields.get("autoreset")) and _autoreset("autoreset", mode) == "next_step":
            fields.setdefault("starts_with_reset", flags[0])
        return cls(
            rewards=rewards,
            values=values,
            last_values=last_values,
            terminated=np.moveaxis(flags[1:], 0, time_axis),
            time_axis=time_axis,
            **fields,
        )

    @classmethod
    def from_next_values(
        cls, *, rewards: ArrayLike, values: ArrayLike | None, next_values: ArrayLike, **fields: Any
    ) -> Self:
        """From V(s') per step, as TorchRL and Tianshou keep it, or a target network's values.

        Every step that is not terminated bootstraps from its own entry. Credit still passes from a
        step to the one before, so a flattened batch needs `truncated` at its seams.
        """
        return cls(rewards=rewards, values=values, next_values=next_values, **fields)

    @classmethod
    def from_responses(
        cls,
        *,
        mask: ArrayLike | None = None,
        scores: ArrayLike | None = None,
        token_rewards: ArrayLike | None = None,
        values: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        skip_nan: bool = False,
        loss_mask: ArrayLike | None = None,
        trajectories: ArrayLike | None = None,
        turns: ArrayLike | Literal["mask"] | None = None,
        truncated: ArrayLike | None = None,
        last_values: ArrayLike | None = None,
    ) -> Self:
        """From a language model's responses, one to a row.

        Args:
            mask: [B, T], True on the policy's tokens. Without it, each row is one step.
            scores: [B], or [B, K] from K reward functions. Each lands on the last valid token.
            token_rewards: [B, T] rewards beside the score, such as a KL penalty.
            values: For each token, V of the state in which it was chosen.
            groups: [B] ids of the prompts, for GRPO, RLOO and GDPO.
            weights: [K], the weight of each reward function. The default is all 1.
            skip_nan: Take NaN or None in `scores` for "not scored" rather than refuse it.
            loss_mask: False on tokens that take part in the estimate but are not trained on.
            trajectories: [B] ids. Rows that share one are a single trajectory, in row order.
            turns: [B, T] ids, or "mask" for each run of valid tokens. A turn is one step.
            truncated: [B], True where a response was cut by length.
            last_values: [B], what such a response bootstraps from.

        Raises:
            InvalidRolloutError: An argument has the wrong shape, or a reward would be lost.
        """
        given = PaddedResponses(
            scores,
            token_rewards,
            weights,
            skip_nan,
            trajectories,
            turns,
            truncated,
            last_values,
            any(map(has_single, (scores, token_rewards, weights))),
        )
        mask = None if mask is None else as_flags("mask", mask)
        per_token = {"values": values, "loss_mask": loss_mask}
        responses, _ = given.checked(mask, per_token)
        return cls(
            mask=mask,
            values=values,
            loss_mask=loss_mask,
            groups=groups,
            time_axis=int(mask is not None),
            responses=responses,
        )


def _last_row(field: str, array: Array, axes: Axes) -> Array:
    """[*batch], from that, a scalar, or the critic's [N, 1] or [1, N]."""
    batch = axes.batch_shape
    if array.shape in ((*batch, 1), (1, *batch)) or array.size == axes.trajectories == 1:
        array = array.reshape(batch)
    return axes.per_trajectory(field, array, scalar=True).reshape(batch)
