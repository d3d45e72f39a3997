"""The service over loopback."""

import asyncio
import multiprocessing
import time
from contextlib import ExitStack
from functools import partial

import numpy as np

from advantaged.client import GAE, AsyncClient, Client, Rollout
from benchmarks import rivals
from benchmarks.timing import ms, race, race_table, table, times
from benchmarks.workloads import Shape, chunks, default, label

_OURS = "Client.compute"


def against_rivals(client: Client, shapes: list[Shape]) -> dict:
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
            results[label(shape)] = race({_OURS: ours, **calls})
    pairs = ("plain", _OURS), ("textbook", _OURS), (_OURS, "echo")
    race_table("Services, ms a call", results, pairs)
    return results


def interfaces(client: Client, address: str, shapes: list[Shape]) -> None:
    async_client, results, estimator = AsyncClient(address), {}, GAE()
    for shape in shapes:
        rollout = default(shape)
        parts = chunks(rollout, 128)
        repeats = max(1, 20_000 // rollout.rewards.size)  # To spread the cost of entering the loop.

        async def awaited(rollout: Rollout = rollout, repeats: int = repeats) -> None:
            for _ in range(repeats):
                await async_client.compute(rollout, estimator)

        with asyncio.Runner() as runner, client.stream(estimator, batch_shape=shape[1:]) as stream:
            loop = runner.get_loop()
            row = race(
                {
                    _OURS: partial(client.compute, rollout, estimator),
                    "AsyncClient.compute": lambda loop=loop, run=awaited: loop.run_until_complete(
                        run()
                    ),
                    "stream": lambda s=stream, parts=parts: [*map(s.push, parts), s.flush()],
                }
            )
        row["AsyncClient.compute"] /= repeats
        results[label(shape)] = row
    race_table(
        "Interfaces, ms a rollout (stream: 128-step chunks, then a flush)",
        results,
        [("AsyncClient.compute", _OURS), ("stream", _OURS)],
    )


def named_run(client: Client, address: str) -> None:
    """What the figures about training cost the calls that ask for them."""
    small, large = default((128, 8)), default((512, 1024))
    work = {
        "128 × 8": lambda caller: caller.compute(small, GAE()),
        "pipeline of 1,000 of 128 × 8": lambda caller: list(caller.pipeline([small] * 1000, GAE())),
        "512 × 1024": lambda caller: caller.compute(large, GAE()),
    }
    rows = []
    with Client(address, run="benchmark") as named:
        for name, call in work.items():
            seconds = race({"unnamed": partial(call, client), "named": partial(call, named)}, 15)
            ratio = seconds["named"] / seconds["unnamed"]
            rows.append([name, *map(ms, seconds.values()), times(ratio)])
    table("A named run, ms", ["Work", "Unnamed", "Named", "Named over unnamed"], rows)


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
