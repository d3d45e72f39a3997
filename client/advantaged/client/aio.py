"""The client for asyncio. Each call means what it does on `Client` and `Stream`."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Sequence
from contextlib import closing
from typing import Self

from advantaged.client import jobs
from advantaged.client.base import BaseClient, BaseStream
from advantaged.client.pipeline import Pipeline
from advantaged.client.waiting import AsyncMailbox
from advantaged.model import Estimator, Result, Rollout
from advantaged.model.arrays import ArrayLike


class AsyncClient(BaseClient):
    """Safe to share between tasks and event loops."""

    async def compute(
        self, rollout: Rollout, estimator: Estimator, *, normalize: bool = False
    ) -> Result:
        mailbox = AsyncMailbox()
        call = jobs.compute(self._connection, mailbox, rollout, estimator, normalize)
        return await mailbox.run_async(call)

    async def compute_episodes(
        self, rollouts: Iterable[Rollout], estimator: Estimator, *, normalize: bool = False
    ) -> list[Result]:
        mailbox = AsyncMailbox()
        call = jobs.compute_episodes(self._connection, mailbox, rollouts, estimator, normalize)
        return await mailbox.run_async(call)

    async def pipeline(
        self, rollouts: Iterable[Rollout] | AsyncIterable[Rollout], estimator: Estimator
    ) -> AsyncGenerator[Result, None]:
        mailbox = AsyncMailbox()
        with closing(Pipeline(self._connection, mailbox, rollouts, estimator)) as pipeline:
            while results := await mailbox.run_async(pipeline.next_results()):
                for result in results:
                    yield result

    def stream(
        self,
        estimator: Estimator,
        *,
        batch_shape: Sequence[int] | int,
        lookahead: int | None = None,
    ) -> "AsyncStream":
        return AsyncStream(self, AsyncMailbox(), estimator, batch_shape, lookahead)

    async def close(self) -> None:
        await asyncio.to_thread(self._connection.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class AsyncStream(BaseStream[AsyncMailbox]):
    """A continuing rollout, for one task at a time."""

    async def push(self, chunk: Rollout) -> list[Result]:
        return await self._mailbox.run_async(self._rollout.push(chunk))

    async def step(self, **fields: ArrayLike) -> list[Result]:
        return await self._mailbox.run_async(self._rollout.step(fields))

    async def flush(self, last_values: ArrayLike | None = None) -> list[Result]:
        return await self._mailbox.run_async(self._rollout.flush(last_values))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with closing(self._rollout):
            if kind is None:
                await self._mailbox.run_async(self._rollout.finish())
