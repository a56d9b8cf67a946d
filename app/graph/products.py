"""The matrix product, of two matrices or of two equal stacks of them."""

from app.graph.core import Gradients, Node, Primitive, Value
from app.graph.indexing import GATHER, gather, scatter
from app.graph.layout import CONCAT, take_slice
from app.graph.sizes import Dim
from app.kernels.interface import Backend
from app.kernels.maps import CONVERT
from app.tensors import FLOAT64, Array, Shape, at_least_float32


def _turned(array: Array, flip: bool) -> Array:
    return array if not flip else array.T if array.ndim == 2 else array.transpose(0, 2, 1)


def _product(backend: Backend, a: Array, b: Array, out: Array, flip_a: bool, flip_b: bool) -> None:
    if a.size == 0 or b.size == 0:
        backend.zero(out)
    else:
        backend.matmul(_turned(a, flip_a), _turned(b, flip_b), out)


def _product_vjp(node: Node, g: Value) -> Gradients:
    """Each gradient is made in its operand's own layout, so nothing is transposed in memory."""
    (a, b), flip_a, flip_b = node.inputs, node.params["flip_a"], node.params["flip_b"]
    return [
        product(b, g, flip_b, True) if flip_a else product(g, b, False, not flip_b),
        product(g, a, True, flip_a) if flip_b else product(a, g, not flip_a, False),
    ]


def _half_product(
    backend: Backend, a: Array, b: Array, out: Array, shape_a: Shape, shape_b: Shape, **flips: bool
) -> None:
    _product(backend, a.reshape(shape_a), b.reshape(shape_b), out, **flips)


PRODUCT = Primitive("product", _product, _product_vjp)
# Of factors in one half type, into float32. Only a rewrite after differentiation makes it.
HALF_PRODUCT = Primitive("half_product", _half_product)


def product(a: Value, b: Value, flip_a: bool = False, flip_b: bool = False) -> Value:
    """For float32 or float64. A flipped operand is stored with its last two axes swapped."""
    if a.rank == 2 and not flip_a and (moved := _before_the_gather(a, b, flip_b)) is not None:
        return moved
    shape = (*a.shape[:-2], a.shape[-1 if flip_a else -2], b.shape[-2 if flip_b else -1])
    return a.graph.add(PRODUCT, (a, b), a.dtype, shape, flip_a=flip_a, flip_b=flip_b)


def _source(x: Value) -> Node:
    """The node that made it, past a widening."""
    widens = x.function == CONVERT and at_least_float32(x.node.operand(0).dtype) == x.dtype
    return x.node.operand(0).node if widens else x.node


def _repeats_rows(node: Node) -> bool:
    if node.primitive is not GATHER:
        return False
    along = node.params["along"]
    return (
        along.axis == 0 and along.by_slices and node.operand(0).shape[0] < node.results[0].shape[0]
    )


def _before_the_gather(a: Value, b: Value, flip_b: bool) -> Value | None:
    """Gathered rows are multiplied once each, in their table. Parts of a concat go one by one."""
    node = _source(a)
    if _repeats_rows(node):
        (table, index), along = node.inputs, node.params["along"]
        # A row that no edge picks may hold NaN, which must not reach the gradient of `b`.
        with a.graph.belonging_to(node.origin):
            picks = scatter(a.graph.full(a.shape[:1], 1, FLOAT64), index, table.shape[0], along)
        rows = (picks > 0).reshape((table.shape[0], 1)).select(table.widened(), 0)
        multiplied = product(rows, b, False, flip_b)
        with a.graph.belonging_to(node.origin):
            return gather(multiplied, index, along)
    if node.primitive is not CONCAT or node.params["axis"] != 1:
        return None
    if not any(_repeats_rows(_source(part)) for part in node.inputs):
        return None
    start: Dim = 0
    terms = []
    for part in node.inputs:
        block = take_slice(b, int(flip_b), start, part.shape[1])
        terms.append(product(part.widened(), block, False, flip_b))
        start = start + part.shape[1]
    return sum(terms[1:], terms[0])
