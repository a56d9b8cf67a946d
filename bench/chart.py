"""The README's chart."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from bench.report import WAYS, Timing

_COLOURS = ("#9ecae1", "#2171b5")
_TICKS = (0.5, 1, 2, 4, 8, 16, 32)


def draw(rows: Mapping[str, Sequence[Timing | None]], threads: int, path: Path) -> None:
    figure = Figure(figsize=(7.5, 0.32 * len(rows) + 1), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(rows))
    for number, (way, colour) in enumerate(zip(WAYS, _COLOURS, strict=True)):
        ratios = np.array([row[number].ratio if row[number] else 1 for row in rows.values()])
        bars = axes.barh(places + 0.4 * number - 0.2, ratios - 1, 0.4, 1, color=colour, label=way)
        axes.bar_label(bars, [f"{ratio:.1f}" for ratio in ratios], padding=2, fontsize=7)
    axes.set_xscale("log", base=2)
    axes.set_xticks(_TICKS, [f"{tick:g}x" for tick in _TICKS])
    axes.set_yticks(places, list(rows))
    axes.set(xlim=(0.7, 40), ylim=(len(rows) - 0.5, -0.5))
    axes.set_title(f"PyTorch's time over gradwire's, float32, {threads} CPU threads", fontsize=10)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper right", frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "gradwire"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
