"""`advantaged demo`."""

import json
import math
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import click
import numpy as np

from advantaged.cli.load import Load, random_rollout, run_load
from advantaged.cli.options import plain_errors
from advantaged.cli.replicas import Address, read_samples
from advantaged.cli.watch import Watch
from advantaged.client import GAE, Client, NonFiniteError, Rollout

_ACTORS, _LENGTH, _WIDTH, _SECONDS = 3, 128, 8, 2.0
_RUN, _BAD_ACTOR = "demo", "actor-3"


@click.command()
def demo() -> None:
    """Run a server and a few actors, of which one goes bad, and show the metrics."""
    # The other commands start faster without rich.
    from rich.console import Console

    from advantaged.cli.table import table

    for name in [name for name in os.environ if name.startswith("ADVANTAGED_")]:
        del os.environ[name]  # They describe some other server.
    with plain_errors(), _server() as (address, metrics_url), Client(address) as client:
        click.echo(f"Server on {address}, metrics on {metrics_url}\n")
        residuals = [2, 1, -0.5]
        rollout = Rollout(rewards=residuals, values=[0.0, 0.0, 0.0], last_values=0.0)
        advantages = client.compute(rollout, GAE(gamma=0.9, lam=0.95)).advantages
        click.echo(f"GAE with gamma 0.9 and lambda 0.95\n  residuals  {residuals}")
        click.echo(f"  advantages {advantages.round(4).tolist()}\n")

        replica = Address.parse(metrics_url)
        watch = Watch([replica])
        watch.poll()
        _stream(address)
        _show_latency(replica)
        _go_bad(address)
        watch.poll()
        click.echo(f"What `advantaged top {replica}` shows")
        Console().print(table(watch.rows(), watch.replicas))


def _stream(address: str) -> None:
    click.echo(f"{_ACTORS} actors stream {_LENGTH} x {_WIDTH} rollouts for {_SECONDS:g} s")
    client = Client(address, run=_RUN)
    outcome = run_load(Load(client, GAE(), _LENGTH, _WIDTH, _ACTORS, _SECONDS, pipelined=True))
    rate = outcome.rollouts / outcome.seconds
    click.echo(f"  throughput {rate * _LENGTH * _WIDTH:,.0f} steps/s ({rate:,.0f} rollouts/s)\n")


def _show_latency(replica: Address) -> None:
    buckets = _latency_buckets(replica)
    click.echo(f"Latency of {buckets[math.inf]:,.0f} messages, from /metrics")
    for share in (0.5, 0.9, 0.99):
        click.echo(f"  p{share * 100:.0f} {_quantile(buckets, share) * 1e3:.2f} ms")


def _go_bad(address: str) -> None:
    click.echo("\nEach actor sends five more rollouts, but one's values have become NaN\n")
    for actor in (f"actor-{number + 1}" for number in range(_ACTORS)):
        rollout = random_rollout(_LENGTH, _WIDTH, GAE())
        if actor == _BAD_ACTOR:
            rollout = replace(rollout, values=np.full((_LENGTH, _WIDTH), np.nan))
        with Client(address, run=_RUN, actor=actor) as client:
            for _ in range(5):
                with suppress(NonFiniteError):
                    client.compute(rollout, GAE())


@contextmanager
def _server() -> Iterator[tuple[str, str]]:
    """A server on free ports: its address and the URL of its metrics."""
    flags = ["--port=0", "--metrics-port=0", "--log-format=json"]
    command = [sys.executable, "-m", "advantaged.cli", "serve", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr is not None
            others = []
            for line in process.stderr:
                if line.startswith("{") and "address" in (record := json.loads(line)):
                    break
                others.append(line)
            else:
                raise click.ClickException(f"the server did not start: {''.join(others)}")
            yield record["address"], record["metrics"]
        finally:
            process.terminate()


def _latency_buckets(replica: Address) -> dict[float, float]:
    """The number of messages up to each bound, in seconds."""
    buckets: Counter[float] = Counter()
    for sample in read_samples(replica):
        if sample.name == "advantaged_request_duration_seconds_bucket":
            buckets[float(sample.labels["le"])] += int(sample.value)
    return dict(sorted(buckets.items()))


def _quantile(buckets: dict[float, float], share: float) -> float:
    """Interpolated within its bucket, as Prometheus does."""
    rank, low, below = share * buckets[math.inf], 0.0, 0.0
    for high, count in buckets.items():
        if count >= rank:
            return (
                low if high == math.inf else low + (high - low) * (rank - below) / (count - below)
            )
        low, below = high, count
    raise AssertionError("the last bucket holds everything")
