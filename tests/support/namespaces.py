"""A cluster in network namespaces: hosts on a bridge, a DNS name, replicas and actors. Needs root.

No device or route is added to the machine's own namespace, so no packet can leave the cluster,
and the default ports are always free in it.
"""

import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from advantaged import engine
from advantaged.client import GAE, Client, Result
from tests.support.problems import plain_rollout, rows
from tests.support.servers import Server, wait_until

NAME = "advantaged.test"
_CLONE_NEWNET = 0x40000000
_ACTOR_LIFETIME_SECONDS = 240
_DROP_EVERYTHING = """
table inet partition {
    chain input { type filter hook input priority 0; iifname "eth0" drop; }
    chain output { type filter hook output priority 0; oifname "eth0" drop; }
}
"""


def _ip(command):
    subprocess.run(["ip", *command.split()], check=True)


class Host:
    def __init__(self, namespace, ip):
        self.ip = ip
        self.path = f"/run/netns/{namespace}"
        self.prefix = ["ip", "netns", "exec", namespace]

    def call(self, function, *args, **kwargs):
        """Call `function` on a thread whose sockets are this host's. gRPC needs a process."""

        def inside():
            with open(self.path) as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0
            return function(*args, **kwargs)

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(inside).result()

    def partition(self):
        """From now on, drop every packet to or from this host in silence."""
        command = [*self.prefix, "nft", "-f", "-"]
        subprocess.run(command, input=_DROP_EVERYTHING, text=True, check=True)


class Replica:
    def __init__(self, host, server):
        self.host, self.server = host, server

    def metric(self, name):
        return self.host.call(self.server.metric, name)


