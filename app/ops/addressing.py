"""How an index addresses `x`: the shape rule of gather and scatter, and their form for kernels.

The primitives take an index for every element or for whole slices. Most calls have that form as
they are. For the rest the index becomes flat positions, so that `x` is never cut or stretched.
"""

from dataclasses import dataclass

from app.graph.core import Value
from app.graph.indexing import Along
from app.graph.indices import locate
from app.graph.layout import resized
from app.graph.sizes import Dim, Dims, count_of, stretches
from app.ops.checks import axis_of, wrong_shape


@dataclass(frozen=True)
class Addressing:
    """All shapes have one rank, at least 1. `picked` is the shape of what the index reaches."""

    x: Dims
    axis: int
    index: Dims
    picked: Dims
    by_slices: bool


def of_slices(x: Dims, axis: int, count: Dim) -> Addressing:
    x = x or (1,)
    index = tuple(count if other == axis else 1 for other in range(len(x)))
    return Addressing(x, axis, index, (*x[:axis], count, *x[axis + 1 :]), by_slices=True)


def of_index(x: Dims, index: Dims, axis: int, broadcast: bool) -> Addressing:
    axis = axis_of(axis, len(x), "x")
    if len(index) == 1 and len(x) > 1:
        return of_slices(x, axis, index[0])
    if max(len(index), 1) != max(len(x), 1):
        needed = f"it must be 1-D or have the rank of x, {len(x)} (take accepts any rank)"
        raise wrong_shape("index", index, needed)
    x, index = x or (1,), index or (1,)
    picked = list(index)
    for other, (size, reach) in enumerate(zip(x, index, strict=True)):
        if other == axis:
            continue
        if broadcast and reach == 1:
            picked[other] = size
        elif broadcast and not stretches(size, reach):
            needed = f"on axis {other} that does not broadcast with x, of shape {x}"
            raise wrong_shape("index", index, needed)
        elif not broadcast and reach > size:
            needed = f"on axis {other} it may be no larger than x, of shape {x}"
            raise wrong_shape("index", index, needed)
    return Addressing(x, axis, index, tuple(picked), by_slices=False)


@dataclass(frozen=True)
class CanonicalIndexing:
    x: Dims
    picked: Dims
    index: Value
    along: Along


def canonical_indexing(
    where: Addressing, index: Value, ignore: int | None = None
) -> CanonicalIndexing:
    x, axis, picked, padded = where.x, where.axis, where.picked, ignore is not None

    # The last axes, along which the index takes all of x, form the rows.
    split = len(x)
    while split > axis + 1 and where.index[split - 1] == 1 and picked[split - 1] == x[split - 1]:
        split -= 1
    by_slices = where.by_slices or (
        split == axis + 1 and count_of(index.shape) == picked[axis] and picked[:axis] == x[:axis]
    )
    if by_slices or where.index == picked == resized(x, axis, picked[axis]):
        if padded:
            flat = (count_of(index.shape),)
            index = locate(index, flat, (x[axis],), 0, flat, ignore, axis).reshape(index.shape)
        return CanonicalIndexing(x, picked, index, Along(axis, by_slices, padded))

    positions = locate(index, where.index[:split], x[:split], axis, picked[:split], ignore, axis)
    rows = [(count_of(shape[:split]), *x[split:]) for shape in (x, picked)]
    return CanonicalIndexing(rows[0], rows[1], positions, Along(padded=padded))
