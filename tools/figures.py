"""The docs' tables of speed and memory, from the results that `make bench` has recorded."""

import json
import re
import statistics
from pathlib import Path

ROOT = Path(__file__).parents[1]
PATH = ROOT / "docs/results.json"
PAGES = ("README.md", "docs/performance.md")
PEERS = ("eager", "compiled", "JAX", "CSR", "SciPy")

# Seconds by side. A name that ends in MiB has bytes, and one that ends in `times` a plain number.
Row = dict[str, float]

_PLACE = re.compile(r"(<!-- figures: ([\w-]+) -->\n).*?(<!-- end of figures -->)", re.DOTALL)
_HEADLINES = {
    "layers": "8 message-passing layers, with gradients",
    "models": "a training step of 4 unchanged PyG models",
    "ops": "16 single ops, with gradients",
    "sparse-product": "sparse times dense, at 5 widths",
    "small-step": "a small training step, over HTTP",
}


def ratio(row: Row) -> float:
    """The best peer's time over ours, or 0 where there is no such pair."""
    return min((row[peer] for peer in PEERS if peer in row), default=0) / row.get("ours", 1)


def mean_and_lowest(rows: dict[str, Row]) -> tuple[float, float]:
    ratios = list(map(ratio, rows.values()))
    return statistics.geometric_mean(ratios), min(ratios)


def cell(column: str, value: float) -> str:
    value *= 2**-20 if column.endswith("MiB") else 1 if column.endswith("times") else 1e3
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def _lines(rows: list[list[str]]) -> str:
    rule = ["---", *["--:"] * (len(rows[0]) - 1)]
    return "".join(f"| {' | '.join(row)} |\n" for row in (rows[0], rule, *rows[1:]))


def _table(rows: dict[str, Row]) -> str:
    found = dict.fromkeys(column for row in rows.values() for column in row)
    columns = sorted(found, key=lambda column: (column not in PEERS, column != "ours"))
    compared = all(map(ratio, rows.values()))
    lines = [["", *columns, *["ratio"] * compared]]
    for name, row in rows.items():
        cells = (cell(column, row[column]) if column in row else "" for column in columns)
        lines.append([name, *cells, *[f"**{ratio(row):.2f}**"] * compared])
    if compared and len(rows) > 1:
        lines.append(
            ["geometric mean", *[""] * len(columns), f"**{mean_and_lowest(rows)[0]:.2f}**"]
        )
    return _lines(lines)


def put_into(page: str) -> str:
    recorded = json.loads(PATH.read_text())
    parts = recorded["parts"]

    def figures(name: str) -> str:
        if name == "setting":
            return f"Measured on {recorded['setting']}.\n"
        if name != "headlines":
            return _table(parts[name]) if name in parts else "Not measured.\n"
        lines = [["the best peer's time over ours", "geometric mean", "lowest"]]
        for part in (part for part in _HEADLINES if part in parts):
            lines.append([_HEADLINES[part], *(f"{n:.1f}" for n in mean_and_lowest(parts[part]))])
        return _lines(lines)

    return _PLACE.sub(lambda found: found[1] + figures(found[2]) + found[3], page)
