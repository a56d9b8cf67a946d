"""Products with an exponent of their own, so that no partial product overflows or underflows."""

import itertools

import numpy as np

from app.tensors import Array

_FAR_OUT_OF_RANGE = 1 << 20


def products(target: Array, values: Array, count: int) -> tuple[Array, Array]:
    """The product at each position, and for each factor the product of the other ones."""
    order = np.argsort(target, kind="stable")
    target, values = target[order], values[order]
    before, before_exponent = _products_before(target, values)
    after, after_exponent = (part[::-1] for part in _products_before(target[::-1], values[::-1]))
    mantissa, exponent = before * after, before_exponent + after_exponent

    others = np.empty_like(values)
    others[order] = _joined(mantissa, exponent)
    first = np.searchsorted(target, np.arange(count))
    own, own_exponent = np.frexp(values[first])
    return _joined(mantissa[first] * own, exponent[first] + own_exponent), others


def _products_before(target: Array, values: Array) -> tuple[Array, Array]:
    """For each factor, the product of the earlier ones of its run: a scan in doubling steps."""
    previous = np.ones_like(values)
    previous[1:] = np.where(target[1:] == target[:-1], values[:-1], 1)
    mantissa, exponent = np.frexp(previous)
    exponent = exponent.astype(np.int64)
    step = 1
    while (later := step + np.flatnonzero(target[step:] == target[:-step])).size:
        mantissa[later], carry = np.frexp(mantissa[later] * mantissa[later - step])
        exponent[later] += exponent[later - step] + carry
        step *= 2
    return mantissa, exponent


def _joined(mantissa: Array, exponent: Array) -> Array:
    clipped = np.clip(exponent, -_FAR_OUT_OF_RANGE, _FAR_OUT_OF_RANGE).astype(np.int32)
    joined: Array = np.ldexp(mantissa, clipped)
    return joined


def derivative_of_others(target: Array, values: Array, *directions: Array) -> Array:
    """For each factor, the mixed derivative in these directions of the product of the other ones.

    Nothing is divided, so zeros need no care. Each factor becomes x + e1 d1 + e2 d2 + ..., where
    each e squares to 0, and row s of such a number is its coefficient of the e's in the bit set s.
    """
    order = np.argsort(target, kind="stable")
    target = target[order]
    factors = np.zeros((1 << len(directions), len(target)), np.longdouble)
    factors[0] = values[order]
    for number, direction in enumerate(directions):
        factors[1 << number] = direction[order]
    before = _duals_before(target, factors)
    after = _duals_before(target[::-1], factors[:, ::-1])[:, ::-1]
    others = np.empty(len(target), np.longdouble)
    others[order] = _times(before, after)[-1]
    return others


def _times(a: Array, b: Array) -> Array:
    """A coefficient of 0 is a term that is not there, whatever it meets."""
    product = np.zeros_like(a)
    for i, j in itertools.product(range(len(a)), repeat=2):
        if not i & j:
            absent = ((a[i] == 0) & (i > 0)) | ((b[j] == 0) & (j > 0))
            product[i | j] += np.where(absent, 0, a[i] * b[j])
    return product


def _duals_before(target: Array, factors: Array) -> Array:
    scan = np.zeros_like(factors)
    scan[0] = 1
    later = 1 + np.flatnonzero(target[1:] == target[:-1])
    scan[:, later] = factors[:, later - 1]
    step = 1
    while (later := step + np.flatnonzero(target[step:] == target[:-step])).size:
        scan[:, later] = _times(scan[:, later], scan[:, later - step])
        step *= 2
    return scan
