"""Which rollouts of a pipeline are in flight. The clients add only the reading and the waiting."""

import operator
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from advantaged.client.calls import Call
from advantaged.client.job import Job
from advantaged.model import AdvantagedError, Estimator, InvalidRolloutError, Result, Rollout
from advantaged.model.calls import require_many

C = TypeVar("C", bound=Call[Result])

# How far a list is read ahead: so many rollouts or bytes, but always two rollouts.
_LIST_ROLLOUTS, _LIST_BYTES = 256, 16 << 20


class Pipeline(Generic[C]):
    def __init__(
        self,
        source: object,
        estimator: Estimator,
        ahead: int | None,
        start: Callable[[Job[Result]], C],
    ) -> None:
        require_many(source)
        if ahead is None:
            self._least, self._most = (
                (2, _LIST_ROLLOUTS) if isinstance(source, list | tuple) else (1, 1)
            )
        elif operator.index(ahead) < 1:
            raise ValueError(f"ahead is {ahead}; pass a number of rollouts from 1 up, or None")
        else:
            self._least = self._most = ahead
        self._estimator, self._start = estimator, start
        self._calls: deque[C] = deque()
        self._nbytes = self._yielded = 0
        self._ended = False
        self._failure: Exception | None = None

    def wants_more(self) -> bool:
        count = len(self._calls)
        room = count < self._least or (count < self._most and self._nbytes < _LIST_BYTES)
        return room and not self._ended

    def add(self, rollout: Rollout) -> None:
        try:
            call = self._start(Job.of(rollout, self._estimator, False, copy=True))
        except AdvantagedError as error:
            self.end(_at(self._yielded + len(self._calls), error))
        else:
            self._calls.append(call)
            self._nbytes += call.nbytes

    def end(self, error: Exception) -> None:
        """The source has raised. A failure waits until the results before it have been yielded."""
        self._ended = True
        if not isinstance(error, StopIteration | StopAsyncIteration):
            self._failure = error

    def oldest(self) -> C | None:
        """The call whose result is next, or None at the end."""
        if self._calls:
            return self._calls[0]
        if self._failure:
            raise self._failure
        return None

    def pop_result(self) -> Result:
        """Call when the oldest call has finished."""
        call = self._calls.popleft()
        self._nbytes -= call.nbytes
        self._yielded += 1
        try:
            return call.outcome()
        except AdvantagedError as error:
            raise _at(self._yielded - 1, error) from None

    def close(self) -> None:
        while self._calls:
            self._calls.pop().abandon()


def _at(position: int, error: AdvantagedError) -> AdvantagedError:
    if isinstance(error, InvalidRolloutError):
        return error.within(position)
    error.position, error.args = position, (f"rollout {position}: {error}",)
    return error
