"""`advantaged top`."""

import json
import time
from contextlib import suppress
from dataclasses import asdict

import click

from advantaged.cli.options import Port, Seconds, mirrored, plain_errors
from advantaged.cli.replicas import Address
from advantaged.cli.watch import WINDOW_SECONDS, Watch
from advantaged.server.settings import Settings

_POLL_SECONDS = 1.0


@click.command()
@click.argument("targets", nargs=-1, metavar="[HOST:METRICS_PORT]...")
@click.option("--json", "as_json", is_flag=True, help="Print the figures so far once, and exit.")
@click.option("--window", type=Seconds(), default=WINDOW_SECONDS, help="What the table covers.")
@mirrored("--metrics-port", "Where none is given.", type=Port(), default=Settings.metrics_port)
def top(targets: tuple[str, ...], as_json: bool, window: float, metrics_port: int) -> None:
    """Show each named run live, summed over the replicas, with the actors that are refused.

    With no address, this reads the server on this machine. A host name stands for all its
    addresses. Ctrl-C ends it.
    """
    with plain_errors():
        addresses = [Address.parse(each, metrics_port) for each in targets or ["127.0.0.1"]]
    watch = Watch(addresses, window)
    if as_json:
        _print_json(watch)
    else:
        _show_live(watch)


def _print_json(watch: Watch) -> None:
    watch.poll()
    click.echo(json.dumps({"runs": {row.run: asdict(row.total) for row in watch.rows()}}))
    if silent := [f"{at} does not answer: {why}" for at, why in watch.replicas.items() if why]:
        raise click.ClickException("; ".join(silent))


def _show_live(watch: Watch) -> None:
    # The other commands start faster without rich.
    from rich.live import Live

    from advantaged.cli.table import table

    with suppress(KeyboardInterrupt), Live(auto_refresh=False) as live:
        while True:
            watch.poll()
            drawn = table(watch.rows(), watch.replicas)
            if live.console.is_interactive:
                live.update(drawn, refresh=True)
            else:  # A pipe or a file gets one table after another.
                live.console.print(drawn, "")
            time.sleep(_POLL_SECONDS)
