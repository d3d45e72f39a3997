"""Options that more than one command uses."""

import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from advantaged.client import AdvantagedError

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def mirrored(flag: str, help_text: str, **settings: Any) -> Decorator:
    """An option that also reads ADVANTAGED_<FLAG>."""
    variable = "ADVANTAGED_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, help=help_text, envvar=variable, show_envvar=True, **settings)


def secret_file(flag: str, help_text: str) -> Decorator:
    def require_not_blank(_: click.Context, option: click.Parameter, value: str | None) -> Any:
        # click takes an empty variable for an unset one, which here would mean no security.
        if value == "" or (value is None and str(option.envvar) in os.environ):
            raise click.BadParameter("it is set but empty")
        return value

    return mirrored(flag, help_text, metavar="FILE", callback=require_not_blank)


class Port(click.IntRange):
    name = "port"

    def __init__(self) -> None:
        super().__init__(0, 65535)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if str(value).startswith("tcp://"):
            self.fail(
                "Kubernetes sets this variable to tcp://... for a Service of the same name; set "
                "enableServiceLinks: false in the pod, or set the variable yourself"
            )
        return super().convert(value, param, ctx)


class ByteCount(click.IntRange):
    """A number of bytes, with KiB, MiB or GiB if wanted."""

    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not (match := re.fullmatch(r"(\d+) ?(?:([KMG])iB?)?", str(value))):
            self.fail("pass a number of bytes, such as 33554432 or 32MiB")
        return super().convert(int(match[1]) * 1024 ** " KMG".index(match[2] or " "), param, ctx)


class Seconds(click.FloatRange):
    name = "seconds"

    def __init__(self) -> None:
        super().__init__(0, 1_000_000, min_open=True)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        seconds = super().convert(value, param, ctx)
        if math.isnan(seconds):
            self.fail("nan is not a number of seconds")
        return seconds


def client_security(command: Callable[..., Any]) -> Callable[..., Any]:
    """The security settings of `Client`, under the same names."""
    for option in (
        secret_file("--token-file", "A file with the bearer token; else ADVANTAGED_TOKEN."),
        click.option("--tls-server-name", help="The name to expect in the server's certificate."),
        click.option("--tls-key", metavar="FILE", help="The key of --tls-cert."),
        click.option("--tls-cert", metavar="FILE", help="A client certificate, for mutual TLS."),
        click.option("--tls-ca", metavar="FILE", help="Use TLS, trusting these authorities."),
        click.option("--tls", is_flag=True, help="Use TLS, trusting the default authorities."),
    ):
        command = option(command)
    return command


@contextmanager
def plain_errors() -> Iterator[None]:
    """Show what a client raises as one line."""
    try:
        yield
    except (AdvantagedError, ValueError) as error:
        raise click.ClickException(str(error)) from None
