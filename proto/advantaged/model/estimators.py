"""Estimator settings. δ_t = r_t + γ W_t − V_t, where W_t is the value that t bootstraps from."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np

from advantaged.model.arrays import (
    FLOAT64,
    Array,
    ArrayLike,
    as_floats,
    as_numbers,
    as_switch,
    first_index,
)
from advantaged.model.errors import InvalidRolloutError

MAX_COUNT = 2**32 - 1
"""Counts are clipped to what the wire holds, which is more steps than any message has."""


def _fraction(field: str, value: ArrayLike) -> float | Array:
    if type(value) is float and 0 <= value <= 1:
        return value
    array = as_floats(field, value, FLOAT64)
    inside = (array >= 0) & (array <= 1)
    if not inside.all():
        index = first_index(~inside)
        raise InvalidRolloutError(field, f"is {array[index]}; it must lie in [0, 1]", index)
    return array.copy() if array.ndim else float(array)


def _clip(field: str, value: ArrayLike) -> float:
    array = as_numbers(field, value)
    if array.ndim or not array >= 0:
        raise InvalidRolloutError(field, "must be one number, at least 0; inf turns it off")
    return float(array)


def as_count(field: str, value: ArrayLike) -> int:
    array = as_numbers(field, value)
    if array.ndim or not 1 <= array < math.inf or array % 1:
        raise InvalidRolloutError(field, f"must be a whole number, at least 1, as in {field}=5")
    return min(int(array), MAX_COUNT)


def _eps(field: str, value: ArrayLike) -> float:
    array = as_numbers(field, value)
    if array.ndim or not 0 <= array < math.inf:
        raise InvalidRolloutError(field, "must be one finite number, at least 0")
    return float(array)


_Check = Callable[[str, ArrayLike], Any]


def _one_of(*words: str | None, otherwise: _Check | None = None, named: str = "") -> _Check:
    def check(field: str, value: ArrayLike) -> Any:
        is_word = value is None or isinstance(value, str)
        if is_word and value in words:
            return value
        if is_word or otherwise is None:
            choices = ", ".join(filter(None, [named, *map(repr, words)]))
            raise InvalidRolloutError(field, f"must be {choices}, not {value!r:.40}")
        return otherwise(field, value)

    return check


_CHECKS: dict[str, _Check] = {
    **dict.fromkeys(("gamma", "lam"), _fraction),
    **dict.fromkeys(("rho_clip", "c_clip", "pg_rho_clip"), _clip),
    "value_lam": _one_of(None, otherwise=_fraction, named="a number in [0, 1]"),
    "n": as_count,
    "baseline": _one_of("mean", "others", "length"),
    "scale": _one_of("batch", "mean", "others", otherwise=as_switch, named="True or False"),
    "group_size": _one_of("any", None, otherwise=as_count, named="a whole number"),
    "eps": _eps,
    "drop_ties": as_switch,
}


def _largest(fraction: ArrayLike) -> float:
    return fraction if type(fraction) is float else float(fraction.max(initial=0))


@dataclass(frozen=True, eq=False)
class Estimator:
    """The base of all settings.

    `gamma`, `lam` and `value_lam` lie in [0, 1]. Each is a scalar, or an array of the rank of
    `rewards` whose axes are full or 1; entry t scales the hop from t to t + 1.
    """

    needs: ClassVar[tuple[str, ...]] = ("values",)
    """The fields that a rollout must have, beside `rewards`."""
    uses_baseline: ClassVar[bool] = True
    """Whether `values`, if given, enter the answer at every step."""
    streams: ClassVar[bool] = True
    """Whether a step's answer can be known before its trajectory ends."""

    def __post_init__(self) -> None:
        for name in filter(_CHECKS.__contains__, self.__dataclass_fields__):
            object.__setattr__(self, name, _CHECKS[name](name, getattr(self, name)))

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and all(
            np.array_equal(value, getattr(other, name)) for name, value in self.settings.items()
        )

    def __hash__(self) -> int:
        return hash((type(self), *(v for k, v in self.settings.items() if k not in self.arrays)))

    @cached_property
    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__ if name in _CHECKS}

    @cached_property
    def arrays(self) -> dict[str, Array]:
        """The settings that are arrays."""
        return {k: v for k, v in self.settings.items() if isinstance(v, np.ndarray)}

    @cached_property
    def decay(self) -> float:
        """The largest factor by which credit can pass from a step to the one before."""
        return 1.0

    def lookahead(self, resolution: float) -> float:
        """How many later steps weigh more than `resolution` in a step's answer."""
        decay = self.decay
        if decay >= 1:
            return math.inf
        return math.ceil(math.log(resolution) / math.log(decay)) if decay else 1


@dataclass(frozen=True, eq=False)
class GAE(Estimator):
    """A_t = δ_t + γλ A_{t+1} (Schulman et al., 2015).

    `returns` is the λ-return A + V, computed with `value_lam` when that is given.
    """

    gamma: ArrayLike = 0.99
    lam: ArrayLike = 0.95
    value_lam: ArrayLike | None = None

    @cached_property
    def decay(self) -> float:
        value_lam = 0.0 if self.value_lam is None else _largest(self.value_lam)
        return _largest(self.gamma) * max(_largest(self.lam), value_lam)


@dataclass(frozen=True, eq=False)
class TD(Estimator):
    """A_t = δ_t. `returns` is A + V."""

    gamma: ArrayLike = 0.99

    @cached_property
    def decay(self) -> float:
        return 0.0


