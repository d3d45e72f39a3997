"""How an input is declared. Checks, joining, splitting, the codec and diagnosis all read this."""

import dataclasses
from collections.abc import Callable
from functools import cache
from operator import attrgetter
from typing import Any, Literal

from advantaged.model.arrays import ArrayLike


@dataclasses.dataclass(frozen=True, slots=True)
class Field:
    """One input array."""

    per: Literal["step", "trajectory"]
    """What it has an entry for."""
    holds: Literal["numbers", "flags", "counts", "ids", "scores"]
    """Numbers take the dtype of the result. Scores are float64, and may have an axis of reward
    functions."""
    absent: float | None = None
    """What leaving it out amounts to, when a rollout is joined to others that have it. A bootstrap
    is NaN, so that it is refused if it is needed. None: they must all have it, or none."""
    scalar: bool = False
    """Whether one number may stand for all entries."""
    on_demand: bool = False
    """Whether it is read, and sent, only for an estimator that `needs` it."""
    at_valid_steps: bool = False
    """It must be finite at every valid step, and formulas find it, if given, in `steps.inputs`."""
    bootstraps: str = ""
    """It must be finite where a step bootstraps from it. This says why, and what to pass."""


Option = Callable[[str, Any], Any]
"""An input that is not an array is declared by its check, which gives None for "not stated"."""


def declare(declaration: Field | Option) -> ArrayLike:
    """A dataclass attribute that is an input, and None unless it is given."""
    return dataclasses.field(default=None, metadata={"input": declaration})


@cache
def fields_of(inputs: type) -> dict[str, Field]:
    return {name: item for name, item in _declared(inputs).items() if isinstance(item, Field)}


@cache
def options_of(inputs: type) -> dict[str, Option]:
    return {name: item for name, item in _declared(inputs).items() if not isinstance(item, Field)}


@cache
def getter_of(inputs: type) -> Callable[[Any], tuple[Any, ...]]:
    """A quick way to the values of all the fields, in the order of `fields_of`."""
    return attrgetter(*fields_of(inputs))


def _declared(inputs: type) -> dict[str, Any]:
    return {
        item.name: item.metadata["input"] for item in dataclasses.fields(inputs) if item.metadata
    }
