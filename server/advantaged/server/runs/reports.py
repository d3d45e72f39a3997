"""Bringing the workers' reports to the ledger, a few times a second and before each scrape."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from wsgiref.types import WSGIEnvironment

from prometheus_client import Metric

from advantaged.server.runs.intake import INTAKE, Report
from advantaged.server.runs.ledger import Ledger
from advantaged.server.runs.series import Scrapers, families

_FETCH_SECONDS = 0.25  # A worker that is killed takes this much of its figures with it.
_PATIENCE_SECONDS = 1.0  # A frozen worker holds up a scrape for this long.


@dataclass(eq=False)
class Page:
    """A collector for one scrape."""

    metrics: list[Metric]

    def collect(self) -> list[Metric]:
        return self.metrics


class Runs:
    """The replica's ledger, kept up to date. Each worker has a thread here that waits for it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._ledger = Ledger()
        self._scrapers = Scrapers()
        self._workers: set[_Worker] = set()

    def follow_this_process(self) -> None:
        self._follow(INTAKE.take)

    def follow(self, pipe: Connection) -> None:
        """Follow the worker that calls `report_to` with the other end, until it exits."""

        def fetch() -> Report:
            pipe.send_bytes(b"?")
            report: Report = pipe.recv()
            return report

        self._follow(fetch)

    def page(self, request: WSGIEnvironment) -> Page:
        """The series, with everything that was answered before the request."""
        with self._lock:
            fetches = [worker.hurry() for worker in self._workers]
        wait(fetches, _PATIENCE_SECONDS)
        with self._lock:
            zero_after = math.inf
            if "HTTP_X_PROMETHEUS_SCRAPE_TIMEOUT_SECONDS" in request:
                zero_after = self._scrapers.visit(request["REMOTE_ADDR"], time.monotonic())
            return Page(families(self._ledger, zero_after))

    def _follow(self, fetch: Callable[[], Report]) -> None:
        worker = _Worker()
        with self._lock:
            self._workers.add(worker)
        threading.Thread(target=self._keep_up, args=(worker, fetch), daemon=True).start()

    def _keep_up(self, worker: "_Worker", fetch: Callable[[], Report]) -> None:
        while True:
            worker.wanted.wait(_FETCH_SECONDS)
            with self._lock:
                fetched = worker.begin()
            try:
                report = fetch()
                with self._lock:
                    self._ledger.add(report, time.monotonic())
            except (EOFError, OSError):  # The worker has exited.
                with self._lock:
                    self._workers.remove(worker)
                    worker.begin().set_result(None)
                return
            finally:
                fetched.set_result(None)


class _Worker:
    """Lets scrapes wait for the next fetch from one worker."""

    def __init__(self) -> None:
        self.wanted = threading.Event()
        self._next: Future[None] = Future()

    def hurry(self) -> Future[None]:
        self.wanted.set()
        return self._next

    def begin(self) -> Future[None]:
        self.wanted.clear()
        begun, self._next = self._next, Future()
        return begun


def report_to(pipe: Connection) -> None:
    """Have this worker answer `Runs.follow`, whatever its event loop is busy with."""

    def answer() -> None:
        with suppress(EOFError, OSError):  # The parent has exited.
            while pipe.recv_bytes():
                pipe.send(INTAKE.take())

    threading.Thread(target=answer, daemon=True).start()
