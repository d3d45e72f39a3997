"""Timing contenders in turn, and printing tables."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

Results = Mapping[str, Mapping[str, float]]
"""Seconds, by workload and then by contender."""


def race(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 7, turn_seconds: float = 0.06
) -> dict[str, float]:
    """Each one's median seconds. They take short turns, so all see the same machine."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            if sum(samples[name]) > 1.5:  # One so slow is measured well enough.
                continue
            run()
            turn_ends = time.perf_counter() + turn_seconds
            while (began := time.perf_counter()) < turn_ends:
                run()
                samples[name].append(time.perf_counter() - began)
    return {name: statistics.median(times) for name, times in samples.items()}


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n### {title}\n" if title else "")
    for row in (header, ["---", *["---:"] * (len(header) - 1)], *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def ms(seconds: float) -> str:
    return f"{seconds * 1e3:.3g}" if seconds < 1 else f"{seconds * 1e3:,.0f}"


def times(ratio: float) -> str:
    return f"{ratio:.2f}×" if ratio < 10 else f"{ratio:.0f}×"


def spread(results: Results, name: str, base: str) -> list[str]:
    """The geometric mean, the least and the greatest of `name`'s time over `base`'s."""
    ratios = [row[name] / row[base] for row in results.values()]
    return [times(summary(ratios)) for summary in (statistics.geometric_mean, min, max)]


def race_table(title: str, results: Results, pairs: Iterable[tuple[str, str]]) -> None:
    """Milliseconds by shape, and then for each pair the first one's time over the second's."""
    names = list(next(iter(results.values())))
    rows = [[shape, *(ms(row[name]) for name in names)] for shape, row in results.items()]
    table(title, ["T × N", *names], rows)
    rows = [[f"{name} over {base}", *spread(results, name, base)] for name, base in pairs]
    table("", ["Time of", "Geometric mean", "Least", "Greatest"], rows)
