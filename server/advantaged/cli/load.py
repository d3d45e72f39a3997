"""Actor processes that put a server under load, for `bench` and `demo`."""

import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from dataclasses import dataclass
from multiprocessing.synchronize import Barrier, Event
from threading import BrokenBarrierError
from typing import Any

import numpy as np

from advantaged.client import Client, Estimator, Rollout
from advantaged.server.signals import ignoring_ctrl_c

_START_SECONDS = 120.0
_AHEAD_ROLLOUTS, _AHEAD_STEPS = 256, 1 << 21  # About what `pipeline` keeps in flight for a list.
_start: Barrier
_abort: Event


def random_rollout(length: int, width: int, estimator: Estimator, seed: int = 0) -> Rollout:
    """A time-major float32 rollout with 1% episode ends, and whatever else `estimator` needs."""
    rng = np.random.default_rng(seed)
    rewards, values = rng.standard_normal((2, length, width), np.float32)
    bootstrap: dict[str, Any] = (
        {"next_values": rng.standard_normal((length, width), np.float32)}
        if "next_values" in estimator.needs
        else {"last_values": rng.standard_normal(width, np.float32)}
    )
    return Rollout(
        rewards=rewards,
        values=values,
        **bootstrap,
        terminated=rng.random((length, width), np.float32) < 0.01,
        autoreset="same_step",
        log_ratios=0.1 * values[::-1] if "log_ratios" in estimator.needs else None,
        groups=np.arange(width) // 8 if "groups" in estimator.needs else None,
    )


@dataclass(frozen=True)
class Load:
    client: Client
    estimator: Estimator
    length: int
    width: int
    actors: int
    seconds: float
    pipelined: bool = False


@dataclass(frozen=True)
class Outcome:
    seconds: float
    latencies: list[float]
    """Seconds from handing over each rollout to having its result."""

    @property
    def rollouts(self) -> int:
        return len(self.latencies)


def run_load(load: Load, on_progress: Callable[[float], object] = lambda _: None) -> Outcome:
    """Run the actors together. `on_progress` is told the seconds gone by."""
    context = multiprocessing.get_context("spawn")
    start, abort = context.Barrier(load.actors + 1), context.Event()
    with ProcessPoolExecutor(load.actors, context, _enter, (start, abort)) as pool:
        try:
            with ignoring_ctrl_c():
                actors = [pool.submit(_act, load, seed) for seed in range(load.actors)]
            while start.n_waiting < load.actors:
                for failed in wait(actors, 0.02, "FIRST_EXCEPTION").done:
                    failed.result()
            start.wait(_START_SECONDS)
            began = time.monotonic()
            while wait(actors, 0.1).not_done:
                on_progress(time.monotonic() - began)
            parts = [actor.result() for actor in actors]
        finally:
            abort.set()
            start.abort()
    latencies = [latency for part in parts for latency in part.latencies]
    return Outcome(max(part.seconds for part in parts), latencies)


def _enter(start: Barrier, abort: Event) -> None:
    global _start, _abort
    _start, _abort = start, abort


def _act(load: Load, seed: int) -> Outcome:
    rollout = random_rollout(load.length, load.width, load.estimator, seed)
    ahead = max(2, min(_AHEAD_ROLLOUTS, _AHEAD_STEPS // (load.length * load.width)))
    sent_at: list[float] = []

    def rollouts() -> Iterator[Rollout]:
        while (now := time.perf_counter()) < began + load.seconds or not sent_at:
            if _abort.is_set():
                return
            sent_at.append(now)
            yield rollout

    with load.client as client:
        client.compute(rollout, load.estimator)  # Connect before the clock starts.
        try:
            _start.wait(_START_SECONDS)
        except BrokenBarrierError:
            return Outcome(0.0, [])
        began = time.perf_counter()
        results = (
            client.pipeline(rollouts(), load.estimator, ahead=ahead)
            if load.pipelined
            else (client.compute(each, load.estimator) for each in rollouts())
        )
        latencies = [time.perf_counter() - sent_at[i] for i, _ in enumerate(results)]
        return Outcome(time.perf_counter() - began, latencies)
