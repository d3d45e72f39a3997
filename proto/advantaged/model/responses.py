"""A language model's responses: as a caller holds them, and with the padding taken out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from advantaged.model.arrays import (
    FLOAT64,
    Array,
    ArrayLike,
    Shape,
    as_flags,
    as_floats,
    as_ids,
    as_numbers,
    as_switch,
    first_index,
    require_finite,
)
from advantaged.model.errors import InvalidRolloutError, NonFiniteError
from advantaged.model.fields import Field, declare


def _weights(field: str, value: ArrayLike) -> tuple[float, ...]:
    weights = as_floats(field, value, FLOAT64)
    if weights.ndim != 1:
        problem = f"has shape {list(weights.shape)}; pass one weight for each reward function"
        raise InvalidRolloutError(field, problem)
    require_finite(field, weights, np.ones(len(weights), bool))
    return tuple(weights.tolist())


def _switch(field: str, value: ArrayLike) -> bool | None:
    return as_switch(field, value) or None


def _std(field: str, value: float) -> float:
    if not 0 <= value < np.inf:
        raise InvalidRolloutError(field, f"is {value}; it must be finite and at least 0")
    return value


@dataclass(kw_only=True, eq=False)
class PackedResponses:
    """The inputs of the schema's Responses, which says what each means.

    Its trajectories are rows, and its steps are tokens, turns or whole rows.
    """

    scores: ArrayLike = declare(Field("trajectory", "scores"))
    token_rewards: ArrayLike = declare(Field("step", "numbers", absent=0))
    values: ArrayLike = declare(Field("step", "numbers"))
    log_ratios: ArrayLike = declare(Field("step", "numbers", on_demand=True))
    tokens: ArrayLike = declare(Field("step", "counts", absent=1))
    trained_tokens: ArrayLike = declare(Field("step", "counts", absent=1))
    groups: ArrayLike = declare(Field("trajectory", "ids", on_demand=True))
    trajectories: ArrayLike = declare(Field("trajectory", "ids"))
    truncated: ArrayLike = declare(Field("trajectory", "flags", absent=False))
    last_values: ArrayLike = declare(Field("trajectory", "numbers", absent=np.nan))
    weights: ArrayLike = declare(_weights)
    skip_nan: bool | None = declare(_switch)
    float32_scores: bool | None = declare(_switch)
    batch_std: float | None = declare(_std)
    float32_results: bool = False


class PaddedResponses(NamedTuple):
    """The arguments of `Rollout.from_responses` that a Rollout has no field for."""

    scores: ArrayLike
    token_rewards: ArrayLike
    weights: ArrayLike
    skip_nan: bool
    trajectories: ArrayLike
    turns: ArrayLike
    truncated: ArrayLike
    last_values: ArrayLike
    float32_scores: bool
    """Whether any part of the score came as float32 or narrower."""

    def checked(
        self, mask: Array | None, per_token: Mapping[str, ArrayLike]
    ) -> tuple["PaddedResponses", dict[str, Array]]:
        """These, with scores of their own; and the given per-token arguments as arrays."""
        scores = checked_scores(self)
        if mask is None:
            for name in ("token_rewards", "turns"):
                if getattr(self, name) is not None:
                    raise InvalidRolloutError(name, "needs a mask; without one a row is one step")
            assert scores is not None
            shape, like = scores.shape[:1], "without a mask each row is one step, and scores has"
        elif mask.ndim == 2:
            shape, like = mask.shape, "mask has"
        else:
            raise InvalidRolloutError("mask", f"has shape {list(mask.shape)}; pass [B, T]")
        if scores is not None and len(scores) != shape[0]:
            problem = f"has shape {list(scores.shape)} but mask has {shape[0]} rows; pass one each"
            raise InvalidRolloutError("scores", problem)
        if isinstance(self.turns, str) and self.turns != "mask":
            raise InvalidRolloutError("turns", f"is {self.turns!r:.40}; pass [B, T] ids or 'mask'")

        given = {**per_token, "token_rewards": self.token_rewards}
        given["turns"] = None if isinstance(self.turns, str) else self.turns
        arrays = {
            name: _per_token(name, value, shape, like)
            for name, value in given.items()
            if value is not None
        }
        if mask is not None and "token_rewards" in arrays:
            _require_on_valid_tokens(arrays["token_rewards"], mask)
        return self._replace(scores=scores), arrays


def checked_scores(responses: PaddedResponses | PackedResponses) -> Array | None:
    """A copy of the scores, once they are known to agree with the arguments that go with them."""
    if responses.last_values is not None and responses.truncated is None:
        problem = "needs truncated, which says which responses were cut by length and bootstrap"
        raise InvalidRolloutError("last_values", problem)
    if responses.scores is None:
        if responses.token_rewards is None:
            raise InvalidRolloutError("scores", "is missing; pass scores, token_rewards or both")
        if responses.weights is not None:
            raise InvalidRolloutError("weights", "needs scores, of [B, K]; it has none to weigh")
        return None
    scores = as_numbers("scores", responses.scores).copy()
    if scores.ndim not in (1, 2) or scores.shape[1:] == (0,):
        problem = f"has shape {list(scores.shape)}; pass [B], or [B, K] from K reward functions"
        raise InvalidRolloutError("scores", problem)
    functions = scores.shape[1] if scores.ndim == 2 else 1
    if responses.weights is not None:
        count = len(_weights("weights", responses.weights))
        if count != functions:
            raise InvalidRolloutError(
                "weights",
                f"has {count} entries but scores has shape {list(scores.shape)}; pass "
                f"{functions}, one for each reward function. If scores is [K, B], transpose it",
            )
    if (infinite := np.isinf(scores)).any():
        index = first_index(infinite)
        problem = f"is {scores[index]}; pass a finite score, or NaN and skip_nan=True for none"
        raise NonFiniteError("scores", problem, index)
    return scores


def _per_token(name: str, value: ArrayLike, shape: Shape, like: str) -> Array:
    convert: Any = {"loss_mask": as_flags, "turns": as_ids}.get(name, as_numbers)
    array: Array = convert(name, value)
    if array.shape != shape:
        problem = f"has shape {list(array.shape)} but {like} {list(shape)}; pass that shape"
        if name == "values":
            problem += ", with the value of the state in which each token was chosen"
        raise InvalidRolloutError(name, problem)
    return array


def _require_on_valid_tokens(rewards: Array, mask: Array) -> None:
    finite = np.isfinite(rewards)
    if (lost := ((rewards != 0) & finite) > mask).any():
        index = first_index(lost)
        raise InvalidRolloutError(
            "token_rewards",
            f"is {rewards[index]} on a masked token and would be lost; move it to a valid token, "
            "sum each row into scores, or set it to 0",
            index,
        )
    if not finite.all():
        require_finite("token_rewards", rewards, mask)
