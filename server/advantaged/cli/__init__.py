"""The `advantaged` command."""

import os

# gRPC's core writes a line for every failed handshake, which would let anyone flood the log.
# It reads this setting on import.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import click

from advantaged.cli.bench import bench
from advantaged.cli.demo import demo
from advantaged.cli.health import health
from advantaged.cli.serve import serve
from advantaged.cli.top import top


@click.group(
    commands=[serve, demo, health, bench, top],
    context_settings={"show_default": True, "max_content_width": 100},
)
@click.version_option(package_name="advantaged")
def main() -> None:
    """A gRPC service that computes advantages for reinforcement learning."""
