"""Many actors behind one slow link, where pings wait behind data. Needs root."""

import json
import subprocess
import sys
import time
from pathlib import Path

from tests.support.namespaces import Cluster

ACTORS = """
import sys
from concurrent.futures import ThreadPoolExecutor
from advantaged import engine
from advantaged.client import GAE, Client
from tests.support.problems import plain_rollout
from tests.support.reference import assert_same

def act(seed):
    rollout = plain_rollout(512, 1024, seed)
    with Client(sys.argv[1]) as client:
        assert_same(client.compute(rollout, GAE()), engine.compute(rollout, GAE()))

with ThreadPoolExecutor(16) as pool:
    list(pool.map(act, range(16)))
"""
NEEDED_BYTES = 16 * 512 * 1024 * (4 + 4 + 4)  # Rewards and values go, and advantages come back.


def limit_to_2_mb_a_second(host):
    """Returns a function that counts the bytes that the host has sent, with their headers."""
    tc = [*host.prefix, "tc"]
    for command in (
        "qdisc add dev eth0 root handle 1: htb default 1",
        "class add dev eth0 parent 1: classid 1:1 htb rate 16mbit quantum 1514",
        "qdisc add dev eth0 parent 1:1 bfifo limit 1000000",
    ):
        subprocess.run([*tc, *command.split()], check=True)
    show = [*tc, "-json", "-statistics", "qdisc", "show", "dev", "eth0"]
    return lambda: json.loads(subprocess.check_output(show))[0]["bytes"]


def test_sixteen_actors_share_a_slow_link_and_send_nothing_twice(capsys):
    with Cluster() as cluster:
        replica, host = cluster.replica(cluster.host()), cluster.host()
        counters = [limit_to_2_mb_a_second(each) for each in (host, replica.host)]
        command = [*host.prefix, sys.executable, "-c", ACTORS, f"{replica.host.ip}:50051"]
        began = time.monotonic()
        subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=150)
        seconds = time.monotonic() - began
        ratio = sum(sent() for sent in counters) / NEEDED_BYTES
        streams = replica.metric("grpc_server_started_total")
    with capsys.disabled():
        print(f"\n{ratio:.2f} times the arrays' bytes, {streams:.0f} streams, {seconds:.0f} s")
    assert ratio < 1.25
