"""The ledger as Prometheus series."""

import math

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from advantaged.server.runs.ledger import Ledger

_COUNTS = {
    "steps": "Steps that are trained on.",
    "episodes": "Episodes that ended.",
    "groups": "Groups.",
    "tied_groups": "Groups whose scores are tied.",
    "ratios": "Steps with an importance ratio.",
    "clipped_ratios": "Steps whose importance ratio was clipped.",
}
_SUMS = {
    "samples": "How many numbers the band has.",
    "above": "What the band's numbers add to the sum of x - centre.",
    "below": "What the band's numbers take from the sum of x - centre.",
    "squares": "The band's sum of (x - centre)^2.",
}
_BAND_LABELS = ["run", "quantity", "band"]

_NEW_SECONDS = 120.0  # Longer than any usual time between scrapes.
_MAX_SCRAPERS = 64


def families(ledger: Ledger, zero_after: float = math.inf) -> list[Metric]:
    """Every series. Counters that were born after `zero_after` read 0."""
    counts = {name: _counter(name, text, ["run"]) for name, text in _COUNTS.items()}
    sums = {name: _counter(name, text, _BAND_LABELS) for name, text in _SUMS.items()}
    centres = GaugeMetricFamily("advantaged_run_centre", "The band's centre.", labels=_BAND_LABELS)
    refusals = _counter("refusals", "Rollouts and chunks refused.", ["run", "actor"])
    for name, run in ledger.runs.named.items():
        for count, family in counts.items():
            family.add_metric([name], 0 if run.born > zero_after else run.counts[count])
        for actor_name, actor in run.actors.named.items():
            value = 0 if actor.born > zero_after else actor.refusals
            refusals.add_metric([name, actor_name], value)
        for quantity, each in run.sums.items():
            for band in each.bands:
                # With the centre in its label, no series changes centre when a replica restarts.
                labels = [name, quantity, f"{band.number}@{band.centre}"]
                centres.add_metric(labels, band.centre)
                values = band.count, band.above, band.below, band.squares
                for family, total in zip(sums.values(), values, strict=True):
                    if (quantity, family) != ("reward", sums["squares"]):  # Tallies have none.
                        family.add_metric(labels, 0 if band.born > zero_after else total)
    return [*counts.values(), *sums.values(), centres, refusals]


def _counter(name: str, help_text: str, labels: list[str]) -> CounterMetricFamily:
    return CounterMetricFamily(f"advantaged_run_{name}", help_text, labels=labels)


class Scrapers:
    """When each Prometheus last came.

    `rate()` and `increase()` miss whatever a counter held when it was first scraped, which may be
    an actor's only refusal. So each Prometheus is shown a new counter at 0 once.
    """

    def __init__(self) -> None:
        self._came: dict[str, float] = {}

    def visit(self, scraper: str, now: float) -> float:
        """The time after which a counter is new to this scraper."""
        recent = now - _NEW_SECONDS
        self._came = {each: came for each, came in self._came.items() if came > recent}
        if scraper not in self._came and len(self._came) >= _MAX_SCRAPERS:
            return math.inf
        last, self._came[scraper] = self._came.get(scraper, recent), now
        return last
