"""Each estimator and option through `Client.compute`: its cost, and how that grows."""

from dataclasses import replace
from functools import partial

from advantaged.client import Client, NStep
from benchmarks.timing import ms, race, spread, table, times
from benchmarks.workloads import Shape, default, label, variants

_LENGTH, _WIDTH = 512, 512


def features(client: Client, shapes: list[Shape]) -> None:
    results = {label(shape): race(variants(shape, client.compute), 5, 0.01) for shape in shapes}
    _, *names = next(iter(results.values()))
    rows = [[name, *spread(results, name, "default")] for name in names]
    header = ["Feature", "Geometric mean", "Best shape", "Worst shape"]
    table("Features, time over default GAE on as many steps, padding included", header, rows)

    rollout = replace(default((8192, 64)), terminated=None)
    seconds = race({n: partial(client.compute, rollout, NStep(n=n)) for n in (1, 7, 63, 511, 4095)})
    table("NStep on 8192 × 64", ["n", *seconds], [["ms", *map(ms, seconds.values())]])


def growth(client: Client) -> None:
    shapes = (_LENGTH, _WIDTH), (10 * _LENGTH, _WIDTH), (_LENGTH, 10 * _WIDTH)
    calls = {shape: variants(shape, client.compute) for shape in shapes}
    rows = []
    for name in calls[shapes[0]]:
        base, *larger = race({shape: calls[shape][name] for shape in shapes}, 3, 0.01).values()
        rows.append([name, ms(base), *(times(seconds / base) for seconds in larger)])
    header = ["Feature", f"{label(shapes[0])}, ms", "10 × T", "10 × N"]
    table("Time at ten times the size", header, rows)
