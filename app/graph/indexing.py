"""Gather and scatter. Each is the other's gradient.

An index runs along one axis. It picks whole slices, and then only its elements count and not its
shape; or it has the shape of what it reaches, and picks elements.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from app.graph.core import Gradients, Kind, Node, Primitive, Value
from app.graph.indices import as_int64, check_index
from app.graph.layout import around, resized
from app.graph.sizes import Dim, count_of
from app.kernels.interface import Backend, OutOfRange, Reduce, Scatter, reshaped
from app.kernels.numpy.reductions import product_derivative
from app.tensors import UINT64, Array, Shape, is_float


class Along(NamedTuple):
    axis: int = 0
    by_slices: bool = True
    # An index just past the end is allowed, and reaches nothing.
    padded: bool = False


ROWS = Along()


class Reducer(NamedTuple):
    """The fields are those of `kernels.interface.Scatter`."""

    reduce: Reduce = "sum"
    include_self: bool = False
    split_ties: bool = True


SUM = Reducer()


@contextmanager
def _positions(
    backend: Backend, index: Array, along: Along, size: int, picked: Shape
) -> Iterator[Array]:
    """Kernels check each index as they use it. Only a bad one is worth a pass that names it."""
    if not along.padded and (index.dtype == UINT64 or size == 0 or 0 in picked):
        check_index(backend, index, size, along.axis)
    try:
        yield as_int64(backend, index).reshape((1, index.size, 1) if along.by_slices else picked)
    except OutOfRange:
        check_index(backend, index, size, along.axis)
        raise


def _gather(backend: Backend, x: Array, index: Array, out: Array, along: Along) -> None:
    source, picked = around(x.shape, along.axis), around(out.shape, along.axis)
    with _positions(backend, index, along, source[1], picked) as positions:
        if x.size and out.size:
            backend.gather(x.reshape(source), positions, out.reshape(picked), along.padded)
        else:
            backend.zero(out)


def _gather_vjp(node: Node, g: Value) -> Gradients:
    (x, index), along = node.inputs, node.params["along"]
    return [scatter(g, index, x.shape[along.axis], along), None]


GATHER = Primitive("gather", _gather, _gather_vjp)


def gather(x: Value, index: Value, along: Along = ROWS) -> Value:
    count = count_of(index.shape) if along.by_slices else index.shape[along.axis]
    return x.graph.add(
        GATHER, (x, index), x.dtype, resized(x.shape, along.axis, count), along=along
    )


def _scatter(
    backend: Backend, src: Array, index: Array, base: Array | None, grad_out: Array | None,
    out: Array | None, grad_src: Array | None, grad_base: Array | None,
    along: Along, reducer: Reducer, size: int,
) -> None:  # fmt: skip
    outer, _, inner = picked = around(src.shape, along.axis)
    whole = (outer, size, inner)
    with _positions(backend, index, along, size, picked) as positions:
        if src.size and size:
            job = Scatter(
                reducer.reduce, size, positions, src.reshape(picked),
                reshaped(out, whole), reshaped(base, whole),
                reshaped(grad_out, whole), reshaped(grad_base, whole),
                reshaped(grad_src, picked), reducer.include_self, reducer.split_ties, along.padded,
            )  # fmt: skip
            backend.scatter(job)
            return
    for source, result in ((base, out), (grad_out, grad_base), (None, grad_src)):
        if result is not None and source is not None:
            backend.copy(source, result)
        elif result is not None:
            backend.zero(result)


def _forward(
    backend: Backend, src: Array, index: Array, base: Array | None, out: Array, **params: Any
) -> None:
    _scatter(backend, src, index, base, None, out, None, None, **params)


def _backward(
    backend: Backend, src: Array, index: Array, base: Array | None, grad_out: Array,
    grad_src: Array | None, grad_base: Array | None, **params: Any,
) -> None:  # fmt: skip
    _scatter(backend, src, index, base, grad_out, None, grad_src, grad_base, **params)


def _scatter_vjp(node: Node, g: Value) -> Gradients:
    _, index, base = node.operands
    if base is None and node.params["reducer"].reduce == "sum":
        assert index is not None
        return [gather(g, index, node.params["along"]), None, None]
    grad_src, grad_base = _gradients(node, g)
    return [grad_src, None, grad_base]


def _gradients(node: Node, g: Value, widen: bool = False) -> tuple[Value, Value]:
    """Of the `src` and the base of this node. The second is only good if there is a base."""
    src, index, base = node.operands[:3]
    assert src is not None
    if widen:
        src, base = src.widened(), None if base is None else base.widened()
    results = (src.dtype, src.shape), (src.dtype, g.shape)
    made = g.graph.node(SCATTER_GRADIENT, (src, index, base, g), results, node.params)
    return made.results[0], made.results[1]


def _gradient_vjp(node: Node, of_src: Value | None, of_base: Value | None) -> Gradients:
    """The gradient is each writer's slope times `grad_out` at its position."""
    src, index, base, g = node.operand(0), node.operand(1), node.operands[2], node.operand(3)
    along, size, g = node.params["along"], node.params["size"], g.widened()
    directions = [None if each is None else each.widened() for each in (of_src, of_base)]
    is_product = node.params["reducer"].reduce == "prod"
    slopes = _gradients(node, g.graph.full(g.shape, 1, g.dtype), widen=True)
    terms = [
        # A writer that lost passes nothing on, not even a NaN.
        slope * each if is_product else slope.equals(0).select(0, slope * each)
        for slope, each in zip(slopes, directions, strict=True)
        if each is not None
    ]
    if of_src is not None:
        terms[0] = scatter(terms[0], index, size, along)
    grad_g = terms[0] + terms[1] if len(terms) == 2 else terms[0]
    if not is_product:
        return [None, None, None, grad_g]
    # The factors meet `grad_out` in the direction, which is linear in it.
    by_writer = gather(g, index, along), g
    weighed = [None if d is None else d * w for d, w in zip(directions, by_writer, strict=True)]
    factors = src.widened(), index, None if base is None else base.widened()
    grad_src, grad_base = _derivative_of_product(node, (*factors, *weighed))
    return [grad_src, None, grad_base, grad_g]


