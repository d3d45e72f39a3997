"""What `top` draws. Names are wrapped in `Text`, which rich never reads as markup."""

from collections.abc import Iterator, Mapping, Sequence

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from advantaged.cli.replicas import Address
from advantaged.cli.watch import Row

_WORST_ACTORS = 5
_WIDEST = 7  # Of a number, so that 80 columns leave room for names.
_HEADINGS = (
    "steps\n/s",
    "epis.\n/s",
    "reward\n/step",
    "adv.\nmean",
    "adv.\nstd",
    "expl.\nvar.",
    "tied",
    "clip",
    "refused",
)
# From here on a figure is marked. The alerts in deploy/prometheus have the same thresholds.
_LEAST_EXPLAINED = 0.05
_MOST_TIED = 0.95


def table(rows: Sequence[Row], replicas: Mapping[Address, str | None]) -> Group:
    """Runs with fresh refusals come first and idle ones last, since a screen may not hold all."""
    silent = {at: why for at, why in replicas.items() if why}
    status = Text(f"Replicas that answer: {len(replicas) - len(silent)} of {len(replicas)}")
    for at, why in silent.items():
        status.append(f"\n{at} does not answer: {why}", "red")
    if not rows:
        return Group(status, Text("No run yet. Name one with Client(run=...) or ADVANTAGED_RUN."))
    ordered = sorted(rows, key=lambda row: (not row.recent.refusals, not row.recent.steps))
    cells = [[*_run_cells(row)] for row in ordered]
    # A figure that applies to no run leaves its room to the names.
    shown = [i for i in range(len(_HEADINGS)) if any(each[i].plain != "-" for each in cells)]
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    grid.add_column("run\n  actor", overflow="fold")
    for i in shown:
        grid.add_column(_HEADINGS[i], justify="right", no_wrap=True)
    for row, figures in zip(ordered, cells, strict=True):
        style = None if row.recent.steps else "dim"
        grid.add_row(Text(row.run, "bold"), *(figures[i] for i in shown), style=style)
        for name, refused in _actor_cells(row):
            grid.add_row(name, *[""] * (len(shown) - 1), refused)
    return Group(status, Text(), grid)


def _run_cells(row: Row) -> Iterator[Text]:
    figures = row.latest
    yield Text(_count(row.steps_per_second))
    yield Text(_count(row.episodes_per_second))
    for number in (figures.reward_mean, figures.advantage_mean, figures.advantage_std):
        yield Text(_shown(number, ".3g"))
    explained, tied = figures.explained_variance, figures.tied_groups
    useless = explained is not None and explained < _LEAST_EXPLAINED
    form = ".2g" if abs(explained or 0) > 9 else ".2f"
    yield Text(_shown(explained, form), "yellow" if useless else "")
    yield Text(_shown(tied, ".0%"), "yellow" if (tied or 0) > _MOST_TIED else "")
    yield Text(_shown(figures.clipped_ratios, ".0%"))
    yield Text(_count(sum(row.total.refusals.values())), "red" if row.recent.refusals else "")


def _actor_cells(row: Row) -> Iterator[tuple[Text, Text]]:
    """Those that are being refused now, then those that were refused most."""
    actors = [*{**row.recent.refusals, **row.total.refusals}]
    for actor in actors[:_WORST_ACTORS]:
        style = "red" if actor in row.recent.refusals else ""
        yield Text(f"  {actor}", style), Text(_count(row.total.refusals.get(actor, 0)), style)
    if rest := actors[_WORST_ACTORS:]:
        refused = sum(row.total.refusals.get(actor, 0) for actor in rest)
        yield Text(f"  and {len(rest)} more"), Text(_count(refused))


def _shown(number: float | None, form: str) -> str:
    if number is None:
        return "-"
    text = format(number, form)
    return text if len(text) <= _WIDEST else f"{number:.1e}".replace("e-0", "e-").replace("+0", "")


def _count(number: float) -> str:
    for unit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if number >= 0.9995 * unit:  # Less than a unit can round up to one.
            return f"{number / unit:.3g}{suffix}"
    return f"{number:.3g}"
