"""`advantaged bench`."""

import json
import re
import sys
from typing import Any

import click
import numpy as np

from advantaged.cli.load import Load, run_load
from advantaged.cli.options import Seconds, client_security, plain_errors
from advantaged.client import Client, NStep
from advantaged.wire.estimators import KINDS

_NAMES = {kind.__name__.lower(): kind for kind in KINDS.values()}
_N_STEP_N = 5


def _shape(_: click.Context, __: click.Parameter, value: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d*)\s*[xX×,]\s*([1-9]\d*)", value)):
        raise click.BadParameter("pass steps x trajectories, such as 128x8")
    return int(match[1]), int(match[2])


@click.command()
@click.argument("target")
@click.option("--shape", default="128x8", callback=_shape, help="Steps x trajectories.")
@click.option("--estimator", type=click.Choice([*_NAMES], False), default="gae")
@click.option("--actors", type=click.IntRange(1, 256), default=2, help="Client processes.")
@click.option("--duration", type=Seconds(), default=5.0, help="Seconds to run.")
@click.option("--pipeline", is_flag=True, help="Use pipeline in place of one compute at a time.")
@click.option("--timeout", type=Seconds(), default=10.0, help="The client's timeout in seconds.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as one JSON object.")
@client_security
def bench(
    target: str,
    shape: tuple[int, int],
    estimator: str,
    actors: int,
    duration: float,
    pipeline: bool,
    as_json: bool,
    **client_settings: Any,
) -> None:
    """Measure a running server with random rollouts."""
    kind = _NAMES[estimator]
    settings = NStep(n=_N_STEP_N) if kind is NStep else kind()
    with plain_errors(), click.progressbar(length=100, label="Measuring", file=sys.stderr) as bar:
        load = Load(Client(target, **client_settings), settings, *shape, actors, duration, pipeline)
        outcome = run_load(load, lambda gone: bar.update(int(100 * gone / duration) - bar.pos))
    rate = outcome.rollouts / outcome.seconds
    steps_rate = rate * shape[0] * shape[1]
    p50, p99 = np.quantile(outcome.latencies, [0.5, 0.99]).tolist()
    if as_json:
        figures = {
            "target": target,
            "shape": shape,
            "estimator": estimator,
            "actors": actors,
            "pipeline": pipeline,
            "duration_seconds": outcome.seconds,
            "rollouts": outcome.rollouts,
            "rollouts_per_second": rate,
            "steps_per_second": steps_rate,
            "p50_seconds": p50,
            "p99_seconds": p99,
        }
        click.echo(json.dumps(figures))
    else:
        click.echo(
            f"{kind.__name__} on {shape[0]} x {shape[1]}, "
            f"{actors} actors, {outcome.seconds:.1f} s\n"
            f"  {steps_rate:,.0f} steps/s ({rate:,.0f} rollouts/s)\n"
            f"  latency p50 {p50 * 1e3:.2f} ms, p99 {p99 * 1e3:.2f} ms"
        )
