"""From tallies through the ledger and its series to `top`'s figures, with no server or clock."""

import json
import logging
import multiprocessing
import tracemalloc
from dataclasses import asdict
from urllib.parse import quote

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console

from advantaged.cli.figures import Figures, counters_by_run
from advantaged.cli.replicas import Address
from advantaged.cli.table import table
from advantaged.cli.watch import Watch
from advantaged.engine.tally import Tally
from advantaged.model import Moments
from advantaged.server.logs import Ration, log_refusal
from advantaged.server.runs.intake import Intake, Report
from advantaged.server.runs.ledger import (
    FORGET_SECONDS,
    MAX_ACTORS,
    MAX_RUNS,
    YIELD_SECONDS,
    Ledger,
)
from advantaged.server.runs.names import MAX_NAME_BYTES, OTHER, Caller, readable
from advantaged.server.runs.reports import Page, Runs
from advantaged.server.runs.series import Scrapers, families
from advantaged.server.runs.sums import BAND_SECONDS, MAX_BANDS

A, B = Address("a", 1), Address("b", 1)
NASTY = 'a"\\\n\x1b[2J[bold]\u202e{}%s'


def tally(numbers):
    """The numbers are the rewards, the advantages and the returns. The errors are half of them."""
    numbers = np.asarray(numbers, float)
    moments = Moments.of(numbers)
    return Tally(moments, 1, float(numbers.sum()), moments, Moments.of(numbers / 2))


class Replica:
    def __init__(self):
        self.intake, self.ledger, self.now = Intake(), Ledger(), 0.0

    def add(self, *batches, run="run", actor="actor", refusals=0, after=0.25):
        self.intake.add(Caller(quote(run), quote(actor)), [*map(tally, batches)], refusals)
        self.now += after
        self.ledger.add(self.intake.take(), self.now)

    def page(self, **settings):
        return generate_latest(Page(families(self.ledger, **settings))).decode()

    def samples(self, **settings):
        return [s for f in text_string_to_metric_families(self.page(**settings)) for s in f.samples]

    def counters(self):
        return counters_by_run(self.samples())

    def figures(self):
        return Figures.of([self.counters()["run"]])

    def figures_of(self, batches):
        """Those of a window in which only `batches` arrive."""
        before = self.counters()["run"]
        for batch in batches:
            self.add(batch)
        return Figures.of([self.counters()["run"].since(before)])


def assert_describes(figures, batches, rel=1e-6):
    numbers = np.concatenate(batches)
    std = numbers.std(ddof=1)
    mean = pytest.approx(numbers.mean(), rel=1e-14, abs=rel * std)
    assert (figures.steps, figures.episodes) == (len(numbers), len(batches))
    assert (figures.reward_mean, figures.advantage_mean) == (mean, mean)
    assert figures.advantage_std == pytest.approx(std, rel=rel, abs=0)
    assert figures.explained_variance == pytest.approx(0.75, rel=rel)


def normal(seed, mean=0.0, std=1.0, shape=(20, 50)):
    return list(np.random.default_rng(seed).normal(mean, std, shape))


@given(
    mean=st.sampled_from([0, -3, 1e4, -1e9]),
    scale=st.sampled_from([1e-20, 1, 1e20]),
    size=st.sampled_from([1, 2, 100]),
    seed=st.integers(0, 1000),
)
def test_replicas_sum_to_the_figures_of_all_numbers(mean, scale, size, seed):
    batches = normal(seed, mean * scale, scale, (30, size))
    replicas = Replica(), Replica()
    for number, batch in enumerate(batches):
        replicas[number % 3 == 0].add(batch)
    assert_describes(Figures.of([each.counters()["run"] for each in replicas]), batches)


def test_many_tallies_in_one_report_count_as_they_would_alone():
    replica, batches = Replica(), normal(0, 5, shape=(1000, 3))
    for start in range(0, 1000, 50):
        replica.intake.add(Caller("run"), [*map(tally, batches[start : start + 50])], 0)
    replica.add()
    assert_describes(replica.figures(), batches)


def test_a_steady_run_keeps_one_band_for_each_quantity():
    replica = Replica()
    for batch in normal(0, shape=(10_000, 8)):
        replica.add(batch)
    assert sum(sample.name == "advantaged_run_centre" for sample in replica.samples()) == 4


