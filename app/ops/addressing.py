"""How an index addresses `x`: the shape rule of gather and scatter, and their form for kernels.

Kernels take (outer, n, inner) arrays, and an index for every element or for whole slices. Most
calls have that form as they are. For the rest the index becomes flat positions, so that `x` is
never cut or stretched.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from app.kernels.interface import Backend, OutOfRange
from app.ops.checks import as_int64, axis_of, check_index, wrong_shape
from app.tensors import Array, Shape


@dataclass(frozen=True)
class Addressing:
    """All shapes have one rank, at least 1. `picked` is the shape of what the index reaches."""

    x: Shape
    axis: int
    index: Shape
    picked: Shape
    by_slices: bool


def of_slices(x: Shape, axis: int, count: int) -> Addressing:
    x = x or (1,)
    index = tuple(count if other == axis else 1 for other in range(len(x)))
    return Addressing(x, axis, index, (*x[:axis], count, *x[axis + 1 :]), by_slices=True)


def of_index(x: Shape, index: Shape, axis: int, broadcast: bool) -> Addressing:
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
        elif broadcast and size not in (1, reach):
            needed = f"on axis {other} that does not broadcast with x, of shape {x}"
            raise wrong_shape("index", index, needed)
        elif not broadcast and reach > size:
            needed = f"on axis {other} it may be no larger than x, of shape {x}"
            raise wrong_shape("index", index, needed)
    return Addressing(x, axis, index, tuple(picked), by_slices=False)


@dataclass(frozen=True)
class KernelForm:
    x: Shape
    picked: Shape
    index: Array


@contextmanager
def kernel_form(
    backend: Backend, where: Addressing, index: Array, ignore: int | None = None
) -> Iterator[KernelForm | None]:
    """None if the index reaches no element. A bad index is named, whoever finds it."""
    x, axis, picked = where.x, where.axis, where.picked

    def check() -> None:
        check_index(backend, index, x[axis], axis, ignore)

    if 0 in picked or (0 in x and ignore is None):
        check()
        yield None
        return

    # The last axes, along which the index takes all of x, form the rows.
    split = len(x)
    while split > axis + 1 and where.index[split - 1] == 1 and picked[split - 1] == x[split - 1]:
        split -= 1
    outer, inner = math.prod(x[:axis]), math.prod(x[axis + 1 :])
    by_slices = split == axis + 1 and index.size == picked[axis] and picked[:axis] == x[:axis]
    by_elements = where.index == picked == (*x[:axis], picked[axis], *x[axis + 1 :])
    if by_slices or by_elements:
        flat = (outer, picked[axis], inner)
        if ignore is not None:
            check()
            positions = backend.locate(index.reshape(-1), (x[axis],), 0, (index.size,), ignore)
        else:
            if index.dtype == np.uint64:
                check()
            positions = as_int64(backend, index)
        try:
            yield KernelForm(
                (outer, x[axis], inner), flat, positions.reshape((1, -1, 1) if by_slices else flat)
            )
        except OutOfRange:
            check()
            raise
        return

    check()
    leading = index.reshape(where.index[:split])
    positions = backend.locate(leading, x[:split], axis, picked[:split], ignore)
    width = math.prod(x[split:])
    yield KernelForm(
        (1, math.prod(x[:split]), width), (1, positions.size, width), positions.reshape(1, -1, 1)
    )
