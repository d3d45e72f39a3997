"""The service and plain across a link of 1 Gbit/s each way.

The link is the loopback device of a network namespace that ends with this module's process.
"""

import os
import shutil
import subprocess
import sys
from functools import partial

import numpy as np

from advantaged.client import GAE, Client
from benchmarks import rivals
from benchmarks.timing import race, race_table
from benchmarks.workloads import Shape, default, label, sparse
from tests.support.servers import Server

_LEAST_STEPS = 96_000


def across_a_link(shapes: list[Shape]) -> None:
    if os.geteuid() != 0 or not all(map(shutil.which, ("unshare", "ip", "tc"))):
        print("\nThe 1 Gbit/s link is skipped: it needs root, unshare and iproute2.")
        return
    large = [f"{length}x{width}" for length, width in shapes if length * width >= _LEAST_STEPS]
    subprocess.run(["unshare", "--net", sys.executable, "-m", __name__, *large], check=True)


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)


def _limit(addresses: list[str]) -> None:
    """One class for what goes to the servers, and one for what comes from them."""
    _run("tc qdisc add dev lo root handle 1: htb")
    for name, end in (("1:1", "dport"), ("1:2", "sport")):
        # The burst is one packet, so that a pause earns a contender no more than that.
        shape = "rate 1gbit burst 64k cburst 64k quantum 65536"
        _run(f"tc class add dev lo parent 1: classid {name} htb {shape}")
        for address in addresses:
            match = f"match ip {end} {address.rpartition(':')[2]} 0xffff"
            _run(f"tc filter add dev lo parent 1: protocol ip u32 {match} flowid {name}")


def _main(shapes: list[Shape]) -> None:
    if os.path.samefile("/proc/self/ns/net", f"/proc/{os.getppid()}/ns/net"):
        sys.exit("this would slow the machine's own loopback; run: python -m benchmarks link")
    _run("ip link set lo up")
    with (
        Server("--host=127.0.0.1") as server,
        Client(server.address) as client,
        rivals.rival("plain") as address,
        rivals.channel_to(address) as channel,
    ):
        _limit([server.address, address])
        for kind, make in (("dense rewards", default), ("1% of the rewards nonzero", sparse)):
            results = {}
            for shape in shapes:
                rollout = make(shape)
                ours = partial(client.compute, rollout, GAE())
                plain = rivals.plain_call(channel, rollout)
                np.testing.assert_allclose(plain()[0], ours().advantages, atol=1e-4)
                results[label(shape)] = race({"Client.compute": ours, "plain": plain}, rounds=5)
            race_table(f"1 Gbit/s, {kind}, ms a call", results, [("plain", "Client.compute")])


if __name__ == "__main__":
    _main([tuple(map(int, shape.split("x"))) for shape in sys.argv[1:]])
