"""Words such as "next_step" on the wire, where each is a value of an enum named after its field."""

from functools import cache
from typing import Any

from advantaged.model import InvalidRolloutError


@cache
def write_choice(name: str, word: str) -> str:
    return f"{name}_{word}".upper()


def read_choice(name: str, field: Any, number: int) -> str:
    """`field` is the descriptor of the message's field."""
    if (value := field.enum_type.values_by_number.get(number)) is None:
        raise InvalidRolloutError(name, f"is {number}, not a known {field.enum_type.name}")
    return str(value.name.lower().removeprefix(f"{name}_"))
