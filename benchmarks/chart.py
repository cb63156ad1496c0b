"""The chart of the workloads."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks.settings import NAMES, OURS
from benchmarks.throughput import Result


def draw(results: Sequence[Result], path: Path) -> None:
    """One panel for each workload, and in it one bar for each library: its share of the limit."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"svg.hashsalt": OURS, "svg.fonttype": "none", "font.size": 9}):
        figure = Figure(figsize=(10, 2.4), layout="constrained", facecolor="white")
        panels = figure.subplots(1, len(results), sharex=True, sharey=True, squeeze=False)[0]
        longest = max(1.0, *(result.share(name) for result in results for name in result.pairs))
        for panel, result in zip(panels, results, strict=True):
            shares = [result.share(name) if name in result.pairs else 0 for name in NAMES]
            bars = panel.barh(NAMES, shares, color=["#1f6feb" if name == OURS else "#9aa4af" for name in NAMES])
            labels = panel.bar_label(bars, [result.cell(name) for name in NAMES], padding=3)
            for label in labels:
                label.set_bbox({"facecolor": "white", "edgecolor": "none", "pad": 0.5})
            panel.axvline(1, color="#57606a", linewidth=0.8, linestyle=":")
            panel.set(title=result.workload.name, xlim=(0, longest * 1.3), xticks=[0, 0.5, 1])
            panel.spines[["top", "right"]].set_visible(False)
            panel.tick_params(axis="y", length=0)
        panels[0].invert_yaxis()
        figure.supxlabel("Rate, as a share of hand-written code that cannot resume (longer is better)", fontsize=9)
        figure.savefig(path, metadata={"Date": None})
