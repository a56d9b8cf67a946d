"""Tuples and dicts of tensors, and the flat names that the server knows them by.

A layout is the same nest with a flat name in place of each tensor.
"""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from gradwire._tensors import Tensor

Layout = Any


def layout_of(results: Any, name: str = "") -> Layout:
    """One result is `out`, a tuple's are `out.0` and so on, and a dict's have their keys."""
    if isinstance(results, Mapping):
        return {k: layout_of(v, f"{name}.{k}" if name else str(k)) for k, v in results.items()}
    if isinstance(results, tuple | list):
        return tuple(layout_of(each, f"{name or 'out'}.{n}") for n, each in enumerate(results))
    return name or "out"


def names_in(layout: Layout) -> Iterator[str]:
    if isinstance(layout, str):
        yield layout
    else:
        for part in layout.values() if isinstance(layout, dict) else layout:
            yield from names_in(part)


def nested(layout: Layout, flat: Mapping[str, Any]) -> Any:
    """What `flat` lacks is left out of a dict, and is None elsewhere."""
    if isinstance(layout, str):
        return flat.get(layout)
    if isinstance(layout, tuple):
        return tuple(nested(part, flat) for part in layout)
    return {
        key: flat[part] if isinstance(part, str) else nested(part, flat)
        for key, part in layout.items()
        if (part in flat if isinstance(part, str) else not flat.keys().isdisjoint(names_in(part)))
    }


def flattened(layout: Layout, nest: Any, what: str, spread: bool = False) -> dict[str, Any]:
    """`nest` may lack parts. With `spread`, one name for many tensors is their prefix."""
    if nest is None:
        return {}
    if isinstance(layout, str):
        if isinstance(nest, Mapping):
            raise TypeError(
                f"{what} has a dict for {layout}, which is one tensor; "
                "a parameter takes a flat dict if it is named in trace(fn, groups=...)"
            )
        return {layout: nest}
    parts = layout if isinstance(layout, dict) else dict(enumerate(layout))
    if spread and isinstance(nest, str):
        nest = {key: f"{nest.removesuffix('.')}.{key}" for key in parts}
    elif isinstance(layout, tuple) and isinstance(nest, tuple | list):
        if len(nest) > len(layout):
            raise TypeError(f"{what} has {len(nest)} entries for {len(layout)} results")
        if len(nest) < len(layout):
            # It is no error, as programs written for release 1 may leave the last entries out.
            detail = f"{what} has {len(nest)} entries for {len(layout)} results, so they go to the "
            warnings.warn(f"{detail}first; write None for each that is left out", stacklevel=4)
        nest = dict(enumerate(nest))
    if not isinstance(nest, Mapping):
        kind = "handle" if isinstance(nest, Tensor) else type(nest).__name__
        form = "a dict" if isinstance(layout, dict) else "a tuple, with None for those left out"
        raise TypeError(
            f"{what} has one {kind} for all of {', '.join(names_in(layout))}: give {what} as {form}"
        )
    flat: dict[str, Any] = {}
    for key, value in nest.items():
        if key not in parts:
            raise TypeError(f"{what} has {key!r}, but may have {', '.join(map(repr, parts))}")
        # A model has many weights, which are spared a call each.
        if type(value) is Tensor and type(part := parts[key]) is str:
            flat[part] = value
        else:
            flat |= flattened(parts[key], value, what, spread)
    return flat