@dataclass(frozen=True, eq=False)
class NStep(Estimator):
    """A_t = Σ_{l<n} γ^l r_{t+l} + γ^n W_{t+n−1} − V_t. `returns` is A + V. `n` is required."""

    gamma: ArrayLike = 0.99
    n: int = 0

    @cached_property
    def decay(self) -> float:
        return min(_largest(self.gamma), 1 - 1 / self.n)

    def lookahead(self, resolution: float) -> float:
        return self.n


@dataclass(frozen=True, eq=False)
class MonteCarlo(Estimator):
    """A_t = G_t − V_t, or G_t without values. `returns` is G_t, the discounted reward to go."""

    needs = ()
    gamma: ArrayLike = 0.99

    @cached_property
    def decay(self) -> float:
        return _largest(self.gamma)


@dataclass(frozen=True, eq=False)
class TotalReward(Estimator):
    """The episode's undiscounted return from its first step in the rollout, at each step."""

    needs = ()
    uses_baseline = streams = False


@dataclass(frozen=True, eq=False)
class VTrace(Estimator):
    """A_t = ρ^pg_t (δ_t + γλ D_{t+1}), D_t = ρ_t δ_t + γλ c_t D_{t+1} (Espeholt et al., 2018).

    ρ, c and ρ^pg are exp(`log_ratios`), each clipped from above. `returns` is V + D.
    """

    needs = ("values", "log_ratios")
    gamma: ArrayLike = 0.99
    lam: ArrayLike = 1.0
    rho_clip: float = 1.0
    c_clip: float = 1.0
    pg_rho_clip: float = 1.0

    @cached_property
    def decay(self) -> float:
        trace = _largest(self.gamma) * _largest(self.lam)
        return trace and trace * self.c_clip

    def lookahead(self, resolution: float) -> float:
        return super().lookahead(resolution) + 1  # The first hop has no c.


@dataclass(frozen=True, eq=False)
class Retrace(Estimator):
    """A_t = δ_t + γλ min(1, ρ_{t+1}) A_{t+1} (Munos et al., 2016). `returns` is A + Q.

    `values` is Q(s_t, a_t), `next_values` is the mean of Q(s_{t+1}, ·) under π, and ρ is
    exp(`log_ratios`).
    """

    needs = ("values", "next_values", "log_ratios")
    gamma: ArrayLike = 0.99
    lam: ArrayLike = 1.0

    @cached_property
    def decay(self) -> float:
        return _largest(self.gamma) * _largest(self.lam)


@dataclass(frozen=True, eq=False)
class UPGO(Estimator):
    """A_t = δ_t + γ A_{t+1} if δ_{t+1} ≥ 0, else δ_t (Vinyals et al., 2019). `returns` is A + V."""

    gamma: ArrayLike = 0.99

    @cached_property
    def decay(self) -> float:
        return _largest(self.gamma)


class GroupEstimator(Estimator):
    """Compares each trajectory's score S with those that share its id in `groups`.

    `returns` is S. Tied scores give exact zeros, and `drop_ties` takes their groups out of the
    result. With a number for `group_size`, a group of another size is refused. With None, a call in
    which no two trajectories share an id is refused. "any" checks nothing.
    """

    needs = ("groups",)
    uses_baseline = streams = False
    group_size: int | Literal["any"] | None
    drop_ties: bool


@dataclass(frozen=True, eq=False)
class GRPO(GroupEstimator):
    """A = (S − baseline) / scale (Shao et al., 2024).

    `baseline` is the group's "mean", that of its "others", or its mean weighted by "length".
    `scale` is the group's std + `eps` (True), 1 (False), the std of the whole "batch" + `eps`, the
    group's "mean", or the std of its "others" + `eps`.
    """

    scale: bool | Literal["batch", "mean", "others"] = True
    group_size: int | Literal["any"] | None = None
    _: KW_ONLY
    baseline: Literal["mean", "others", "length"] = "mean"
    eps: float = 1e-6
    drop_ties: bool = False


@dataclass(frozen=True, eq=False)
class RLOO(GroupEstimator):
    """A = S − the mean of the group's other scores (Ahmadian et al., 2024)."""

    group_size: int | Literal["any"] | None = None
    _: KW_ONLY
    drop_ties: bool = False


@dataclass(frozen=True, eq=False)
class GDPO(GroupEstimator):
    """A = Σ_k w_k A_k, where A_k is what GRPO gives for reward function k alone."""

    group_size: int | Literal["any"] | None = None
    _: KW_ONLY
    eps: float = 1e-6
    drop_ties: bool = False


ESTIMATORS: tuple[type[Estimator], ...] = (
    *(GAE, TD, NStep, MonteCarlo, TotalReward, VTrace, Retrace, UPGO),
    *(GRPO, RLOO, GDPO),
)


def require_estimator(estimator: object) -> None:
    if type(estimator) in ESTIMATORS:
        return
    if isinstance(estimator, ESTIMATORS):
        problem = (
            f"is a {type(estimator).__name__:.60}, a subclass, whose own fields and code cannot be "
            "honoured; pass the built-in class itself, from a function if you want other defaults"
        )
        raise InvalidRolloutError("estimator", problem)
    raise InvalidRolloutError("estimator", f"is {estimator!r:.60}; pass one such as GAE()")
