"""Run the named parts, or all, and print their tables as Markdown."""

import argparse
import os
import platform

from advantaged.client import Client
from benchmarks.workloads import OTHER_SHAPES, SHAPES
from tests.support.servers import Server


def main() -> None:
    from benchmarks import chart, in_process, memory, service  # Not for spawned children.

    parts = {
        "services": lambda: service.against_rivals(client, shapes),
        "interfaces": lambda: service.interfaces(client, server.address),
        "small": lambda: service.many_small(client),
        "features": lambda: service.features(client),
        "fairness": lambda: service.fairness(client, server.address),
        "memory": lambda: memory.client_memory(server.address),
        "engine": lambda: in_process.against_peers(shapes),
        "scaling": in_process.scaling,
        "accuracy": in_process.accuracy,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--other-shapes", action="store_true", help="for services and engine")
    parser.add_argument("--chart", metavar="PNG", help="draw services and engine")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    shapes = OTHER_SHAPES if options.other_shapes else SHAPES

    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    with Server() as server, Client(server.address) as client:
        results = {name: parts[name]() for name in options.parts or parts}
    if options.chart:
        panels = {"Over loopback": results["services"], "In process": results["engine"]}
        chart.draw(panels, options.chart)


if __name__ == "__main__":
    main()
