"""Small rollouts: many at once, and how long each holds its caller."""

import asyncio
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from advantaged.client import GAE, AsyncClient, Client, Result, Rollout
from benchmarks import rivals
from benchmarks.timing import ms, race, table, times
from benchmarks.workloads import default

_COUNT, _CALLERS = 1000, 8
_PLAIN = f"plain, {_CALLERS} threads"


def many_small(client: Client, address: str) -> None:
    rollout = default((128, 8))
    with rivals.rival("plain") as rival, rivals.channel_to(rival) as channel:
        plain = rivals.plain_call(channel, rollout)
        _rates(client, AsyncClient(address), rollout, plain)
        _holding(client, rollout, plain)
    _delay_and_episodes(client, rollout)


def _rates(client: Client, async_client: AsyncClient, rollout: Rollout, plain: Callable) -> None:
    rollouts, estimator = [rollout] * _COUNT, GAE()

    def in_threads(call: Callable[[], object]) -> None:
        list(pool.map(lambda _: [call() for _ in range(_COUNT // _CALLERS)], range(_CALLERS)))

    async def gathered() -> None:
        await asyncio.gather(*(async_client.compute(each, estimator) for each in rollouts))

    def submitted() -> None:
        for future in [client.submit(each, estimator) for each in rollouts]:
            future.result()

    with ThreadPoolExecutor(_CALLERS) as pool, asyncio.Runner() as runner:
        compute = partial(client.compute, rollout, estimator)
        seconds = race(
            {
                _PLAIN: partial(in_threads, plain),
                f"compute, {_CALLERS} threads": partial(in_threads, compute),
                "asyncio.gather": lambda: runner.run(gathered()),
                "submit": submitted,
                "pipeline of a list": lambda: list(client.pipeline(rollouts, estimator)),
            }
        )
    rows = [[n, f"{_COUNT / s:,.0f}", times(seconds[_PLAIN] / s)] for n, s in seconds.items()]
    table(f"{_COUNT:,} rollouts of 128 × 8", ["Through", "A second", "Over plain"], rows)


def _holding(client: Client, rollout: Rollout, plain: Callable) -> None:
    """An actor has one rollout on its way at a time, so each `submit` finds the client idle."""
    estimator, held, called = GAE(), [], []
    for _ in range(7):
        for _ in range(100):
            began = time.perf_counter()
            future = client.submit(rollout, estimator)
            held.append(time.perf_counter() - began)
            future.result()
        called.append(race({"plain": plain}, rounds=1)["plain"])
    ours, theirs = statistics.median(held), statistics.median(called)
    table(
        "How long 128 × 8 holds its caller, ms",
        ["submit", "A plain call", "submit over plain"],
        [[ms(ours), ms(theirs), times(ours / theirs)]],
    )


def _delay_and_episodes(client: Client, rollout: Rollout) -> None:
    estimator, sent_at = GAE(), []

    def slowly() -> Iterator[Rollout]:
        for _ in range(200):
            time.sleep(0.005)
            sent_at.append(time.perf_counter())
            yield rollout

    def delay(results: Iterable[Result]) -> float:
        return statistics.median(time.perf_counter() - sent_at[-1] for _ in results)

    piped = delay(client.pipeline(slowly(), estimator))
    direct = delay(client.compute(each, estimator) for each in slowly())

    rng = np.random.default_rng(0)
    episodes = [
        Rollout(rewards=r, values=v, last_values=0.5)
        for r, v in (rng.standard_normal((2, n), np.float32) for n in rng.integers(20, 501, 1000))
    ]
    together, each = race(
        {
            "together": partial(client.compute_episodes, episodes, estimator),
            "each": lambda: [client.compute(episode, estimator) for episode in episodes],
        }
    ).values()
    measures = {
        "Delay of pipeline at one rollout per 5 ms": (piped, direct),
        "compute_episodes on 1,000 episodes": (together, each),
    }
    rows = [
        [name, ms(ours), ms(base), times(base / ours)] for name, (ours, base) in measures.items()
    ]
    table("Beside one compute for each rollout, ms", ["Measure", "It", "compute", "Speed-up"], rows)
