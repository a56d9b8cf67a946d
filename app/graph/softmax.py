"""Softmax and log-softmax, along an axis or over the rows with equal keys."""

import math
from collections.abc import Callable
from typing import NamedTuple

from app.graph.core import Gradients, Node, Primitive, Value
from app.graph.indexing import gather, scatter
from app.graph.indices import class_of, key_rows
from app.graph.layout import around
from app.graph.totals import total
from app.kernels.interface import Backend, Softmax
from app.tensors import Array


class Variant(NamedTuple):
    log: bool
    zero_masked: bool
    # With no keys, the axis to normalise along. With keys, a row of them that does not count.
    axis: int | None


def _run(backend: Backend, job: Softmax, keys: Array | None, axis: int | None) -> None:
    if job.x.size and keys is not None:
        backend.grouped_softmax(job.reshaped((len(job.x), -1)), key_rows(backend, keys, axis))
    elif job.x.size:
        backend.softmax(job.reshaped(around(job.x.shape or (1,), axis or 0)))


def _both(
    backend: Backend, x: Array, keys: Array | None, grad_out: Array | None,
    out: Array | None, grad_x: Array | None, variant: Variant,
) -> None:  # fmt: skip
    _run(backend, Softmax(x, out, grad_out, grad_x, *variant[:2]), keys, variant.axis)


def _forward(backend: Backend, x: Array, keys: Array | None, out: Array, variant: Variant) -> None:
    _both(backend, x, keys, None, out, None, variant)


def _backward(
    backend: Backend, out: Array, keys: Array | None, g: Array, grad_x: Array, variant: Variant
) -> None:
    _run(backend, Softmax(out, None, g, grad_x, *variant[:2], saved=True), keys, variant.axis)


def _softmax_vjp(node: Node, g: Value) -> Gradients:
    return [softmax_gradient(node.results[0], node.operands[1], g, node.params["variant"]), None]


def summing(keys: Value | None, axis: int | None) -> Callable[[Value], Value]:
    """Gives each element the sum over its slice or group."""

    def over_group(terms: Value) -> Value:
        if keys is None:
            return total(terms, [axis or 0][: terms.rank])
        classes = class_of(keys, axis)
        return gather(scatter(terms, classes, terms.shape[0]), classes)

    return over_group


def _gradient_vjp(node: Node, incoming: Value) -> Gradients:
    """As in the kernels, a probability of 0 wins over an infinite or NaN factor."""
    out, keys, variant = node.operand(0), node.operands[1], node.params["variant"]
    y, g, c = out.widened(), node.operand(2).widened(), incoming.widened()
    summed = summing(keys, variant.axis)
    probability = y.apply("exp") if variant.log else y
    counts = ~probability.equals(0)

    def weighted(factor: Value, weight: Value = probability) -> Value:
        return counts.select(weight * factor, 0, "where")

    if not variant.log:
        grad_y = c * (g - summed(weighted(g))) - g * summed(weighted(c))
        if out.node.primitive is SOFTMAX:
            grad_y = counts.select(grad_y, 0, "where")
        return [grad_y, None, softmax_gradient(out, keys, incoming, variant)]

    # This is c - sum(probability * c). Near 1, a probability has lost the digits of its distance
    # from 1, so there the 1 is taken out.
    near_one = probability > 0.5
    rest = summed(weighted(c, near_one.select(y.apply("expm1"), probability)))
    grad_y, grad_g = -weighted(c * summed(g)), (c - summed(near_one.select(c, 0))) - rest
    if variant.zero_masked:
        unmasked = summed((~y.equals(-math.inf)).astype(y.dtype)) > 0
        grad_g = unmasked.select(grad_g, 0)
    return [grad_y, None, grad_g]


SOFTMAX = Primitive("softmax", _forward, _softmax_vjp)
SOFTMAX_GRADIENT = Primitive("softmax_gradient", _backward, _gradient_vjp)
# Both in one pass. Only a rewrite after differentiation makes it.
SOFTMAX_WITH_GRADIENT = Primitive("softmax_with_gradient", _both)


def softmax(x: Value, keys: Value | None, variant: Variant) -> Value:
    """`keys` are ids (rows,) or coordinates (k, rows)."""
    return x.graph.add(SOFTMAX, (x, keys), x.dtype, x.shape, variant=variant)


def softmax_gradient(out: Value, keys: Value | None, g: Value, variant: Variant) -> Value:
    return out.graph.add(SOFTMAX_GRADIENT, (out, keys, g), out.dtype, out.shape, variant=variant)
