"""Scatter with every reduction.

All that reaches a position, `base` included, is put in one list of writers. A reduction then gives
each position's value and, for each writer, the derivative of that value.
"""

from collections.abc import Sequence

import numpy as np

from app.kernels.interface import Reduce, Scatter
from app.kernels.numpy.indexing import wrapped
from app.kernels.numpy.product import derivative_of_others, products
from app.tensors import Array, is_float


class _Writers:
    def __init__(self, job: Scatter) -> None:
        outer, _, inner = job.src.shape
        self.shape = (outer, job.size, inner)
        self.count = outer * job.size * inner
        index = np.broadcast_to(wrapped(job.index, job.size, job.padded), job.src.shape)
        plane, column = np.arange(outer)[:, None, None], np.arange(inner)
        self._lands = index < job.size
        src_target = ((plane * job.size + index) * inner + column)[self._lands]
        unwritten = np.bincount(src_target, minlength=self.count) == 0
        self._base_counts = (unwritten | job.include_self).reshape(self.shape)
        self.target = np.concatenate([np.flatnonzero(self._base_counts), src_target])
        self._dtype = job.src.dtype

    def listed(self, src: Array | None, base: Array | None) -> Array:
        """None stands for zeros."""
        parts = [
            np.zeros(counted.sum(), self._dtype) if a is None else a.reshape(counted.shape)[counted]
            for a, counted in ((base, self._base_counts), (src, self._lands))
        ]
        return np.concatenate(parts)

    def spread(self, values: Array, src: Array | None, base: Array | None) -> None:
        """The opposite of `listed`. What is no writer gets 0."""
        parts = np.split(values.astype(np.float64), [self._base_counts.sum()])
        for result, counted, part in zip(
            (base, src), (self._base_counts, self._lands), parts, strict=True
        ):
            if result is not None:
                result[...] = 0
                result[counted] = part


def product_derivative(
    job: Scatter, directions: Sequence[tuple[Array | None, Array | None]]
) -> tuple[Array, Array]:
    """For each writer of `src` and of the base: the derivative of the product of the others."""
    writers = _Writers(job)
    listed = [writers.listed(*each) for each in ((job.src, job.base), *directions)]
    results = np.empty_like(job.src), np.empty(writers.shape, job.src.dtype)
    writers.spread(derivative_of_others(writers.target, *listed), *results)
    return results


def scatter(job: Scatter) -> None:
    writers = _Writers(job)
    target, count, shape = writers.target, writers.count, writers.shape
    values = writers.listed(job.src, job.base)

    if not is_float(values.dtype):
        if job.out is not None:
            job.out[...] = _reduce_integers(job.reduce, target, values, count).reshape(shape)
        return

    reduced, slope = _reduce_floats(job, target, values.astype(np.longdouble), count)
    if job.out is not None:
        job.out[...] = reduced.astype(np.float64).reshape(shape)
    if job.grad_out is None:
        return
    grad = slope * job.grad_out.ravel()[target].astype(np.float64)
    if job.reduce != "prod":
        # A writer that lost has no gradient, even where `grad_out` is infinite or NaN.
        grad[slope == 0] = 0
    writers.spread(grad, job.grad_src, job.grad_base)


def _fold(combine: np.ufunc, target: Array, values: Array, start: Array) -> Array:
    combine.at(start, target, values)
    return start


def _last_writer(target: Array, count: int) -> Array:
    return _fold(np.maximum, target, np.arange(len(target)), np.zeros(count, np.int64))


def _extreme(reduce: Reduce, target: Array, values: Array, count: int) -> Array:
    combine = np.maximum if reduce == "max" else np.minimum
    return _fold(combine, target, values, values[_last_writer(target, count)])


def _reduce_integers(reduce: Reduce, target: Array, values: Array, count: int) -> Array:
    if reduce == "assign":
        return values[_last_writer(target, count)]
    if reduce == "sum":
        return _fold(np.add, target, values, np.zeros(count, values.dtype))
    if reduce == "prod":
        return _fold(np.multiply, target, values, np.ones(count, values.dtype))
    if reduce == "mean":
        exact = _fold(np.add, target, values.astype(object), np.zeros(count, object))
        exact //= np.bincount(target, minlength=count).astype(object)
        return exact
    return _extreme(reduce, target, values, count)


def _reduce_floats(job: Scatter, target: Array, values: Array, count: int) -> tuple[Array, Array]:
    if job.reduce == "assign":
        last = _last_writer(target, count)
        return values[last], np.arange(len(target)) == last[target]
    if job.reduce == "prod":
        return products(target, values, count)
    if job.reduce in ("sum", "mean"):
        total = _fold(np.add, target, values, np.full(count, -0.0, values.dtype))
        divisor = np.bincount(target, minlength=count) if job.reduce == "mean" else np.ones(count)
        return total / divisor, 1 / divisor[target].astype(values.dtype)
    best = _extreme(job.reduce, target, values, count)
    wins = (values == best[target]) | np.isnan(values)
    ties = np.bincount(target[wins], minlength=count) if job.split_ties else np.ones(count)
    return best, wins / ties[target].astype(values.dtype)
