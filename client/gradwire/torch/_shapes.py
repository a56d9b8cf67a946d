"""The shapes of a call's results where `torch.compile` has made sizes symbolic.

The server answers dry runs only for numbers. So each symbol is tried at two more values. If every
size of every result then stays as it is or equals the symbol, one graph serves all its values. If
not, the graph is tied to the present value.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from gradwire._arrays import dtype_named
from gradwire._calls import Spec
from gradwire._differentiable import Call
from gradwire._errors import InvalidRequest, LimitExceeded
from gradwire._query import dtype_name

# It stands in for a size that earlier data has decided.
_SOME_SIZE = 1009


def result_specs(call: Call, operands: Sequence[torch.Tensor]) -> list[tuple[str, list[Any]]]:
    """The dtype and shape of each. None is a size that the data decides."""
    axes = call.batch_axes
    last = call.derivatives[-1] if call.derivatives else None
    batch = list(torch.broadcast_shapes((1,) * axes, *(each.shape[:axes] for each in operands)))
    if last and not last.forward:
        like = [operands[place] for place in last.wrt]
        return [(dtype_name(each.dtype), [*batch, *each.shape[axes:]]) for each in like]

    described = (dict(call.tensors), dict(call.params), [list(x.shape[axes:]) for x in operands])
    unhinted: dict[str, int] = {}

    def example(size: torch.SymInt) -> int:
        hint = size.node.hint
        if hint is None:
            return unhinted.setdefault(str(size), _SOME_SIZE + len(unhinted))
        return int(hint)

    def dry_run(changes: Mapping[int, int]) -> list[Spec]:
        tensors, params, shapes = tree_map_only(
            torch.SymInt, lambda size: changes.get(example(size), example(size)), described
        )
        stand_ins = [
            np.broadcast_to(np.ones((), dtype_named(dtype_name(each.dtype))), shape)
            for each, shape in zip(operands, shapes, strict=True)
        ]
        return replace(call, tensors=tensors, params=params, batch_axes=0).specs(stand_ins)

    symbols: dict[int, torch.SymInt] = {}
    for size in tree_leaves(described):
        if isinstance(size, torch.SymInt):
            # Sizes that are equal now are tried together. Comparing them ties the graph to that.
            bool(symbols.setdefault(example(size), size) == size)
    specs = dry_run({})
    shapes: list[list[Any]] = [list(spec.shape) for spec in specs]
    for value, symbol in symbols.items():
        trials = [3 if value == 2 else 2, value + abs(value) // 2 + 3]
        try:
            found = [_following(specs, value, dry_run({value: to}), to) for to in trials]
        except (InvalidRequest, LimitExceeded):
            found = [None, None]
        if found[0] is None or found[0] != found[1]:
            _tie(symbol)
            continue
        for result, axis in found[0]:
            shapes[result][axis] = symbol
    return [(dtype_name(s.dtype), [*batch, *shape]) for s, shape in zip(specs, shapes, strict=True)]


def _following(
    before: Sequence[Spec], old: int, after: Sequence[Spec], new: int
) -> list[tuple[int, int]] | None:
    """The result and axis of each size that went from `old` to `new`. None if others changed."""
    moved = {
        (result, axis): sizes
        for result, (a, b) in enumerate(zip(before, after, strict=True))
        for axis, sizes in enumerate(zip(a.shape, b.shape, strict=True))
        if sizes[0] != sizes[1]
    }
    return list(moved) if set(moved.values()) <= {(old, new)} else None


def _tie(symbol: torch.SymInt) -> None:
    """PyTorch compiles again when a symbol that was read as a number has another value."""
    int(symbol)
