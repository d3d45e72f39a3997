"""Timing contenders in turn, and printing tables."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

_ROUNDS, _TURN_SECONDS = 7, 0.06


def race(contenders: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Each one's median seconds. They take short turns, so all see the same machine."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(_ROUNDS):
        for name, run in contenders.items():
            if sum(samples[name]) > 2:  # One so slow is measured well enough.
                continue
            run()
            turn_ends = time.perf_counter() + _TURN_SECONDS
            while (began := time.perf_counter()) < turn_ends:
                run()
                samples[name].append(time.perf_counter() - began)
    return {name: statistics.median(times) for name, times in samples.items()}


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n### {title}\n")
    for row in (header, ["---", *["---:"] * (len(header) - 1)], *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def ms(seconds: float) -> str:
    return f"{seconds * 1e3:.3g}" if seconds < 1 else f"{seconds * 1e3:,.0f}"


def times(ratio: float) -> str:
    return f"{ratio:.2f}×" if ratio < 10 else f"{ratio:.0f}×"


def race_table(title: str, results: Mapping[str, Mapping[str, float]], base: str) -> None:
    """Milliseconds by shape, and last each contender's geometric mean time over `base`'s."""
    names = list(next(iter(results.values())))
    rows = [[shape, *(ms(row[name]) for name in names)] for shape, row in results.items()]
    ratios = (statistics.geometric_mean(r[n] / r[base] for r in results.values()) for n in names)
    table(title, ["T × N", *names], [*rows, [f"time over {base}", *map(times, ratios)]])
