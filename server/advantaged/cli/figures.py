"""A run's figures, from its counters on any number of replicas."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from prometheus_client.samples import Sample

from advantaged.model import Moments
from advantaged.server.runs.names import printable

_PREFIX = "advantaged_run_"

Key = tuple[str, str, float, str]
"""A sum's quantity, its band, the band's centre, and the sum's name."""


@dataclass
class Counters:
    """Those of one run on one replica, or what they grew by."""

    counts: Counter[str] = field(default_factory=Counter)
    refusals: Counter[str] = field(default_factory=Counter)
    sums: dict[Key, float] = field(default_factory=dict)

    def since(self, before: "Counters") -> "Counters":
        if before.counts - self.counts:  # The replica has restarted.
            return self
        sums = {key: total - before.sums.get(key, 0.0) for key, total in self.sums.items()}
        if any(growth < 0 for growth in sums.values()):
            return self
        return Counters(self.counts - before.counts, self.refusals - before.refusals, sums)

    def moments(self, quantity: str) -> Iterable[Moments]:
        """Those of each band."""
        bands: defaultdict[tuple[str, float], dict[str, float]] = defaultdict(dict)
        for (of, band, centre, name), total in self.sums.items():
            if of == quantity:
                bands[band, centre][name] = total
        for (_, centre), band_sums in bands.items():
            if count := int(band_sums["samples"]):
                offset = (band_sums["above"] - band_sums["below"]) / count
                m2 = band_sums.get("squares", 0.0) - count * offset * offset
                yield Moments(count, centre + offset, max(m2, 0.0))


def counters_by_run(samples: Iterable[Sample]) -> dict[str, Counters]:
    runs: defaultdict[str, Counters] = defaultdict(Counters)
    for name, labels, value, *_ in samples:
        if not (name.startswith(_PREFIX) and name.endswith("_total")):
            continue
        name = name.removeprefix(_PREFIX).removesuffix("_total")
        counters = runs[printable(labels["run"])]
        if "actor" in labels:
            counters.refusals[printable(labels["actor"])] = int(value)
        elif "band" in labels:
            number, _, centre = labels["band"].partition("@")
            counters.sums[labels["quantity"], number, float(centre), name] = value
        else:
            counters.counts[name] = int(value)
    return dict(runs)


@dataclass(frozen=True)
class Figures:
    """The fields of `top --json`. One that does not apply is None."""

    steps: int
    episodes: int
    reward_mean: float | None
    advantage_mean: float | None
    advantage_std: float | None
    explained_variance: float | None
    tied_groups: float | None
    clipped_ratios: float | None
    refusals: dict[str, int]
    """By actor, the worst first."""

    @classmethod
    def of(cls, parts: list[Counters]) -> "Figures":
        counts: Counter[str] = sum((part.counts for part in parts), Counter())
        refusals: Counter[str] = sum((part.refusals for part in parts), Counter())
        rewards, advantages, returns, errors = (
            Moments.merge(band for part in parts for band in part.moments(quantity))
            for quantity in ("reward", "advantage", "return", "error")
        )
        unexplained = _share(errors.std * errors.std, returns.std * returns.std)
        return cls(
            steps=counts["steps"],
            episodes=counts["episodes"],
            reward_mean=rewards.mean if rewards.count else None,
            advantage_mean=advantages.mean if advantages.count else None,
            advantage_std=_finite(advantages.std) if advantages.count else None,
            explained_variance=None if unexplained is None else 1 - unexplained,
            tied_groups=_share(counts["tied_groups"], counts["groups"]),
            clipped_ratios=_share(counts["clipped_ratios"], counts["ratios"]),
            refusals=dict(refusals.most_common()),
        )


def _share(part: float, whole: float) -> float | None:
    return _finite(part / whole) if whole else None


def _finite(number: float) -> float | None:
    """JSON has no infinity."""
    return number if math.isfinite(number) else None
