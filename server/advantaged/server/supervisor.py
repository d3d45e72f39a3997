"""Several workers on one port, with one set of metrics."""

import multiprocessing
import os
import shutil
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from ctypes import c_uint64
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.multiprocess import MultiProcessCollector, mark_process_dead

from advantaged.server.logs import configure_logs, log
from advantaged.server.monitoring import HEARTBEAT_TIMEOUT_SECONDS
from advantaged.server.runs.reports import Runs, report_to
from advantaged.server.security import Security
from advantaged.server.settings import Settings, StartupError
from advantaged.server.signals import ignoring_ctrl_c
from advantaged.server.worker import run_worker

_POLL_SECONDS = 0.1
_RESTART_SECONDS = 1.0  # A worker that keeps crashing must not take the CPU from the others.
_START_SECONDS = 60.0
_CPU = "process_cpu_seconds_total"


class _Worker:
    """A process, and the counter that its event loop raises to show that it runs."""

    def __init__(self, process: BaseProcess, beats: c_uint64) -> None:
        self.process = process
        self._beats = beats
        self._seen = self._silent_polls = 0

    def is_frozen(self) -> bool:
        """Time is counted in polls, so that a pause of the whole container condemns nobody."""
        beats = self._beats.value
        self._silent_polls = self._silent_polls + 1 if beats == self._seen else 0
        self._seen = beats
        patience = HEARTBEAT_TIMEOUT_SECONDS if beats else _START_SECONDS
        return self._silent_polls * _POLL_SECONDS > patience


class Supervisor:
    def __init__(self, settings: Settings, security: Security, runs: Runs) -> None:
        self._settings = settings
        self._security = security
        self._runs = runs
        self._workers: list[_Worker] = []
        self._cpu_seconds: dict[str, float] = {}  # Of every worker that there has been.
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
            worker.process.terminate()
        deadline = time.monotonic() + self._settings.grace_seconds * 0.9
        for worker in self._workers:
            worker.process.join(max(deadline - time.monotonic(), 0))
            worker.process.kill()
            worker.process.join()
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
            if not all(worker.process.is_alive() for worker in self._workers):
                raise StartupError("a worker could not start")
            time.sleep(_POLL_SECONDS)
        on_serving()
        restart_at = 0.0
        while not self._stopping:
            self._security.refresh()  # A new worker starts from what is known here.
            for slot, worker in enumerate(self._workers):
                if worker.process.is_alive():
                    if worker.is_frozen():
                        log.error("worker %s has no heartbeat; killing it", worker.process.pid)
                        worker.process.kill()
                elif time.monotonic() > restart_at:
                    self._replace(slot)
                    restart_at = time.monotonic() + _RESTART_SECONDS
            time.sleep(_POLL_SECONDS)

    def collect(self) -> Iterator[Metric]:
        """The process_* metrics: use is summed over all processes, the rest is the parent's."""
        totals: Counter[str] = Counter()
        for process in [worker.process for worker in self._workers]:
            collector = ProcessCollector(pid=lambda pid=process.pid: pid, registry=None)  # type: ignore[misc]
            use = {s.name: s.value for m in collector.collect() for s in m.samples}
            known = self._cpu_seconds.get(process.name, 0)
            self._cpu_seconds[process.name] = max(use.pop(_CPU, 0), known)
            totals.update(use)
        totals.update({_CPU: sum(self._cpu_seconds.values())})
        for metric in ProcessCollector(registry=None).collect():
            if metric.name not in ("process_start_time_seconds", "process_max_fds"):
                metric.samples = [
                    s._replace(value=s.value + totals[s.name]) for s in metric.samples
                ]
            yield metric

    def _stop(self, *_: object) -> None:
        self._stopping = True

    def _replace(self, slot: int) -> None:
        process = self._workers[slot].process
        log.error("worker %s exited with %s; replacing it", process.pid, process.exitcode)
        try:
            mark_process_dead(process.pid, self._directory)  # type: ignore[no-untyped-call]
            self._workers[slot] = self._spawn()
        except OSError as error:
            log.error("cannot start a worker, and will try again: %s", error)

    def _spawn(self) -> _Worker:
        context = multiprocessing.get_context("spawn")
        beats = context.RawValue(c_uint64)
        ours, theirs = context.Pipe()
        arguments = self._settings, self._security, self._directory, theirs, beats
        process = context.Process(target=_work, args=arguments)
        with theirs, ignoring_ctrl_c():
            process.start()
        self._runs.follow(ours)
        return _Worker(process, beats)


def _work(
    settings: Settings, security: Security, directory: str, pipe: Connection, beats: c_uint64
) -> None:
    def beat() -> None:
        beats.value += 1

    configure_logs(settings)
    report_to(pipe)
    parent = multiprocessing.parent_process()
    assert parent is not None
    run_worker(settings, security, on_heartbeat=beat, parent_fd=parent.sentinel)
    if not parent.is_alive():
        shutil.rmtree(directory, ignore_errors=True)
