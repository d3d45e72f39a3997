"""The service over loopback."""

import asyncio
import itertools
import multiprocessing
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np

from advantaged.client import GAE, AsyncClient, Client, NStep, Rollout
from benchmarks import rivals
from benchmarks.timing import ms, race, race_table, table, times
from benchmarks.workloads import SHAPES, default, label, variants
from tests.support.problems import rows


def against_rivals(client: Client, shapes: list) -> dict:
    results = {}
    with ExitStack() as stack:
        channels = {
            kind: stack.enter_context(rivals.channel_to(stack.enter_context(rivals.rival(kind))))
            for kind in rivals.CALLS
        }
        for shape in shapes:
            rollout = default(shape)
            ours = partial(client.compute, rollout, GAE())
            calls = {kind: call(channels[kind], rollout) for kind, call in rivals.CALLS.items()}
            for kind in ("plain", "textbook"):
                np.testing.assert_allclose(calls[kind]()[0], ours().advantages, atol=1e-4)
            results[label(shape)] = race({"Client.compute": ours, **calls})
    race_table("Services, ms a call", results, "Client.compute")
    return results


def interfaces(client: Client, address: str) -> None:
    async_client, results, estimator = AsyncClient(address), {}, GAE()
    for shape in SHAPES:
        rollout = default(shape)
        chunks = [rows(rollout, t, t + 128) for t in range(0, shape[0], 128)]
        repeats = max(1, 20_000 // rollout.rewards.size)  # To spread the cost of entering the loop.

        async def awaited(rollout: Rollout = rollout, repeats: int = repeats) -> None:
            for _ in range(repeats):
                await async_client.compute(rollout, estimator)

        with asyncio.Runner() as runner, client.stream(estimator, batch_shape=shape[1:]) as stream:
            loop = runner.get_loop()
            row = race(
                {
                    "Client.compute": partial(client.compute, rollout, estimator),
                    "AsyncClient.compute": lambda loop=loop, run=awaited: loop.run_until_complete(
                        run()
                    ),
                    "stream": lambda s=stream, chunks=chunks: [*map(s.push, chunks), s.flush()],
                }
            )
        row["AsyncClient.compute"] /= repeats
        results[label(shape)] = row
    race_table(
        "Interfaces, ms a rollout (stream: 128-step chunks, then a flush)",
        results,
        "Client.compute",
    )


def features(client: Client) -> None:
    ratios: dict[str, list[float]] = {}
    for shape in SHAPES:
        calls = {
            name: partial(client.compute, rollout, estimator, normalize=normalize)
            for name, (rollout, estimator, normalize) in variants(shape).items()
        }
        seconds = race(calls)
        for name in [*calls][1:]:
            ratios.setdefault(name, []).append(seconds[name] / seconds["default"])
    summary = [[n, times(statistics.geometric_mean(r)), times(max(r))] for n, r in ratios.items()]
    table("Features, time over default GAE", ["Feature", "Geometric mean", "Worst shape"], summary)

    rollout = replace(default((8192, 64)), terminated=None)
    seconds = race({n: partial(client.compute, rollout, NStep(n=n)) for n in (1, 7, 63, 511, 4095)})
    table("NStep on 8192 × 64", ["n", *seconds], [["ms", *map(ms, seconds.values())]])


def many_small(client: Client) -> None:
    rollout, estimator, count = default((128, 8)), GAE(), 4000
    with rivals.rival("plain") as address, rivals.channel_to(address) as channel:
        call = rivals.plain_call(channel, rollout)

        def callers() -> None:
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(lambda _: [call() for _ in range(count // 8)], range(8)))

        def pipeline() -> None:
            list(client.pipeline(itertools.repeat(rollout, count), estimator))

        seconds = race({"pipeline": pipeline, "plain": callers})

    sent_at: list[float] = []

    def slowly():
        for _ in range(200):
            time.sleep(0.005)
            sent_at.append(time.perf_counter())
            yield rollout

    def delay(results) -> float:
        return statistics.median(time.perf_counter() - sent_at[-1] for _ in results)

    piped = delay(client.pipeline(slowly(), estimator))
    direct = delay(client.compute(each, estimator) for each in slowly())

    rng = np.random.default_rng(0)
    episodes = [
        Rollout(rewards=r, values=v, last_values=0.5)
        for r, v in (rng.standard_normal((2, n), np.float32) for n in rng.integers(20, 501, 1000))
    ]
    ragged = race(
        {
            "together": partial(client.compute_episodes, episodes, estimator),
            "each": lambda: [client.compute(episode, estimator) for episode in episodes],
        }
    )
    rates = [f"{count / each:,.0f}" for each in seconds.values()]
    table(
        "Many small rollouts",
        ["Measure", "Ours", "Beside", "Speed-up"],
        [
            [
                "pipeline of 128 × 8 a second; plain with 8 callers",
                *rates,
                times(seconds["plain"] / seconds["pipeline"]),
            ],
            [
                "pipeline at one rollout per 5 ms, ms of delay; compute",
                ms(piped),
                ms(direct),
                times(direct / piped),
            ],
            [
                "compute_episodes on 1,000 episodes, ms; a compute each",
                *map(ms, ragged.values()),
                times(ragged["each"] / ragged["together"]),
            ],
        ],
    )


def _hog(address: str, started, stop) -> None:
    rollout = default((8192, 256))
    with Client(address) as client:
        while not stop.is_set():
            client.compute(rollout, GAE())
            started.set()


def fairness(client: Client, address: str) -> None:
    call = partial(client.compute, default((128, 8)), GAE())

    def latencies() -> np.ndarray:
        return np.diff([(call(), time.perf_counter())[1] for _ in range(3000)])

    idle = np.median(latencies())
    context = multiprocessing.get_context("spawn")
    started, stop = context.Event(), context.Event()
    hog = context.Process(target=_hog, args=(address, started, stop), daemon=True)
    hog.start()
    started.wait(60)
    p50, p99 = np.quantile(latencies(), [0.5, 0.99])
    stop.set()
    hog.join()
    table(
        "128 × 8 beside a client that sends 8192 × 256 without pause, ms",
        ["Idle median", "Median", "p99", "p99 over idle median"],
        [[ms(idle), ms(p50), ms(p99), times(p99 / idle)]],
    )
