"""Prints the benchmark's figures, and records them in the one file that the docs take them from."""

import json
import platform
import re
from importlib.metadata import version
from pathlib import Path

from bench import chart
from tools import figures
from tools.figures import PATH, Row, mean_and_lowest, ratio


def setting(threads: int) -> str:
    found = re.search(r"model name\s*: (.*)", text := Path("/proc/cpuinfo").read_text())
    vectors = next(
        (
            f" with {name}"
            for flag, name in (("avx512f", "AVX-512"), ("avx2", "AVX2"))
            if flag in text
        ),
        "",
    )
    return (
        f"{threads} threads of an {found[1] if found else platform.machine()}{vectors}, "
        f"Python {platform.python_version()}, PyTorch {version('torch').partition('+')[0]}, "
        f"PyG {version('torch_geometric')} and JAX {version('jax')}"
    )


def line(name: str, row: Row) -> str:
    cells = "  ".join(f"{side} {figures.cell(side, value)}" for side, value in row.items())
    return f"{name:24} {cells}" + (f"  ratio {ratio(row):.2f}" if ratio(row) else "")


def summary(rows: dict[str, Row]) -> str:
    if not all(map(ratio, rows.values())):
        return "Times are in ms."
    return "Times are in ms. Over the best peer: geometric mean {:.2f}, lowest {:.2f}".format(
        *mean_and_lowest(rows)
    )


def record(setting: str, part: str, rows: dict[str, Row]) -> None:
    """Figures from another setting are dropped, as they could not stand beside these."""
    known = json.loads(PATH.read_text()) if PATH.exists() else {}
    parts = known["parts"] if known.get("setting") == setting else {}
    parts[part] = {
        name: {k: float(f"{v:.4g}") for k, v in row.items()} for name, row in rows.items()
    }
    PATH.write_text(json.dumps({"setting": setting, "parts": parts}, indent=1) + "\n")
    for page in figures.PAGES:
        (figures.ROOT / page).write_text(figures.put_into((figures.ROOT / page).read_text()))
    if {"layers", "ops"} <= parts.keys():
        chart.draw(parts, PATH.parent / "images/speed.svg")
