"""A real server process on free ports."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import grpc
import psutil
from prometheus_client.parser import text_string_to_metric_families

from advantaged.v1.advantage_pb2_grpc import AdvantageServiceStub

ADVANTAGED = [sys.executable, "-m", "advantaged.cli"]
MIB = 1 << 20


def wait_until(condition, seconds=20.0, what="the condition"):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def run_cli(*arguments, env=None):
    command = [*ADVANTAGED, *map(str, arguments)]
    environment = os.environ | (env or {})
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)


def http_get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=10) as page:
        return page.read().decode()


class Server:
    """`advantaged serve` with `flags`. `prefix`, such as `ip netns exec`, goes before it."""

    def __init__(self, *flags, env=None, prefix=()):
        self._command = [
            *prefix,
            *ADVANTAGED,
            "serve",
            "--port=0",
            "--metrics-port=0",
            *map(str, flags),
        ]
        self._env = os.environ | (env or {})
        self._directory = tempfile.TemporaryDirectory()
        self._log = Path(self._directory.name, "log")
        self.start()

    def start(self, *flags):
        """Start, or after a stop start again on the same gRPC port, with more `flags`."""
        with self._log.open("w") as log:
            self.process = subprocess.Popen([*self._command, *flags], env=self._env, stderr=log)

        def announced():
            assert self.process.poll() is None, self.log()
            return re.search(r"listening on (\S+) .*?metrics on (http://\S+/metrics)", self.log())

        self.address, self.metrics_url = wait_until(announced, 60, "the start-up line").groups()
        if not self.address.startswith("unix:"):
            self.port = int(self.address.rpartition(":")[2])
            self._command = [f"--port={self.port}" if x == "--port=0" else x for x in self._command]

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(30)

    def log(self):
        return self._log.read_text()

    def metric(self, name, **labels):
        """The sum of the samples with this name and these labels."""
        families = text_string_to_metric_families(http_get(self.metrics_url))
        samples = [s for family in families for s in family.samples if s.name == name]
        assert samples, f"/metrics has no {name}"
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    def peak_mib(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024

    def channel(self):
        """A plain channel with a connection of its own."""
        options = [
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_http_proxy", 0),
            ("grpc.max_receive_message_length", -1),
        ]
        return grpc.insecure_channel(self.address, options)

    def stub(self):
        return AdvantageServiceStub(self.channel())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            for child in psutil.Process(self.process.pid).children():
                child.kill()
            self.stop(signal.SIGKILL)
        self._directory.cleanup()
