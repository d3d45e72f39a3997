"""The client for asyncio. Each call means what it does on `Client` and `Stream`."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Self, TypeVar

from advantaged.client.base import BaseClient
from advantaged.client.calls import Call
from advantaged.client.chunks import ArrayLike
from advantaged.client.job import Job
from advantaged.client.pipeline import Pipeline
from advantaged.client.streams import BaseStream
from advantaged.model import Estimator, Result, Rollout

T = TypeVar("T")


class _AwaitedCall(Call[T]):
    def __init__(self, job: Job[T]) -> None:
        super().__init__(job)
        self.finished: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def wake(self) -> None:
        _resolve_soon(self.finished)


class AsyncClient(BaseClient):
    """Safe to share between tasks and event loops. In place of `submit`, make a task."""

    async def compute(
        self, rollout: Rollout, estimator: Estimator, *, normalize: bool = False
    ) -> Result:
        """Compute one batch, of any size. Cancelling the call withdraws what is not yet sent.

        Args:
            rollout: The batch. Its arrays must not change until the call returns.
            estimator: Which advantage to compute, such as `GAE()`.
            normalize: Standardize the advantages over the valid steps of the batch.

        Returns:
            The advantages and returns, shaped like the rewards.

        Raises:
            AdvantagedError: As for `Client.compute`.
        """
        return await self._run(Job.of(rollout, estimator, normalize, copy=False))

    async def compute_episodes(
        self, rollouts: Iterable[Rollout], estimator: Estimator, *, normalize: bool = False
    ) -> list[Result]:
        """Compute rollouts of different lengths in one pass.

        Args:
            rollouts: The rollouts. Groups span them all.
            estimator: Which advantage to compute.
            normalize: Standardize the advantages over the valid steps of all the rollouts.

        Returns:
            A result for each rollout, in order.

        Raises:
            AdvantagedError: As for `Client.compute_episodes`.
        """
        return await self._run(Job.of_episodes(rollouts, estimator, normalize))

    def pipeline(
        self,
        rollouts: Iterable[Rollout] | AsyncIterable[Rollout],
        estimator: Estimator,
        *,
        ahead: int | None = None,
    ) -> AsyncGenerator[Result, None]:
        """Compute many independent rollouts, with several in flight. Use it with `async for`.

        Args:
            rollouts: An iterable of either kind. It is read in this task, only while that asks
                for a result.
            estimator: Which advantage to compute.
            ahead: As for `Client.pipeline`.

        Yields:
            A result for each rollout, in order.

        Raises:
            AdvantagedError: As for `Client.pipeline`.
        """
        return _results(Pipeline(rollouts, estimator, ahead, self._start), rollouts)

    def stream(
        self,
        estimator: Estimator,
        *,
        batch_shape: Sequence[int] | int,
        lookahead: int | None = None,
    ) -> "AsyncStream":
        """Open one continuing rollout, whose chunks get the results of the uncut computation.

        Args:
            estimator: Which advantage to compute. It must not need whole trajectories.
            batch_shape: The shape of each chunk without its time axis.
            lookahead: As for `Client.stream`.

        Returns:
            The stream, for use in an `async with` block.

        Raises:
            InvalidRolloutError: An argument cannot be used for a stream.
        """
        return AsyncStream(self, estimator, batch_shape, lookahead)

    async def close(self) -> None:
        """Fail the calls that are waiting, and disconnect."""
        await asyncio.to_thread(self._connection.close, wait=True)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _start(self, job: Job[Result]) -> _AwaitedCall[Result]:
        self._connection.start(call := _AwaitedCall(job))
        return call

    async def _run(self, job: Job[T]) -> T:
        call = _AwaitedCall(job)
        try:
            self._connection.start(call)
            await call.finished
            return call.outcome()
        finally:
            call.abandon()


async def _results(
    pipeline: Pipeline[_AwaitedCall[Result]], rollouts: Iterable[Rollout] | AsyncIterable[Rollout]
) -> AsyncGenerator[Result, None]:
    source = aiter(rollouts) if isinstance(rollouts, AsyncIterable) else iter(rollouts)
    with closing(pipeline):
        while True:
            while pipeline.wants_more():
                try:
                    pipeline.add(
                        next(source) if isinstance(source, Iterator) else await anext(source)
                    )
                except Exception as error:
                    pipeline.end(error)
            if (call := pipeline.oldest()) is None:
                return
            await call.finished
            yield pipeline.pop_result()


class AsyncStream(BaseStream):
    """A continuing rollout, for one task at a time. Each chunk gets one result, in order."""

    async def push(self, chunk: Rollout) -> list[Result]:
        """Send the next steps. It waits only while over 4 MiB is unacknowledged.

        Args:
            chunk: Any number of steps. Its arrays may be reused as soon as the call returns.

        Returns:
            The results that have arrived, which are those of earlier chunks.

        Raises:
            AdvantagedError: As for `Stream.push`.
        """
        await self._wait(self._push(self._chunks.chunk, chunk))
        return self._collect()

    async def step(self, **fields: ArrayLike) -> list[Result]:
        """`push` for one step, whose result is [1, *batch].

        Args:
            **fields: The fields of a `Rollout`, with arrays that are [*batch].

        Returns:
            The results that have arrived.

        Raises:
            AdvantagedError: As for `Stream.push`.
        """
        await self._wait(self._push(self._chunks.step, fields))
        return self._collect()

    async def flush(self, last_values: ArrayLike | None = None) -> list[Result]:
        """Wait for all remaining results. The stream goes on, but no credit crosses a flush.

        Args:
            last_values: The values to bootstrap from. The default is the last chunk's.

        Returns:
            The results that have not been returned yet.

        Raises:
            AdvantagedError: As for `Stream.flush`.
        """
        await self._wait(self._flush(last_values))
        return self._collect()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        await self._wait(self._mark_for_exit(error))
        self._exit(error)

    async def _wait(self, mark: int | None) -> None:
        if mark is not None:
            woken: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            self._wake_at(mark, partial(_resolve_soon, woken))
            await woken


# Waking another thread's loop costs a system call, so calls that finish together share one.
_due: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = {}


def _resolve_soon(future: asyncio.Future[None]) -> None:
    """On the network thread, resolve a future of a caller's loop."""
    if not _due:
        asyncio.get_running_loop().call_soon(_hand_over)
    _due.setdefault(future.get_loop(), []).append(future)


def _hand_over() -> None:
    while _due:
        loop, futures = _due.popitem()
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(_resolve, futures)


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
