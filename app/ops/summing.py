"""Sums over any axes, which are also the gradient of a broadcast."""

import math
from collections.abc import Collection

from app.kernels.interface import Backend, Scatter
from app.ops.checks import converted
from app.tensors import INT64, Array, is_float


def sum_stretched_axes(
    backend: Backend, grad: Array, target: Array, factors: Array | None = None
) -> None:
    """Sum `grad` over the axes along which `target` stretches to it. Both have one dtype."""
    shape = (1,) * (grad.ndim - target.ndim) + target.shape
    axes = [axis for axis, size in enumerate(shape) if size != grad.shape[axis]]
    sum_axes(backend, grad, axes, target, factors=factors)


def sum_axes(
    backend: Backend, x: Array, axes: Collection[int], out: Array,
    mean: bool = False, factors: Array | None = None,
) -> None:  # fmt: skip
    """`out` has the other axes, in any shape. A sum of nothing is 0, and so is its mean.

    `factors` multiply the terms: they are float32 or float64, and have the shape of `x`.
    """
    if x.size == 0:
        backend.zero(out)
        return
    summed = sorted(axis for axis in axes if x.shape[axis] > 1)
    kept = [axis for axis in range(x.ndim) if axis not in summed]
    before = [axis for axis in kept if not summed or axis < summed[-1]]
    after = kept[len(before) :]
    shape = tuple(math.prod(x.shape[axis] for axis in part) for part in (before, summed, after))

    def in_form(array: Array) -> Array:
        """A copy only if a kept axis lies between two that are summed."""
        turned = array.transpose([*before, *summed, *after])
        return converted(backend, turned, array.dtype).reshape(shape)

    outer, length, inner = shape
    if is_float(x.dtype):
        factors = None if factors is None else in_form(factors)
        backend.total(in_form(x), out.reshape(outer, inner), mean, factors)
        return
    # Scatter knows how integers of each width wrap and round.
    zeros = backend.empty((1, length, 1), INT64)
    backend.zero(zeros)
    totals = out.reshape(outer, 1, inner)
    backend.scatter(Scatter("mean" if mean else "sum", 1, zeros, in_form(x), totals))
