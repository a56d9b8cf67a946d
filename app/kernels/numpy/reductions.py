"""Scatter with every reduction.

All that reaches a position, `base` included, is put in one list of writers. A reduction then gives
each position's value and, for each writer, the derivative of that value.
"""

import numpy as np

from app.kernels.interface import Reduce, Scatter
from app.kernels.numpy.indexing import wrapped
from app.kernels.numpy.product import products
from app.tensors import Array, is_float


def scatter(job: Scatter) -> None:
    outer, _, inner = job.src.shape
    shape = (outer, job.size, inner)
    count = outer * job.size * inner
    index = np.broadcast_to(wrapped(job.index, job.size, job.padded), job.src.shape)
    plane, column = np.arange(outer)[:, None, None], np.arange(inner)
    lands = index < job.size
    src_target = ((plane * job.size + index) * inner + column)[lands]

    base = np.zeros(count, job.src.dtype) if job.base is None else job.base.ravel()
    base_counts = np.bincount(src_target, minlength=count) == 0
    base_counts |= job.include_self
    base_target = np.flatnonzero(base_counts)
    target = np.concatenate([base_target, src_target])
    values = np.concatenate([base[base_counts], job.src[lands]])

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
    for result, counted, part in (
        (job.grad_base, base_counts.reshape(shape), grad[: len(base_target)]),
        (job.grad_src, lands, grad[len(base_target) :]),
    ):
        if result is not None:
            result[...] = 0
            result[counted] = part.astype(np.float64)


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
