"""What each run did in the last seconds, from successive readings of the replicas."""

import time
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from prometheus_client.samples import Sample

from advantaged.cli.figures import Counters, Figures, counters_by_run
from advantaged.cli.replicas import Address, read_all

WINDOW_SECONDS = 10.0


class Row(NamedTuple):
    run: str
    total: Figures
    recent: Figures
    """Over the window."""
    latest: Figures
    """Over the last window that had any steps. A run may well call only once a minute."""
    steps_per_second: float
    episodes_per_second: float


@dataclass
class _Growth:
    began: float
    ended: float
    runs: dict[str, Counters]


class _Replica:
    def __init__(self, runs: dict[str, Counters], now: float) -> None:
        self.runs = runs
        self.read_at = now
        self.window: deque[_Growth] = deque()

    def update(self, runs: dict[str, Counters], now: float) -> None:
        grown = {name: run.since(self.runs.get(name, Counters())) for name, run in runs.items()}
        self.window.append(_Growth(self.read_at, now, grown))
        self.runs, self.read_at = runs, now

    def recent(self, run: str) -> list[Counters]:
        return [growth.runs[run] for growth in self.window if run in growth.runs]

    def rate(self, run: str, count: str) -> float:
        seconds = sum(growth.ended - growth.began for growth in self.window)
        return sum(part.counts[count] for part in self.recent(run)) / seconds if seconds else 0.0


class Watch:
    def __init__(self, targets: Sequence[Address], window_seconds: float = WINDOW_SECONDS) -> None:
        self._targets = targets
        self._window_seconds = window_seconds
        self._read: dict[Address, _Replica] = {}
        self._latest: dict[str, Figures] = {}
        self.replicas: dict[Address, str | None] = {}
        """Why each did not answer, or None if it did."""

    def poll(self) -> None:
        self.note(read_all(self._targets), time.monotonic())

    def note(self, pages: Mapping[Address, list[Sample] | str], now: float) -> None:
        self.replicas = {at: page if isinstance(page, str) else None for at, page in pages.items()}
        self._read = {at: replica for at, replica in self._read.items() if at in pages}
        for at, page in pages.items():
            if isinstance(page, str):
                continue
            if at in self._read:
                self._read[at].update(counters_by_run(page), now)
            else:
                self._read[at] = _Replica(counters_by_run(page), now)
        for replica in self._read.values():
            while replica.window and replica.window[0].ended <= now - self._window_seconds:
                replica.window.popleft()

    def rows(self) -> list[Row]:
        """By name. A replica that has stopped answering keeps its share of the totals."""
        totals = defaultdict(list)
        for replica in self._read.values():
            for run, counters in replica.runs.items():
                totals[run].append(counters)
        rows = [self._row(run, Figures.of(totals[run])) for run in sorted(totals)]
        self._latest = {row.run: row.latest for row in rows}
        return rows

    def _row(self, run: str, total: Figures) -> Row:
        replicas = self._read.values()
        recent = Figures.of([part for replica in replicas for part in replica.recent(run)])
        return Row(
            run,
            total,
            recent,
            latest=recent if recent.steps else self._latest.get(run, total),
            steps_per_second=sum(replica.rate(run, "steps") for replica in replicas),
            episodes_per_second=sum(replica.rate(run, "episodes") for replica in replicas),
        )
