"""The matrix product of `@`: over the last two axes, with the others broadcast."""

from app.errors import Code, Problem
from app.graph.core import Value
from app.graph.layout import TRANSPOSE
from app.graph.products import product
from app.graph.sizes import Dims, broadcast_shapes, count_of, stretches
from app.ops.checks import wrong_shape
from app.ops.record import Example, Input, Op, Results, with_rows
from app.tensors import FLOATS


def _unflipped(x: Value) -> tuple[Value, bool]:
    """A swap of the last two axes need not be carried out."""
    swap = (*range(x.rank - 2), x.rank - 1, x.rank - 2)
    flipped = x.node.primitive is TRANSPOSE and x.node.params["order"] == swap
    return x.node.operand(0) if flipped else x, flipped


def _stack(x: Value, batch: Dims) -> tuple[Value, bool]:
    x, flipped = _unflipped(x)
    count, matrix = (count_of(batch),) if batch else (), x.shape[-2:]
    return x.widened().broadcast_to((*batch, *matrix)).reshape((*count, *matrix)), flipped


def matmul(a: Value, b: Value) -> Value:
    for name, operand in (("a", a), ("b", b)):
        if not operand.rank:
            raise wrong_shape(name, (), "a matrix product needs an axis: use multiply")
    left = a if a.rank > 1 else a.reshape((1, *a.shape))
    right = b if b.rank > 1 else b.reshape((*b.shape, 1))
    if left.shape[-1] != right.shape[-2]:
        needed = f"a, of shape {a.shape}, needs it to have {left.shape[-1]} rows"
        raise wrong_shape("b", b.shape, needed)
    pairs = zip(reversed(a.shape[:-2]), reversed(b.shape[:-2]), strict=False)
    if not all(stretches(n, m) or m == 1 for n, m in pairs):
        detail = f"a has shape {a.shape} and b {b.shape}, "
        detail += "but all axes before the last two must broadcast"
        raise Problem(Code.INVALID_SHAPE, detail, "b")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.rank > 1 else ()))
    if batch and count_of(b.shape[:-2]) == 1:
        # One matrix for the whole stack makes a single product.
        left = left.reshape((count_of(left.shape[:-1]), left.shape[-1]))
        right, batch = right.reshape(right.shape[-2:]), ()
    (left, flip_a), (right, flip_b) = _stack(left, batch), _stack(right, batch)
    return product(left, right, flip_a, flip_b).reshape(shape).narrowed(a.dtype)


def _matmul(a: Value, b: Value) -> Results:
    return with_rows(matmul(a, b), *["a"] * (a.rank > 1 and b.rank <= 2))


OPS = (
    Op(
        "matmul",
        "The matrix product over the last two axes, as `numpy.matmul`.",
        inputs=(Input("a", "The left operand.", FLOATS), Input("b", "The right operand.", FLOATS)),
        parameters=(),
        define=_matmul,
        example=Example({}, {"a": [1, 2], "b": [[[3], [4]], [[5], [6]]]}, {"out": [[11], [17]]}),
    ),
)
