"""Prints a benchmark's table."""

import statistics
from typing import NamedTuple

WAYS = ("forward", "with gradients")
_HEADING = "   PyTorch     ours   ratio    GB/s limit"


class Timing(NamedTuple):
    ours: float
    theirs: float
    # The bytes of all inputs and results.
    traffic: int

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours


class Table:
    """A row has a timing for each way, or None where PyTorch cannot run it."""

    def __init__(self, bandwidth: float) -> None:
        self._bandwidth = bandwidth
        self.rows: dict[str, list[Timing | None]] = {}
        print(" " * 22 + "".join(way.center(len(_HEADING)) for way in WAYS))
        print(" " * 22 + _HEADING * len(WAYS))

    def _cells(self, timing: Timing | None) -> str:
        if timing is None:
            return "PyTorch cannot".rjust(len(_HEADING))
        rate = timing.traffic / timing.ours
        times = f"{1e3 * timing.theirs:10.2f}{1e3 * timing.ours:9.2f}"
        return f"{times}{timing.ratio:7.2f}x{rate / 1e9:8.1f}{rate / self._bandwidth:6.0%}"

    def add(self, name: str, timings: list[Timing | None]) -> None:
        self.rows[name] = timings
        print(f"{name:22}" + "".join(map(self._cells, timings)), flush=True)

    def close(self) -> None:
        for way, timings in zip(WAYS, zip(*self.rows.values(), strict=True), strict=True):
            if ratios := [timing.ratio for timing in timings if timing is not None]:
                mean = statistics.geometric_mean(ratios)
                print(f"{way}: geometric mean {mean:.2f}x, lowest {min(ratios):.2f}x")
        print()
