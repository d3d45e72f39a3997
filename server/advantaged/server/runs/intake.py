"""What a worker has answered and refused since the ledger last asked."""

import threading
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from advantaged.engine.tally import Tally
from advantaged.model import Moments
from advantaged.server.runs.names import OTHER, UNNAMED, Caller, readable

_MERGE_AT = 128  # Tallies wait to be merged, because one loop over many is cheaper for each.
_MAX_NAMES = 4096  # This is reached only if the ledger stops asking.


class Report(NamedTuple):
    tallies: Sequence[tuple[str, Tally]] = ()
    """Each run's tally."""
    refusals: Sequence[tuple[str, str, int]] = ()
    """The run, the actor and the count."""


class Intake:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tallies: defaultdict[str, list[Tally]] = defaultdict(list)
        self._refusals: Counter[Caller] = Counter()

    def add(self, caller: Caller, tallies: Sequence[Tally], refusals: int) -> None:
        with self._lock:
            if tallies:
                room = caller.run in self._tallies or len(self._tallies) < _MAX_NAMES
                waiting = self._tallies[caller.run if room else OTHER]
                waiting += tallies
                if len(waiting) >= _MERGE_AT:
                    waiting[:] = [_merge(waiting)]
            if refusals:
                room = caller in self._refusals or len(self._refusals) < _MAX_NAMES
                self._refusals[caller if room else Caller(OTHER, OTHER)] += refusals

    def take(self) -> Report:
        with self._lock:
            tallies, self._tallies = self._tallies, defaultdict(list)
            refusals, self._refusals = self._refusals, Counter()
        return Report(
            [(readable(run), _merge(waiting)) for run, waiting in tallies.items()],
            [
                (readable(run), readable(actor) or UNNAMED, count)
                for (run, actor), count in refusals.items()
            ],
        )


def _merge(tallies: Sequence[Tally]) -> Tally:
    return Tally._make(
        Moments.merge(column) if isinstance(column[0], Moments) else sum(column)
        for column in zip(*tallies, strict=True)
    )


INTAKE = Intake()
"""This worker's."""
