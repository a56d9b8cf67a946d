"""What `debug="profile"` adds to a reply, and the table that is printed of it."""

import textwrap
from collections.abc import Mapping
from typing import Any, NamedTuple

_COLUMNS = ("profile:kernel", "profile:steps", "profile:seconds", "profile:bytes")


class Kernel(NamedTuple):
    kind: str
    steps: list[str]
    seconds: float
    bytes: int


class Profiled(dict[str, Any]):
    """The results of a call, with the kernels that made them."""

    profile: list[Kernel]


def reported(results: dict[str, Any]) -> dict[str, Any]:
    """Prints the profile that is among the results, if there is one, and sets it apart."""
    if _COLUMNS[0] not in results:
        return results
    rest = Profiled((name, each) for name, each in results.items() if name not in _COLUMNS)
    rest.profile = _kernels(results)
    print(_table(rest.profile))
    return rest


def _kernels(results: Mapping[str, Any]) -> list[Kernel]:
    rows = zip(*(results[name].tolist() for name in _COLUMNS), strict=True)
    return [Kernel(kind, steps.split(", ") if steps else [], *rest) for kind, steps, *rest in rows]


def _table(kernels: list[Kernel]) -> str:
    total = Kernel("total", [], sum(k.seconds for k in kernels), sum(k.bytes for k in kernels))
    width = max(len("kernel"), *(len(each.kind) for each in (*kernels, total)))
    lines = [f"{'kernel':{width}}  {'time (ms)':>10}  {'share':>5}  {'bytes':>14}  steps"]
    for kind, steps, seconds, nbytes in (*kernels, total):
        share = seconds / (total.seconds or 1)
        start = f"{kind:{width}}  {seconds * 1000:10.3f}  {share:5.0%}  {nbytes:14,}  "
        wrapped = textwrap.wrap(
            ", ".join(steps), 60, break_long_words=False, break_on_hyphens=False
        )
        lines.append((start + f"\n{' ' * len(start)}".join(wrapped)).rstrip())
    return "\n".join(lines)
