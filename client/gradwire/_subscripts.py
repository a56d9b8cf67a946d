"""What stands in the brackets of `x[...]`, as the inputs and parameters of the op `getitem`."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gradwire._errors import TraceError

_MOST = (1 << 63) - 1


def subscript(key: Any, is_traced: Callable[[Any], bool]) -> tuple[dict[str, Any], dict[str, Any]]:
    tensors: list[Any] = []
    bounds: list[Any] = []

    def bound(number: Any) -> str:
        if is_traced(number):
            bounds.append(number)
            return "_"
        return "" if number is None else _integer(number)

    def item(each: Any) -> str:
        if each is None or each is Ellipsis:
            return "None" if each is None else "..."
        if isinstance(each, slice):
            return ":".join(map(bound, (each.start, each.stop, each.step))).removesuffix(":")
        if isinstance(each, str):
            raise TraceError(
                f"a tensor has no item {each!r}: for a dict of tensors use trace(fn, groups=...)"
            )
        if isinstance(each, int | np.integer) and not isinstance(each, bool):
            return _integer(each)
        tensors.append(np.zeros(0, np.int64) if isinstance(each, list) and not each else each)
        return "*"

    text = ",".join(map(item, key if isinstance(key, tuple) else (key,)))
    names = ["index"] if len(tensors) == 1 else [f"index.{n}" for n in range(len(tensors))]
    return dict(zip(names, tensors, strict=True)), {"key": text, "bounds": bounds or None}


def _integer(number: Any) -> str:
    """No axis is so long that the limit would change the meaning."""
    return str(max(-_MOST, min(operator.index(number), _MOST)))
