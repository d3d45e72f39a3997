"""What a trainer's module says when its library is not installed."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Around the imports that `extra` provides."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}; advantaged.client.{extra} needs the {extra} extra: "
            f'run pip install ".[{extra}]" in a clone of advantaged',
            name=error.name,
        ) from error