def test_a_mean_that_drifts_far_leaves_the_variance_precise():
    replica = Replica()
    for seed, mean in enumerate([*np.linspace(0, 1e8, 300), *[1e8] * 5]):
        replica.add(*normal(seed, mean, shape=(1, 50)))
    assert_describes(replica.figures_of(normal(1, 1e8)), normal(1, 1e8))


@pytest.mark.parametrize("huge", [1e9, 1e30, -1e150, 1e300])
@pytest.mark.parametrize("before", [0, 20])
@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid")
def test_a_huge_value_spoils_no_later_window_and_leaves_the_totals_in_time(huge, before):
    replica, earlier = Replica(), normal(0)[:before]
    for batch in [*earlier, [huge, 0.0]]:
        replica.add(batch)
    assert abs(replica.figures().advantage_mean) > 1e5
    json.dumps(asdict(replica.figures()), allow_nan=False)
    assert_describes(replica.figures_of(normal(1)), normal(1))
    replica.add(normal(2)[0], after=BAND_SECONDS)
    ordinary = np.concatenate([*earlier, *normal(1), normal(2)[0]])
    assert replica.figures().advantage_std == pytest.approx(ordinary.std(ddof=1))


def test_a_run_that_diverged_through_every_band_recovers():
    replica = Replica()
    for power in range(10, 100, 5):
        replica.add(*normal(power, std=10.0**power))
    assert (
        max(len(sums.bands) for sums in replica.ledger.runs.named["run"].sums.values()) == MAX_BANDS
    )
    for batch in normal(0):
        replica.add(batch, after=BAND_SECONDS / 10)
    assert_describes(replica.figures_of(normal(1)), normal(1))


@given(st.lists(st.lists(st.floats(-1e100, 1e100), min_size=1, max_size=3), max_size=12))
def test_no_counter_ever_falls(batches):
    replica, last = Replica(), {}
    for batch in batches:
        replica.add(batch, after=BAND_SECONDS / 3)
        for name, labels, value, *_ in replica.samples():
            key = name, *labels.values()
            assert last.get(key, value) <= value < np.inf
            last[key] = value


def test_figures_that_do_not_apply_are_none():
    replica = Replica()
    replica.add(refusals=2)
    assert [*asdict(replica.figures()).values()] == [0, 0, *[None] * 6, {"actor": 2}]
    replica.add([1.0, 1.0])
    assert replica.figures().explained_variance is None


@given(st.text() | st.text(min_size=90), st.booleans())
def test_any_name_becomes_short_printable_text(name, encoded):
    shown = readable(quote(name) if encoded else name)
    assert shown.isprintable()
    assert len(shown.encode()) <= MAX_NAME_BYTES
    if encoded and name.isprintable() and len(name.encode()) <= MAX_NAME_BYTES:
        assert shown == name


def test_names_that_differ_stay_apart():
    names = ["x" * 999 + "a", "x" * 999 + "b", "%ff", "%fe", "a%0A", "a%0D"]
    assert len({*map(readable, names)}) == len(names)


def test_a_flood_of_names_is_bounded_and_loses_no_count():
    replica, one = Replica(), [tally([1.0, 2.0])]
    replica.add([1.0], refusals=1)
    tracemalloc.start()
    for number in range(20_000):  # No ledger asks meanwhile, as when the parent is frozen.
        replica.intake.add(Caller(f"{number}%0A%22", "actor"), one, 1)
        replica.intake.add(Caller("run", f"{number}%1B"), (), 1)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 3 << 20
    replica.add()
    runs = replica.counters()
    assert (len(runs), len(runs["run"].refusals)) == (MAX_RUNS + 1, MAX_ACTORS + 1)
    assert runs["run"].refusals["actor"] == 1
    everything = Figures.of([*runs.values()])
    assert (everything.steps, sum(everything.refusals.values())) == (40_001, 40_001)


def test_idle_names_make_room_and_busy_ones_stay():
    replica = Replica()
    for number in range(MAX_RUNS + 1):
        replica.add([1.0], run=f"old-{number}")
        replica.add([1.0], actor=f"old-{number}", refusals=1)
    assert OTHER in replica.counters()
    replica.add([1.0], actor="new", refusals=1, after=YIELD_SECONDS)
    replica.add([1.0], run="new")
    assert "new" in replica.counters()
    assert "new" in replica.counters()["run"].refusals
    for _ in range(2):
        replica.add([1.0], after=FORGET_SECONDS / 2)
    assert [*replica.counters()] == ["run"]
    assert replica.figures().steps == MAX_RUNS + 4


