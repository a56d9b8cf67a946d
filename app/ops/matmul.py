"""The matrix product of `@`: over the last two axes, with the others broadcast."""

import math

import numpy as np

from app.errors import Code, Problem
from app.ops.checks import converted, fill_with_zeros, wrong_shape
from app.ops.record import Example, Inference, Input, Op, Params, Specs, Step
from app.ops.summing import sum_stretched_axes
from app.ops.tensordot import BYTES_MULTIPLIED_A_SECOND
from app.tensors import FLOATS, Array, Shape, TensorSpec, at_least_float32


def _as_stacks(a: Shape, b: Shape) -> tuple[Shape, Shape, Shape]:
    """Both with a vector made a matrix, and the shape of the result."""
    for name, shape in (("a", a), ("b", b)):
        if not shape:
            raise wrong_shape(name, shape, "a matrix product needs an axis: use multiply")
    left, right = a if len(a) > 1 else (1, *a), b if len(b) > 1 else (*b, 1)
    if left[-1] != right[-2]:
        raise wrong_shape("b", b, f"a, of shape {a}, needs it to have {left[-1]} rows")
    rank = max(len(left), len(right))
    leading = [(1,) * (rank - len(shape)) + shape[:-2] for shape in (left, right)]
    if any(1 not in sizes and sizes[0] != sizes[1] for sizes in zip(*leading, strict=True)):
        detail = f"a has shape {a} and b {b}, but all axes before the last two must broadcast"
        raise Problem(Code.INVALID_SHAPE, detail, "b")
    batch = tuple(m if n == 1 else n for n, m in zip(*leading, strict=True))
    return left, right, (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def _infer(specs: Specs, params: Params) -> Inference:
    a, b = specs["a"], specs["b"]
    out = TensorSpec(a.dtype, _as_stacks(a.shape, b.shape)[2])
    return Inference({"out": out}, ("a",) if a.rank > 1 and b.rank <= 2 else ())


def _arithmetic(specs: Specs, params: Params) -> float:
    a, out = specs["a"], _infer(specs, params).results["out"]
    products = math.prod(out.shape) * a.shape[-1]
    return products * at_least_float32(a.dtype).itemsize / BYTES_MULTIPLIED_A_SECOND


def _compute(step: Step) -> None:
    backend, a, b = step.backend, step.inputs["a"], step.inputs["b"]
    left, right, shape = _as_stacks(a.shape, b.shape)
    dtype = at_least_float32(a.dtype)
    out, grad_a, grad_b = (step.result(name, dtype) for name in ("out", "grad_a", "grad_b"))
    grad_out = step.grad_out(shape, dtype)
    if a.size == 0 or b.size == 0:
        fill_with_zeros(backend, out, grad_a, grad_b)
        return
    if math.prod(right[:-2]) == 1:
        # One matrix for the whole stack makes a single product.
        left, right = (math.prod(left[:-1]), left[-1]), right[-2:]
    batch = np.broadcast_shapes(left[:-2], right[:-2])

    def stack(array: Array, own: Shape) -> Array:
        stretched = converted(backend, array.reshape(own), dtype, (*batch, *own[-2:]))
        return stretched.reshape(-1, *own[-2:])

    def multiply_into(result: Array, own: Shape, first: Array, second: Array) -> None:
        whole = (*batch, *own[-2:])
        full = result if result.size == math.prod(whole) else backend.empty(whole, dtype)
        backend.matmul(first, second, full.reshape(-1, *own[-2:]))
        if full is not result:
            sum_stretched_axes(backend, full, result.reshape(own))

    product = (*batch, left[-2], right[-1])
    if out is not None:
        multiply_into(out, product, stack(a, left), stack(b, right))
    if grad_out is not None and grad_a is not None:
        multiply_into(grad_a, left, stack(grad_out, product), stack(b, right).transpose(0, 2, 1))
    if grad_out is not None and grad_b is not None:
        multiply_into(grad_b, right, stack(a, left).transpose(0, 2, 1), stack(grad_out, product))


OPS = (
    Op(
        "matmul",
        "The matrix product over the last two axes, as `numpy.matmul`.",
        inputs=(Input("a", "The left operand.", FLOATS), Input("b", "The right operand.", FLOATS)),
        parameters=(),
        infer=_infer,
        compute=_compute,
        example=Example({}, {"a": [1, 2], "b": [[[3], [4]], [[5], [6]]]}, {"out": [[11], [17]]}),
        arithmetic=_arithmetic,
        reads=lambda name, params: ("b",) if name == "a" else ("a",),
    ),
)
