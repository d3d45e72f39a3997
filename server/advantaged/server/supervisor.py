"""Several workers on one port, with one set of metrics."""

import multiprocessing
import os
import shutil
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.multiprocess import MultiProcessCollector, mark_process_dead

from advantaged.server.logs import configure_logs, log
from advantaged.server.runs.reports import Runs, report_to
from advantaged.server.security import Security
from advantaged.server.settings import Settings, StartupError
from advantaged.server.signals import ignoring_ctrl_c
from advantaged.server.worker import run_worker

_POLL_SECONDS = 0.1
_RESTART_SECONDS = 1.0  # A worker that keeps crashing must not take the CPU from the others.


class Supervisor:
    def __init__(self, settings: Settings, security: Security, runs: Runs) -> None:
        self._settings = settings
        self._security = security
        self._runs = runs
        self._workers: list[BaseProcess] = []
        self._stopping = False
        try:
            self._directory = tempfile.mkdtemp(prefix="advantaged-")
        except OSError:
            raise StartupError(
                "workers share metrics through a temporary directory; mount a tmpfs on /tmp"
            ) from None
        self.registry = CollectorRegistry()
        MultiProcessCollector(self.registry, self._directory)  # type: ignore[no-untyped-call]
        self.registry.register(self)

    def close(self) -> None:
        for worker in self._workers:
            worker.terminate()
        deadline = time.monotonic() + self._settings.grace_seconds * 0.9
        for worker in self._workers:
            worker.join(max(deadline - time.monotonic(), 0))
            worker.kill()
            worker.join()
        shutil.rmtree(self._directory, ignore_errors=True)

    def run(self, serving_workers: Callable[[], int], on_serving: Callable[[], None]) -> None:
        """Keep the workers running until SIGTERM or SIGINT."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._stop)
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = self._directory  # Workers read it on import.
        self._workers = [self._spawn() for _ in range(self._settings.workers)]
        while serving_workers() < len(self._workers):
            if self._stopping:
                return
            if not all(worker.is_alive() for worker in self._workers):
                raise StartupError("a worker could not start")
            time.sleep(_POLL_SECONDS)
        on_serving()
        restart_at = 0.0
        while not self._stopping:
            for slot, worker in enumerate(self._workers):
                if not worker.is_alive() and time.monotonic() > restart_at:
                    log.error("worker %s exited with %s; replacing it", worker.pid, worker.exitcode)
                    mark_process_dead(worker.pid, self._directory)  # type: ignore[no-untyped-call]
                    self._workers[slot] = self._spawn()
                    restart_at = time.monotonic() + _RESTART_SECONDS
            time.sleep(_POLL_SECONDS)

    def collect(self) -> Iterator[Metric]:
        """The process_* metrics: use is summed over all processes, the rest is the parent's."""
        totals: Counter[str] = Counter()
        for worker in self._workers:
            collector = ProcessCollector(pid=lambda pid=worker.pid: pid, registry=None)  # type: ignore[misc]
            totals.update({s.name: s.value for m in collector.collect() for s in m.samples})
        for metric in ProcessCollector(registry=None).collect():
            if metric.name not in ("process_start_time_seconds", "process_max_fds"):
                metric.samples = [
                    s._replace(value=s.value + totals[s.name]) for s in metric.samples
                ]
            yield metric

    def _stop(self, *_: object) -> None:
        self._stopping = True

    def _spawn(self) -> BaseProcess:
        ours, theirs = multiprocessing.Pipe()
        arguments = self._settings, self._security, self._directory, theirs
        worker = multiprocessing.get_context("spawn").Process(target=_work, args=arguments)
        with theirs, ignoring_ctrl_c():
            worker.start()
        self._runs.follow(ours)
        return worker


def _work(settings: Settings, security: Security, directory: str, pipe: Connection) -> None:
    configure_logs(settings)
    report_to(pipe)
    parent = multiprocessing.parent_process()
    assert parent is not None
    run_worker(settings, security, parent_fd=parent.sentinel)
    if not parent.is_alive():
        shutil.rmtree(directory, ignore_errors=True)