SCATTER = Primitive("scatter", _forward, _scatter_vjp)
SCATTER_GRADIENT = Primitive("scatter_gradient", _backward, _gradient_vjp)
# Both in one pass. Only a rewrite after differentiation makes it.
SCATTER_WITH_GRADIENT = Primitive("scatter_with_gradient", _scatter)
# The same for a sum with no base, whose gradient is a gather.
SUM_WITH_GRADIENT = Primitive("scatter_with_gradient", partial(_scatter, grad_base=None))


def scatter(
    src: Value, index: Value, size: Dim, along: Along = ROWS,
    reducer: Reducer = SUM, base: Value | None = None,
) -> Value:  # fmt: skip
    """Into `size` places. One that nothing is written to keeps `base`, or is 0 without one."""
    shape = resized(src.shape, along.axis, size)
    params = {"along": along, "reducer": reducer, "size": size}
    return src.graph.add(SCATTER, (src, index, base), src.dtype, shape, **params)


def _product_derivative(
    backend: Backend, src: Array, index: Array, base: Array | None, *directions: Array | None,
    along: Along, reducer: Reducer, size: int,
) -> tuple[Array, Array]:  # fmt: skip
    """On the host, whose extended precision keeps partial products from overflowing."""
    assert is_float(src.dtype)
    picked, whole = around(src.shape, along.axis), resized(src.shape, along.axis, size)
    with _positions(backend, index, along, size, picked) as positions:
        places, *pairs = (
            None if each is None else np.asarray(backend.fetch(each))
            for each in (positions, src, base, *directions)
        )
    assert places is not None
    job = Scatter("prod", size, places, pairs[0].reshape(picked), None, pairs[1],  # type: ignore[union-attr]
                  include_self=reducer.include_self, padded=along.padded)  # fmt: skip
    of_src, of_base = product_derivative(job, list(zip(pairs[2::2], pairs[3::2], strict=True)))
    return backend.upload(of_src.reshape(src.shape)), backend.upload(of_base.reshape(whole))  # type: ignore[arg-type]


def _product_derivative_vjp(node: Node, of_src: Value | None, of_base: Value | None) -> Gradients:
    """It is symmetric in its directions and its result's gradient, so each can take any place."""
    operands = node.operands
    grad_src, grad_base = _derivative_of_product(node, (*operands, of_src, of_base))
    gradients: list[Value | None] = [grad_src, None, grad_base]
    for at in range(3, len(operands), 2):
        gradients += _derivative_of_product(
            node, (*operands[:at], of_src, of_base, *operands[at + 2 :])
        )
    return gradients


# For each factor, the derivative of the product of the other factors in some directions. Its
# operands are those of a scatter, and then each direction's part for `src` and for the base.
_PRODUCT_DERIVATIVE = Primitive(
    "product_derivative", _product_derivative, _product_derivative_vjp, Kind.RETURNS
)


def _derivative_of_product(node: Node, operands: tuple[Value | None, ...]) -> tuple[Value, ...]:
    src = operands[0]
    assert src is not None
    whole = resized(src.shape, node.params["along"].axis, node.params["size"])
    results = (src.dtype, src.shape), (src.dtype, whole)
    return src.graph.node(_PRODUCT_DERIVATIVE, operands, results, node.params).results
