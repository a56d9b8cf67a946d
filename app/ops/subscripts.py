"""NumPy's `x[key]`. It is one op because only a call knows ranks, and which index is a mask."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from app.errors import Code, Problem, excerpt
from app.graph.core import Value
from app.graph.indices import locate
from app.graph.layout import flattened, resized, transpose
from app.graph.reductions import nonzero
from app.graph.sizes import Dim, Dims, count_of, differ, fixed, is_open
from app.ops.checks import check_broadcast, wrong_shape
from app.ops.gather import at_constant, take
from app.ops.layout import sliced
from app.ops.record import Example, Input, Op, Parameter, Role
from app.tensors import BOOL, BOOLEAN, INTEGERS, NUMBERS

_INTEGER = r"-?[0-9]{1,19}"
_BOUND = rf"({_INTEGER}|_)?"
_ITEM = re.compile(rf"{_INTEGER}|{_BOUND}:{_BOUND}(:{_BOUND})?|\.\.\.|None|\*")


class _Index(NamedTuple):
    name: str
    value: Value
    # Those of `x` that it runs along. Only a mask has more than one.
    axes: range


def _wrong_key(key: str, fault: str) -> Problem:
    return Problem(Code.INVALID_PARAMETER, f"key is {excerpt(key)}, but {fault}", "key")


def _span(index: Value) -> int:
    return index.rank if index.dtype == BOOLEAN else 1


def _items(key: str, x: Value, bounds: Dims, tensors: Mapping[str, Value]) -> list[str]:
    """With a `:` for each axis that the key leaves whole."""
    items = key.replace(" ", "").split(",") if key.strip() else []
    if wrong := [item for item in items if not _ITEM.fullmatch(item)]:
        raise _wrong_key(key, f"{excerpt(wrong[0])} is no integer, slice, ..., None or *")
    for sign, count, what in (("*", len(tensors), "index tensors"), ("_", len(bounds), "bounds")):
        if key.count(sign) != count:
            raise _wrong_key(key, f"it needs one {sign} for each of the {count} {what}")
    if items.count("...") > 1:
        raise _wrong_key(key, "it may have only one ...")
    used = sum(item not in ("...", "None", "*") for item in items)
    used += sum(map(_span, tensors.values()))
    if used > x.rank:
        raise wrong_shape("x", x.shape, f"the key [{key}] needs {used} axes")
    # The `...` stays, as it parts the indices around it even where it stands for no axis.
    place = items.index("...") if "..." in items else len(items)
    return [*items[:place], *[":"] * (x.rank - used), *items[place:]]


def _cut(x: Value, axis: int, item: str, bounds: Iterator[Dim]) -> Value:
    parts = [
        next(bounds) if each == "_" else int(each) if each else None for each in item.split(":")
    ]
    start, stop, step = (*parts, None)[:3]
    if step is not None and is_open(step):
        detail = "the step of a slice cannot be a number that the data decides"
        raise Problem(Code.INVALID_PARAMETER, detail, "bounds")
    if start is None and stop is None and step is None:
        return x
    return sliced(x, axis, start, stop, 1 if step is None else fixed(step)).values["out"]


def _positions(x: Value, indices: list[_Index]) -> Value:
    """What the indices pick together, in the row-major order of the axes that they run along."""
    parts = {}
    for name, index, axes in indices:
        shape = x.shape[axes.start : axes.stop]
        if index.dtype == BOOLEAN:
            if not index.rank:
                raise wrong_shape(name, (), "a mask needs an axis; to choose, use where")
            if differ(index.shape, shape):
                raise wrong_shape(name, index.shape, f"as a mask of these axes it must be {shape}")
            parts[name] = flattened(nonzero(flattened(index)))
        elif len(indices) > 1:
            flat = (count_of(index.shape),)
            parts[name] = locate(index, flat, shape, 0, flat, None, axes.start).reshape(index.shape)
        else:
            parts[name] = index
    check_broadcast(parts)
    positions = parts[indices[0].name]
    for name, _, axes in indices[1:]:
        positions = positions * count_of(x.shape[axes.start : axes.stop]) + parts[name]
    return positions


def _picked(x: Value, indices: list[_Index], to_the_front: bool) -> tuple[Value, Dims]:
    """With the shape of the axes that take the place of the indexed ones."""
    positions, first = _positions(x, indices), indices[0].axes.start
    indexed = [axis for each in indices for axis in each.axes]
    later = [axis for axis in range(first, x.rank) if axis not in indexed]
    merged = count_of(x.shape[axis] for axis in indexed)
    shape = (*x.shape[:first], merged, *(x.shape[axis] for axis in later))
    rows = transpose(x, (*range(first), *indexed, *later)).reshape(shape)
    out, end = take(rows, positions, first).values["out"], first + positions.rank
    if to_the_front:
        out = transpose(out, (*range(first, end), *range(first), *range(end, out.rank)))
    return out, positions.shape


def _getitem(x: Value, key: str, bounds: Dims | None, **tensors: Value) -> Value:
    items = _items(key, x, bounds or (), tensors)
    unused_bounds, unused_tensors = iter(bounds or ()), iter(tensors.items())
    indices: list[_Index] = []
    shape: list[Dim] = []
    # Of each integer and tensor: its place in the key, and the axes of the result before it.
    places: list[tuple[int, int]] = []
    axis = 0
    for place, item in enumerate(items):
        if item == "None":
            shape.append(1)
        elif ":" in item:
            x = _cut(x, axis, item, unused_bounds)
            shape.append(x.shape[axis])
            axis += 1
        elif item == "*":
            name, index = next(unused_tensors)
            indices.append(_Index(name, index, range(axis, axis := axis + _span(index))))
            places.append((place, len(shape)))
        elif item != "...":
            x = at_constant(x, axis, int(item)).reshape(resized(x.shape, axis, 1))
            places.append((place, len(shape)))
            axis += 1
    if indices:
        # As in NumPy, the picked axes come first if anything stands between the indices.
        apart = places[-1][0] - places[0][0] >= len(places)
        x, picked = _picked(x, indices, to_the_front=apart)
        before = 0 if apart else places[0][1]
        shape[before:before] = picked
    return x.reshape(tuple(shape))


_INDEX_DTYPES = (*INTEGERS, BOOL)

OPS = (
    Op(
        "getitem",
        "`x[key]`, as in NumPy: integers, slices, `None`, `...`, index tensors and masks.",
        inputs=(
            Input("x", "The tensor.", (*NUMBERS, BOOL)),
            Input("index", "Positions or a mask, for one `*`.", _INDEX_DTYPES, Role.INDEX, False),
        ),
        numbered=Input("index", "One for each further `*`.", _INDEX_DTYPES, Role.INDEX, False),
        parameters=(
            Parameter(
                "key",
                "What stands in NumPy's brackets, as `1:,None,*`. A `*` is the next index tensor.",
                "text",
                "*",
            ),
            Parameter("bounds", "A number for each `_` in the key's slices.", "list", is_size=True),
        ),
        define=_getitem,
        example=Example(
            {"key": "::-1,*"},
            {"x": [[1, 2, 3], [4, 5, 6]], "index": [2, 0]},
            {"out": [[6, 4], [3, 1]]},
        ),
    ),
)
