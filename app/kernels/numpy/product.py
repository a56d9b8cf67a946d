"""Products with an exponent of their own, so that no partial product overflows or underflows."""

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
