"""The chart of docs/performance.md."""

import matplotlib.pyplot as plt

_COLOURS = ("#c2410c", "#1d4ed8", "#60a5fa", "#6b7280", "#15803d")


def draw(panels: dict[str, dict[str, dict[str, float]]], path: str) -> None:
    """For each shape, every contender's time over ours, which is the first."""
    figure, axes = plt.subplots(len(panels), figsize=(11, 7), sharex=True, layout="constrained")
    for panel, (title, results) in zip(axes, panels.items(), strict=True):
        ours, *others = [*next(iter(results.values()))][:5]
        panel.axhline(1, color=_COLOURS[0], label=ours)
        for slot, name in enumerate(others):
            ratios = [row[name] / row[ours] for row in results.values()]
            places = [i + 0.2 * slot - 0.3 for i in range(len(results))]
            heights = [ratio - 1 for ratio in ratios]
            panel.bar(places, heights, 0.18, bottom=1, color=_COLOURS[slot + 1], label=name)
        panel.set_yscale("log")
        panel.yaxis.set_major_formatter("{x:g}×")
        panel.set(title=title, ylabel="time over ours (above 1: we are faster)")
        panel.set_xticks(range(len(results)), results)
        panel.grid(axis="y", alpha=0.3)
        panel.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    axes[-1].set_xlabel("steps × trajectories")
    figure.savefig(path, dpi=100)
