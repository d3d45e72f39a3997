"""Run the named parts, or all, and print their tables as Markdown."""

import argparse
import os
import platform

from advantaged.client import Client
from benchmarks.workloads import OTHER_SHAPES, SHAPES
from tests.support.servers import Server


def main() -> None:
    # Spawned children need none of these.
    from benchmarks import chart, features, in_process, link, memory, service, small, tokens

    # verl imports Hugging Face's libraries.
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    parts = {
        "services": lambda: service.against_rivals(client, shapes),
        "link": lambda: link.across_a_link(shapes),
        "interfaces": lambda: service.interfaces(client, server.address, shapes),
        "small": lambda: small.many_small(client, server.address),
        "named": lambda: service.named_run(client, server.address),
        "features": lambda: features.features(client, shapes),
        "growth": lambda: features.growth(client),
        "fairness": lambda: service.fairness(client, server.address),
        "memory": lambda: memory.client_memory(server.address),
        "engine": lambda: in_process.against_peers(shapes),
        "tokens": lambda: tokens.against_verl(client),
        "bytes": lambda: tokens.bytes_moved(server.port),
        "scaling": in_process.scaling,
        "accuracy": in_process.accuracy,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--other-shapes", action="store_true", help="in the parts that go by shape")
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
