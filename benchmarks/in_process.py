"""The engine by itself: speed beside the peers, growth with size, and float32 error."""

import time
import tracemalloc
from dataclasses import replace
from functools import partial

import numpy as np

from advantaged import engine
from advantaged.model import GAE, Rollout
from benchmarks import peers
from benchmarks.timing import race, race_table, table
from benchmarks.workloads import SHAPES, Shape, default, label, responses

_PEERS = {
    "rlax": peers.with_rlax,
    "rlox": peers.with_rlox,
    "SB3": peers.with_sb3,
    "TorchRL": partial(peers.with_torchrl, vectorized=False),
    "vectorized": partial(peers.with_torchrl, vectorized=True),
}


def against_peers(shapes: list[Shape]) -> dict:
    results = {}
    for shape in shapes:
        rollout = default(shape)
        ours = partial(engine.compute, rollout, GAE())
        calls = {name: prepare(rollout) for name, prepare in _PEERS.items()}
        for call in calls.values():
            np.testing.assert_allclose(call()[0], ours().advantages, atol=1e-3)
        row = race({"engine.compute": ours, **calls})
        row["TorchRL"] = min(row["TorchRL"], row.pop("vectorized"))
        results[label(shape)] = row | {"best of SB3, TorchRL": min(row["SB3"], row["TorchRL"])}
    pairs = [(name, "engine.compute") for name in [*results[label(shapes[0])]][1:]]
    race_table("In process, ms a call (TorchRL: the faster of its two forms)", results, pairs)
    return results


def _cost(shape: Shape, tokens: bool) -> str:
    """Nanoseconds and peak bytes per step, outputs included."""
    given = responses(shape, tool_output=True) if tokens else default(shape)
    steps = shape[0] * shape[1]

    def call() -> None:
        engine.compute(Rollout.from_responses(**given) if tokens else given, GAE())

    best = float("inf")
    for _ in range(5):
        began = time.perf_counter()
        call()
        best = min(best, time.perf_counter() - began)
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{best / steps * 1e9:.1f} ns, {peak / steps:.0f} B"


def scaling() -> None:
    rows = []
    for length, width in SHAPES:
        sizes = (length, width), (10 * length, width)
        costs = [_cost(size, tokens) for tokens in (False, True) for size in sizes]
        rows.append([label(sizes[0]), *costs])
    rows.append([label((131_072, 256)), "", "", _cost((131_072, 256), tokens=True), ""])
    table(
        "engine.compute, time and peak memory per step",
        ["T × N", "Steps", "10 × T", "Tokens", "Tokens, 10 × T"],
        rows,
    )


def accuracy() -> None:
    """The worst float32 error against float64 on the same numbers, with no episode end."""
    rows, lengths = [], (1 << 7, 1 << 11, 1 << 16, 1 << 20)
    for decay in (0.9405, 0.99, 0.999, 0.9999, 1.0):
        errors = []
        for length in lengths:
            worst = 0.0
            for spread, level in ((1, 0), (0, 0), (1, 1000.3), (0, 1000.3)):
                noise = spread * np.random.default_rng(0).standard_normal((2, length, 2))
                rewards, values = np.float32(noise[0] + 0.7), np.float32(noise[1] + level)
                narrow = Rollout(rewards=rewards, values=values, last_values=level)
                got = engine.compute(narrow, GAE(decay, 1))
                wide = replace(narrow, values=values.astype(float), last_values=np.float32(level))
                exact = engine.compute(wide, GAE(decay, 1))
                pairs = (got.advantages, exact.advantages), (got.returns, exact.returns)
                largest = max(np.abs(x).max() for x in (values, exact.advantages, exact.returns))
                worst = max(worst, *(np.abs(a - b).max() / largest for a, b in pairs))
            errors.append(f"{worst:.1e}")
        rows.append([decay, *errors])
    table(
        "float32 error over the largest magnitude", ["γλ", *(f"T = {n:,}" for n in lengths)], rows
    )