def test_each_prometheus_sees_a_new_counter_at_zero_once():
    replica, scrapers = Replica(), Scrapers()

    def scrape(scraper):
        samples = replica.samples(zero_after=scrapers.visit(scraper, replica.now))
        return dict(counters_by_run(samples)["run"].refusals)

    replica.add(actor="a", refusals=1)
    assert [scrape("x"), scrape("x"), scrape("y")] == [{"a": 0}, {"a": 1}, {"a": 0}]
    replica.add(actor="b", refusals=1)
    assert [scrape("x"), scrape("x")] == [{"a": 1, "b": 0}, {"a": 1, "b": 1}]
    replica.add(after=600)
    assert scrape("late") == {"a": 1, "b": 1}


def test_a_silent_or_dead_worker_holds_up_no_scrape_and_takes_nothing_back():
    runs, (ours, theirs) = Runs(), multiprocessing.Pipe()

    def steps():
        samples = [sample for family in runs.page({}).collect() for sample in family.samples]
        return counters_by_run(samples)["run"].counts["steps"]

    runs.follow(ours)
    theirs.send(Report([("run", tally([1.0, 2.0]))]))
    assert [steps(), steps()] == [2, 2]
    theirs.close()
    assert steps() == 2


def test_the_window_follows_rates_restarts_and_silence():
    watch, first, second = Watch([], 10), Replica(), Replica()
    first.add([100.0] * 1000, refusals=5)
    watch.note({A: first.samples(), B: second.samples()}, 0)
    for now in (1, 2):
        first.add([1.0] * 30)
        second.add([3.0] * 10, actor="rare", refusals=now - 1)
        watch.note({A: first.samples(), B: second.samples()}, now)
    (row,) = watch.rows()
    assert (row.steps_per_second, row.episodes_per_second) == (40, 2)
    assert (row.latest.reward_mean, row.recent.refusals) == (pytest.approx(1.5), {"rare": 1})
    assert row.total.refusals == {"actor": 5, "rare": 1}

    first = Replica()
    first.add([7.0] * 200)
    watch.note({A: first.samples(), B: "timed out"}, 12)
    (row,) = watch.rows()
    assert (row.steps_per_second, row.latest.reward_mean, row.total.steps) == (20, 7, 220)
    assert "b:1 does not answer: timed out" in drawn(watch)

    watch.note({A: first.samples()}, 30)
    (row,) = watch.rows()
    assert (row.steps_per_second, row.latest.reward_mean) == (0, 7)


def drawn(watch):
    console = Console(width=160, color_system=None)
    with console.capture() as capture:
        console.print(table(watch.rows(), watch.replicas))
    return capture.get()


def test_the_table_shows_names_as_text_and_a_fresh_offender_first():
    watch, replica = Watch([]), Replica()
    for number in range(20):
        replica.add([1.0], run=NASTY, actor=f"noisy-{number}", refusals=1000)
    watch.note({A: replica.samples()}, 0)
    replica.add(run=NASTY, actor="[/red]:smile:", refusals=1)
    watch.note({A: replica.samples()}, 1)
    lines = drawn(watch).splitlines()
    assert lines[-7].startswith(r'a"\\n\x1b[2J[bold]\u202e{}%s')
    assert lines[-6].split() == ["[/red]:smile:", "1"]
    assert lines[-1].split() == ["and", "16", "more", "16k"]


def test_the_log_lets_a_rare_caller_through_and_stays_bounded():
    ration = Ration()
    assert sum(ration.admit("noisy", 0) is not None for _ in range(1000)) == 11
    assert ration.admit("rare", 9) == ""
    assert ration.admit("noisy", 10) == " (989 earlier lines left out)"
    assert sum(ration.admit(name, 11) is not None for name in range(1000)) == 109


def test_a_name_cannot_forge_a_log_line(caplog):
    with caplog.at_level(logging.WARNING):
        log_refusal("invalid", "peer", "why\nnot", Caller(quote(NASTY), "x" * 8000))
    (message,) = caplog.messages
    assert message.isprintable()
    assert len(message) < 250