class Cluster(ExitStack):
    """Leaving the `with` block ends and removes everything that was made in it."""

    def __init__(self):
        super().__init__()
        self._name = f"advantaged-{uuid.uuid4().hex[:8]}"
        self._hosts = 0
        self._dns = None

    def host(self):
        switch = f"{self._name}-switch"
        if not self._hosts:
            self._namespace(switch)
            _ip(f"-n {switch} link add bridge0 up type bridge")
        self._hosts += 1
        name, port = f"{self._name}-{self._hosts}", f"port{self._hosts}"
        host = Host(name, f"10.77.0.{self._hosts}")
        self._namespace(name)
        _ip(f"-n {name} link add eth0 type veth peer name {port} netns {switch}")
        _ip(f"-n {switch} link set {port} master bridge0 up")
        _ip(f"-n {name} address add {host.ip}/24 dev eth0")
        _ip(f"-n {name} link set eth0 up")
        _ip(f"-n {name} link set lo up")
        return host

    def publish(self, hosts):
        """Make NAME resolve to these hosts and no others."""
        if self._dns is None:
            self._start_dns()
        self._records.write_text("".join(f"{host.ip} {NAME}\n" for host in hosts))
        loads = self._dns_loads()
        self._dns.send_signal(signal.SIGHUP)
        wait_until(lambda: self._dns_loads() > loads, what="dnsmasq to reload")

    def replica(self, host, *flags):
        server = Server("--host=0.0.0.0", "--port=50051", *flags, prefix=host.prefix)
        return Replica(host, self.enter_context(server))

    def actors(self, count, timeout):
        """`count` actors on a new host, each with a client of its own for NAME."""
        host = self.host()
        settings = Path("/etc/netns", host.prefix[-1])  # `ip netns exec` mounts these over /etc.
        settings.mkdir(parents=True)
        self.callback(shutil.rmtree, settings)
        (settings / "resolv.conf").write_text(f"nameserver {self._dns_host.ip}\n")
        process = self._start(
            [*host.prefix, sys.executable, "-m", __name__, str(count), str(timeout)],
            cwd=Path(__file__).parents[2],
            env={key: value for key, value in os.environ.items() if "proxy" not in key.lower()},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        return Actors(process)

    def _namespace(self, name):
        _ip(f"netns add {name}")
        self.callback(_ip, f"netns delete {name}")

    def _start(self, command, **options):
        process = self.enter_context(subprocess.Popen(command, **options))
        self.callback(process.kill)
        return process

    def _start_dns(self):
        directory = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._records, self._dns_log = directory / "hosts", directory / "log"
        self._records.touch()
        self._dns_host = self.host()
        flags = ["--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--local=/#/"]
        command = [*self._dns_host.prefix, "dnsmasq", *flags, f"--addn-hosts={self._records}"]
        with self._dns_log.open("w") as log:
            self._dns = self._start(command, stderr=log)
        wait_until(self._dns_loads, what="dnsmasq to start")

    def _dns_loads(self):
        assert self._dns.poll() is None, self._dns_log.read_text()
        return self._dns_log.read_text().count(f"read {self._records}")


class Actors:
    """The test's end of a process of actors. A report is a list of `_Actor.record`s."""

    def __init__(self, process):
        self._process = process

    def report(self):
        print(file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def wait_for_progress(self, seconds=30):
        """Return when every actor has done a whole round that it began after this call."""
        goals = [actor["rounds"] + 2 for actor in self.report()]

        def reached():
            report = self.report()
            assert not [actor for actor in report if actor["error"]]
            return all(a["rounds"] >= goal for a, goal in zip(report, goals, strict=True))

        wait_until(reached, seconds, "every actor to make progress")

    def finish(self):
        """Let the actors end their rounds, and give the last report."""
        return json.loads(self._process.communicate(timeout=60)[0])


class _Actor(threading.Thread):
    """Sends rounds of fresh rollouts through one call. A missing or wrong result is an error."""

    def __init__(self, number, call, timeout, stop):
        super().__init__(daemon=True)
        self._seeds = iter(range(number << 20, (number + 1) << 20))
        self._timeout, self._stopping = timeout, stop
        self.record = {"call": call, "rounds": 0, "pause": 0.0, "error": None}

    def run(self):
        try:
            with Client(f"{NAME}:50051", timeout=self._timeout) as client:
                getattr(self, f"_{self.record['call']}")(client)
        except Exception as error:
            self.record["error"] = f"{type(error).__name__}: {error}"

    def _rounds(self):
        while not self._stopping.wait(0.1):
            began_at = time.monotonic()
            yield [plain_rollout(64, 8, seed) for seed in islice(self._seeds, 3)]
            self.record["pause"] = max(self.record["pause"], time.monotonic() - began_at)
            self.record["rounds"] += 1

    def _compute(self, client):
        for rollouts in self._rounds():
            _verify(rollouts, [client.compute(rollout, GAE()) for rollout in rollouts])

    def _pipeline(self, client):
        for rollouts in self._rounds():
            _verify(rollouts, client.pipeline(rollouts, GAE()))

    def _stream(self, client):
        with client.stream(GAE(), batch_shape=8) as stream:
            for rollout, *_ in self._rounds():
                results = []
                for start in range(0, 64, 16):
                    results += stream.push(rows(rollout, start, start + 16))
                    time.sleep(0.1)  # So that a fault most likely finds chunks held on the server.
                _verify([rollout], [Result.concat(results + stream.flush())])


def _verify(rollouts, results):
    for rollout, result in zip(rollouts, results, strict=True):
        expected = engine.compute(rollout, GAE())
        np.testing.assert_allclose(result.advantages, expected.advantages, atol=1e-4)
        np.testing.assert_allclose(result.returns, expected.returns, atol=1e-4)


def _act(count, timeout):
    """Print a report for each line of input, and a last one at its end."""
    signal.alarm(_ACTOR_LIFETIME_SECONDS)
    stop, calls = threading.Event(), cycle(["compute", "pipeline", "stream"])
    actors = [_Actor(number, next(calls), timeout, stop) for number in range(count)]
    for actor in actors:
        actor.start()
    for _ in sys.stdin:
        print(json.dumps([actor.record for actor in actors]), flush=True)
    stop.set()
    for actor in actors:
        actor.join()
    print(json.dumps([actor.record for actor in actors]))


if __name__ == "__main__":
    _act(int(sys.argv[1]), float(sys.argv[2]))
