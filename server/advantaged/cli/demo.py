"""`advantaged demo`."""

import json
import math
import os
import subprocess
import sys
import urllib.request
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import click
from prometheus_client.parser import text_string_to_metric_families

from advantaged.cli.load import Load, run_load
from advantaged.cli.options import plain_errors
from advantaged.client import GAE, Client, Rollout

_ACTORS, _LENGTH, _WIDTH, _SECONDS = 3, 128, 8, 2.0


@click.command()
def demo() -> None:
    """Run a server and a few actors, and show the metrics."""
    for name in [name for name in os.environ if name.startswith("ADVANTAGED_")]:
        del os.environ[name]  # They describe some other server.
    with plain_errors(), _server() as (address, metrics_url), Client(address) as client:
        click.echo(f"Server on {address}, metrics on {metrics_url}\n")
        residuals = [2, 1, -0.5]
        rollout = Rollout(rewards=residuals, values=[0.0, 0.0, 0.0], last_values=0.0)
        advantages = client.compute(rollout, GAE(gamma=0.9, lam=0.95)).advantages
        click.echo(f"GAE with gamma 0.9 and lambda 0.95\n  residuals  {residuals}")
        click.echo(f"  advantages {advantages.round(4).tolist()}\n")

        click.echo(f"{_ACTORS} actors stream {_LENGTH} x {_WIDTH} rollouts for {_SECONDS:g} s")
        outcome = run_load(Load(client, GAE(), _LENGTH, _WIDTH, _ACTORS, _SECONDS, pipelined=True))
        rate = outcome.rollouts / outcome.seconds
        click.echo(
            f"  throughput {rate * _LENGTH * _WIDTH:,.0f} steps/s ({rate:,.0f} rollouts/s)\n"
        )

        buckets = _latency_buckets(metrics_url)
        click.echo(f"Latency of {buckets[math.inf]:,.0f} messages, from /metrics")
        for share in (0.5, 0.9, 0.99):
            click.echo(f"  p{share * 100:.0f} {_quantile(buckets, share) * 1e3:.2f} ms")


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


def _latency_buckets(url: str) -> dict[float, float]:
    """The number of messages up to each bound, in seconds."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
        families = list(text_string_to_metric_families(page.read().decode()))
    buckets: Counter[float] = Counter()
    for sample in (sample for family in families for sample in family.samples):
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
