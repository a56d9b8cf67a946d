"""Sums over any axes, which are also the gradient of a broadcast."""

import math
from collections.abc import Collection
from functools import lru_cache

from app.graph.core import Gradients, Node, Primitive, Value
from app.graph.layout import converted
from app.graph.sizes import Dims, count_of, is_long
from app.kernels.interface import Backend, Scatter
from app.tensors import INT64, Array, Shape, is_float


@lru_cache(maxsize=1024)
def _form(shape: Shape, axes: tuple[int, ...]) -> tuple[list[int], Shape]:
    """An order of the axes that puts the summed ones together, and its (outer, n, inner)."""
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    before = [axis for axis in kept if axis < axes[-1]]
    parts = before, axes, kept[len(before) :]
    sizes = tuple(math.prod(shape[axis] for axis in part) for part in parts)
    return [axis for part in parts for axis in part], sizes


def _total(
    backend: Backend, x: Array, factors: Array | None, out: Array, axes: tuple[int, ...], mean: bool
) -> None:
    if x.size == 0:
        backend.zero(out)
        return
    order, (outer, length, inner) = _form(x.shape, axes)

    def in_form(array: Array) -> Array:
        return converted(backend, array.transpose(order), x.dtype).reshape(outer, length, inner)

    if is_float(x.dtype):
        factors = None if factors is None else in_form(factors)
        backend.total(in_form(x), out.reshape(outer, inner), mean, factors)
        return
    # Scatter knows how integers of each width wrap and round.
    zeros = backend.empty((1, length, 1), INT64)
    backend.zero(zeros)
    totals = out.reshape(outer, 1, inner)
    backend.scatter(Scatter("mean" if mean else "sum", 1, zeros, in_form(x), totals))


def _total_vjp(node: Node, g: Value) -> Gradients:
    x, share = node.operand(0), g.widened()
    if node.params["mean"]:
        share = share / count_of(x.shape[axis] for axis in node.params["axes"])
    return [share.broadcast_to(x.shape), None]


# Its second operand multiplies the terms. Only fusion gives it one, so it needs no derivative.
TOTAL = Primitive("total", _total, _total_vjp)


def total(x: Value, axes: Collection[int], mean: bool = False) -> Value:
    """The axes stay, with size 1. Floats add up in float64. A sum or a mean of nothing is 0."""
    summed = tuple(axis for axis in sorted(axes) if is_long(x.shape[axis]))
    if not summed:
        return x
    shape = tuple(1 if axis in summed else size for axis, size in enumerate(x.shape))
    return x.graph.add(TOTAL, (x, None), x.dtype, shape, axes=summed, mean=mean)


def summed_to(x: Value, shape: Dims) -> Value:
    """The sum over the axes along which `shape` broadcasts to `x`."""
    if x.shape is shape:
        return x
    padded = (1,) * (x.rank - len(shape)) + shape
    return total(x, [axis for axis, size in enumerate(padded) if size == 1]).reshape(shape)
