"""The README's chart."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from tools.figures import Row, ratio

_PARTS = {"layers": ("Layers", "#2171b5"), "ops": ("Single ops", "#6baed6")}
_TICKS = (0.5, 1, 2, 4, 8, 16)


def draw(parts: Mapping[str, Mapping[str, Row]], path: Path) -> None:
    figure = Figure(figsize=(9, 4), layout="constrained")
    for axes, (part, (title, colour)) in zip(figure.subplots(1, 2), _PARTS.items(), strict=True):
        ratios = [ratio(row) for row in parts[part].values()]
        bars = axes.barh(list(parts[part]), [each - 1 for each in ratios], 0.7, 1, color=colour)
        axes.bar_label(bars, [f"{each:.1f}" for each in ratios], padding=2, fontsize=8)
        axes.set_xscale("log", base=2)
        axes.set_xticks(_TICKS, [f"{tick:g}x" for tick in _TICKS])
        axes.set(xlim=(0.5, 1.4 * max(16, *ratios)), ylim=(len(ratios) - 0.5, -0.5), title=title)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle("The best peer's time over gradwire's, with gradients, on a CPU", fontsize=11)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "gradwire"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
