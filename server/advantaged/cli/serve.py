"""`advantaged serve`."""

import os
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

import click
from prometheus_client import values

from advantaged.cli.options import ByteCount, Decorator, Port, Seconds, mirrored, secret_file
from advantaged.server.settings import MIB, Limits, Settings, StartupError


def _workers(_: click.Context, __: click.Parameter, value: str) -> int:
    if value == "auto":
        import joblib  # Slow to import. Unlike os.cpu_count, it follows a container's quota.

        return int(joblib.cpu_count()) if sys.platform == "linux" else 1
    if not value.isdecimal() or not 1 <= int(value) <= 1024:
        raise click.BadParameter("pass a number from 1 to 1024, or auto")
    return int(value)


def _ignore_inherited_metrics_directory() -> None:
    """It is another program's. The library has already seen it on import, so it must look again."""
    for name in ("PROMETHEUS_MULTIPROC_DIR", "prometheus_multiproc_dir"):
        os.environ.pop(name, None)
    values.ValueClass = values.get_value_class()  # type: ignore[no-untyped-call]


def _setting(flag: str, kind: Any, help_text: str) -> Decorator:
    name = flag.removeprefix("--").replace("-", "_")
    default = getattr(Limits if hasattr(Limits, name) else Settings, name)
    return mirrored(flag, help_text, type=kind, default=default)


@click.command()
@_setting("--host", str, "The address of both ports.")
@_setting("--port", Port(), "The gRPC port; 0 picks a free one.")
@_setting("--unix-socket", str, "Serve gRPC on this path instead of a port.")
@_setting("--metrics-port", Port(), "The HTTP port of /metrics and /healthz; 0 picks a free one.")
@mirrored(
    "--workers",
    "Processes on the port; auto follows the CPU quota.",
    default="1",
    metavar="N|auto",
    callback=_workers,
)
@secret_file("--tls-cert", "The server's PEM certificate chain.")
@secret_file("--tls-key", "Its PEM key.")
@secret_file("--tls-client-ca", "Require client certificates from these authorities.")
@secret_file("--token-file", "Require one of these bearer tokens, one a line; or ADVANTAGED_TOKEN.")
@_setting("--max-message-bytes", ByteCount(16 * 1024, 1024 * MIB), "The largest message.")
@_setting(
    "--max-request-bytes", ByteCount(16 * 1024, 1024 * MIB), "The largest request sent in parts."
)
@_setting("--max-request-steps", click.IntRange(1, 1 << 26), "The most steps in one request.")
@_setting("--max-streams", click.IntRange(1, 1_000_000), "The most open calls per worker.")
@_setting("--max-stream-buffer-bytes", ByteCount(16 * 1024, 1 << 50), "The most one stream holds.")
@_setting(
    "--max-buffer-bytes", ByteCount(16 * 1024, 1 << 50), "The most all calls of a worker hold."
)
@_setting("--max-connection-age-seconds", Seconds(), "How often clients reconnect and read DNS.")
@_setting("--grace-seconds", Seconds(), "The time from SIGTERM to exit, at most.")
@_setting("--log-format", click.Choice(["text", "json"], False), "How log lines look.")
@_setting("--log-level", click.Choice(["debug", "info", "warning", "error"], False), "What to log.")
def serve(**options: Any) -> None:
    """Run the service until SIGTERM or Ctrl-C."""
    _ignore_inherited_metrics_directory()
    from advantaged.server import lifecycle  # The other commands start faster without it.

    options["max_request_bytes"] = max(options["max_request_bytes"], options["max_message_bytes"])
    limits = Limits(**{field.name: options.pop(field.name) for field in fields(Limits)})
    for name in ("unix_socket", "tls_cert", "tls_key", "tls_client_ca", "token_file"):
        options[name] = Path(options[name]) if options[name] else None
    options["host"] = options["host"].strip("[]")
    try:
        lifecycle.serve(
            Settings(limits=limits, token=os.environ.get("ADVANTAGED_TOKEN"), **options)
        )
    except StartupError as error:
        raise click.ClickException(str(error)) from None
