"""The errors that callers catch."""

from collections.abc import Iterable, Sequence
from typing import Any, Self


class AdvantagedError(Exception):
    """The base of every error of this package."""

    position: int | None = None
    """Where a call takes many rollouts or chunks, the one that failed, counting from 0."""
    results: Sequence[Any] = ()
    """From a continuing stream: the results that were ready and not yet returned."""


class UnavailableError(AdvantagedError):
    """The service stayed out of reach, or busy, for the whole timeout."""


class ServerTooOldError(AdvantagedError):
    """The call uses something that the server's release lacks, and no replica is newer."""


class AuthenticationError(AdvantagedError):
    """A token or a certificate was refused, by either end."""


class InvalidRolloutError(AdvantagedError, ValueError):
    """The input cannot be given a right answer. Sending it again will not help.

    `field` and `index` name the entry at fault; `index` is empty for a field as a whole.
    """

    def __init__(
        self,
        field: str,
        problem: str,
        index: Iterable[int] = (),
        position: int | None = None,
        unit: str = "rollout",
    ) -> None:
        self.field = field
        self.problem = problem
        self.index = tuple(map(int, index))
        self.position = position
        self._unit = unit
        super().__init__(field, problem, self.index, position, unit)

    def __str__(self) -> str:
        prefix = "" if self.position is None else f"{self._unit} {self.position}: "
        return f"{prefix}{self.field}{list(self.index) or ''} {self.problem}"

    def at(self, index: Iterable[int], field: str | None = None) -> Self:
        """The same error in other coordinates."""
        return type(self)(field or self.field, self.problem, index, self.position, self._unit)

    def within(self, position: int, unit: str = "rollout") -> Self:
        """The same error, naming which of many inputs it is about."""
        return type(self)(self.field, self.problem, self.index, position, unit)


class NonFiniteError(InvalidRolloutError):
    """A NaN or an infinity would reach the answer."""


class TooLargeError(InvalidRolloutError):
    """Something that cannot be split is over one of the server's limits."""
