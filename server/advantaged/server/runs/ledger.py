"""A replica's totals for each run. It has no clock and does no I/O."""

from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

from advantaged.engine.tally import Tally
from advantaged.model import Moments
from advantaged.server.runs.intake import Report
from advantaged.server.runs.names import OTHER
from advantaged.server.runs.sums import Sums

MAX_RUNS = 100
MAX_ACTORS = 100
"""Of each run. Only those that were refused are kept."""
YIELD_SECONDS = 300.0
"""A name that has been idle for this long gives way to a new one, if there is no other room."""
FORGET_SECONDS = 3600.0
"""A run that has been idle for this long is dropped."""


class Account:
    def __init__(self, now: float) -> None:
        self.born = self.used = now


A = TypeVar("A", bound=Account)


class Accounts(Generic[A]):
    """A bounded number of accounts by name, the longest idle first."""

    def __init__(self, limit: int, new: Callable[[float], A]) -> None:
        self._limit = limit
        self._new = new
        self.named: OrderedDict[str, A] = OrderedDict()

    def use(self, name: str, now: float) -> A:
        if name not in self.named and len(self.named) >= self._limit:
            self.drop_one(idle_since=now - YIELD_SECONDS)
            if len(self.named) - (OTHER in self.named) >= self._limit:
                name = OTHER
        if name not in self.named:
            self.named[name] = self._new(now)
        self.named.move_to_end(name)
        self.named[name].used = now
        return self.named[name]

    def drop_one(self, idle_since: float) -> bool:
        oldest = next(iter(self.named.values()), None)
        if oldest is None or oldest.used > idle_since:
            return False
        self.named.popitem(last=False)
        return True


class Actor(Account):
    refusals = 0


class Run(Account):
    def __init__(self, now: float) -> None:
        super().__init__(now)
        self.counts: Counter[str] = Counter()
        self.sums = {name: Sums() for name in ("reward", "advantage", "return", "error")}
        self.actors = Accounts(MAX_ACTORS, Actor)

    def add(self, tally: Tally, now: float) -> None:
        steps = tally.advantages.count
        self.counts.update(
            steps=steps,
            episodes=tally.episodes,
            groups=tally.groups,
            tied_groups=tally.tied_groups,
            ratios=tally.ratios,
            clipped_ratios=tally.clipped_ratios,
        )
        self.sums["reward"].add(Moments(steps, tally.reward_sum / max(steps, 1)), now)
        self.sums["advantage"].add(tally.advantages, now)
        self.sums["return"].add(tally.returns, now)
        self.sums["error"].add(tally.errors, now)


class Ledger:
    def __init__(self) -> None:
        self.runs = Accounts(MAX_RUNS, Run)

    def add(self, report: Report, now: float) -> None:
        while self.runs.drop_one(idle_since=now - FORGET_SECONDS):
            pass
        for run, tally in report.tallies:
            self.runs.use(run, now).add(tally, now)
        for run, actor, count in report.refusals:
            self.runs.use(run, now).actors.use(actor, now).refusals += count
