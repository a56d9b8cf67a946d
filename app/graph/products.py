"""The matrix product, of two matrices or of two equal stacks of them."""

from app.graph.core import Gradients, Node, Primitive, Value
from app.kernels.interface import Backend
from app.tensors import Array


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


PRODUCT = Primitive("product", _product, _product_vjp)


def product(a: Value, b: Value, flip_a: bool = False, flip_b: bool = False) -> Value:
    """For float32 or float64. A flipped operand is stored with its last two axes swapped."""
    shape = (*a.shape[:-2], a.shape[-1 if flip_a else -2], b.shape[-2 if flip_b else -1])
    return a.graph.add(PRODUCT, (a, b), a.dtype, shape, flip_a=flip_a, flip_b=flip_b)
