"""The caller's end of a continuing rollout. The clients add only the waiting."""

import weakref
from collections.abc import Callable, Sequence
from copy import copy
from typing import Any, NoReturn

from advantaged.client import network
from advantaged.client.base import BaseClient
from advantaged.client.chunks import ArrayLike, Chunk, Chunks, Flush
from advantaged.client.continuing import Continuing, Entry
from advantaged.client.link import Link
from advantaged.model import AdvantagedError, Estimator, InvalidRolloutError, Result

_MAX_UNACKNOWLEDGED_BYTES = 4 << 20
_OVERHEAD_BYTES = 2048  # The Python objects around a chunk's arrays.


class BaseStream:
    """A call is `_push` or `_flush`, then a wait if that returned a mark, and then `_collect`."""

    def __init__(
        self,
        client: BaseClient,
        estimator: Estimator,
        batch_shape: Sequence[int] | int,
        lookahead: int | None,
    ) -> None:
        self._client = client  # It closes when nothing refers to it.
        self._chunks = Chunks(estimator, batch_shape, lookahead)
        self._rollout = Continuing(self._chunks)
        self._link = client._connection.link_for(self._rollout)
        self._end = self._pushed = self._returned = 0
        self._in_call = False
        self._failure: AdvantagedError | None = None
        self._refusal: Exception | None = None
        self._release = weakref.finalize(self, _release, self._link)
        self._release.atexit = False

    def _push(self, make: Callable[[Any], Chunk], given: object) -> int | None:
        self._begin()
        try:
            self._send(make(given))
        except InvalidRolloutError as error:
            self._refuse(error.within(self._pushed, "chunk"))
        except Exception as error:
            self._refuse(error)
        self._pushed += 1
        mark = self._end - _MAX_UNACKNOWLEDGED_BYTES
        return mark if mark > self._rollout.acknowledged else None

    def _flush(self, last_values: ArrayLike | None) -> int | None:
        self._begin()
        try:
            flush = self._chunks.flush(last_values)
            if not self._pushed:
                return None
            self._send(flush)
        except Exception as error:
            self._refuse(error)
        return self._end

    def _wake_at(self, mark: int, wake: Callable[[], None]) -> None:
        network.loop().call_soon_threadsafe(self._rollout.wake_at, mark, wake)

    def _collect(self) -> list[Result]:
        """The results that have arrived, or an error that carries them."""
        rollout = self._rollout
        if failure := self._failure or rollout.failure or rollout.outage:
            self._fail(failure)
        if refusal := rollout.refused_flush:
            rollout.refused_flush = None
            refusal.results = self._take_ready()
            self._refuse(refusal)
        results = self._take_ready()
        self._in_call = False
        return results

    def _mark_for_exit(self, error: BaseException | None) -> int | None:
        """Leaving waits for what is in flight, unless its results would go to nobody."""
        if self._failure or self._in_call or error not in (None, self._refusal):
            return None
        return self._end

    def _exit(self, error: BaseException | None) -> None:
        """Close, and see that the caller has had a result or an error for every chunk."""
        rollout, missing = self._rollout, self._pushed - self._returned
        try:
            if isinstance(error, AdvantagedError) and error is self._refusal:
                error.results = [*error.results, *self._take_ready()]
            elif error is None and missing and not (self._failure or self._in_call):
                problem = f"the stream ended with {missing} chunks unanswered; call flush"
                self._fail(rollout.failure or rollout.outage or AdvantagedError(problem))
        finally:
            self._failure = self._failure or AdvantagedError("the stream is closed")
            self._release()

    def _begin(self) -> None:
        if self._in_call and not self._failure:
            # Nobody knows whether its chunk went, and going on might join steps that are apart.
            self._fail(AdvantagedError("an earlier call on this stream was interrupted"))
        if failure := self._failure or self._rollout.failure:
            self._fail(failure)
        self._in_call = True

    def _send(self, item: Chunk | Flush) -> None:
        loop = self._client._connection.loop()
        self._end += item.nbytes + _OVERHEAD_BYTES
        loop.call_soon_threadsafe(self._link.send, Entry(item, self._end))

    def _take_ready(self) -> list[Result]:
        ready, results = self._rollout.ready, []
        while ready:
            chunk, estimate = ready.popleft()
            results.append(chunk.result(estimate))
        self._returned += len(results)
        return results

    def _refuse(self, error: Exception) -> NoReturn:
        """Raise an error after which the stream goes on."""
        self._in_call, self._refusal = False, error
        raise error from None

    def _fail(self, failure: AdvantagedError) -> NoReturn:
        """Raise an error that ends the stream."""
        self._failure = failure
        self._release()
        error = copy(failure)
        error.results = self._take_ready()
        raise error


def _release(link: Link[Continuing]) -> None:
    if not network.is_forked():
        network.loop().call_soon_threadsafe(link.close, AdvantagedError("the stream is closed"))
