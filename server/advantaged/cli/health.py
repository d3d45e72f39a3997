"""`advantaged health`."""

from contextlib import closing
from http.client import HTTPConnection, HTTPException
from typing import Any

import click

from advantaged.cli.options import Port, Seconds, client_security, mirrored, plain_errors
from advantaged.client import Client
from advantaged.client.health import health_status
from advantaged.server.settings import Settings

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@click.command()
@click.argument("target", required=False)
@click.option("--timeout", type=Seconds(), default=3.0, help="Seconds to wait for the answer.")
@mirrored("--host", "Without TARGET, the server's host.", default=Settings.host)
@mirrored("--metrics-port", "Without TARGET, its port.", type=Port(), default=Settings.metrics_port)
@client_security
def health(
    target: str | None, timeout: float, host: str, metrics_port: int, **security: Any
) -> None:
    """Exit with 0 if the server is serving, and with 1 if not.

    With TARGET, this asks gRPC's health service. Without, it asks /healthz of the server that the
    environment describes, which needs no credentials.
    """
    if target is None:
        status = _over_http(host.strip("[]"), metrics_port, timeout)
    else:
        with plain_errors(), Client(target, timeout=timeout, **security) as client:
            status = health_status(client)
    click.echo(status)
    raise SystemExit(status != "SERVING")


def _over_http(host: str, port: int, timeout: float) -> str:
    try:
        with closing(HTTPConnection(_LOOPBACK.get(host, host), port, timeout)) as connection:
            connection.request("GET", "/healthz")
            return "SERVING" if connection.getresponse().read(8) == b"SERVING\n" else "NOT_SERVING"
    except (OSError, HTTPException) as error:
        raise click.ClickException(
            f"{host}:{port}/healthz does not answer: {error!r:.120}"
        ) from None
