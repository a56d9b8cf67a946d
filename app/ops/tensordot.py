"""Tensordot: both operands are viewed as matrices, and are copied only if they must be."""

import math
from functools import cache
from typing import NamedTuple

from app.errors import Code, Problem
from app.kernels.interface import Backend
from app.ops.checks import axis_of, converted, fill_with_zeros
from app.ops.record import Example, Inference, Input, Op, Parameter, Params, Specs, Step
from app.tensors import FLOATS, Array, DType, Shape, TensorSpec, at_least_float32

Axes = tuple[int, ...]

# By one core with AVX2.
BYTES_MULTIPLIED_A_SECOND = 150e9


class _Split(NamedTuple):
    """The axes of an operand that make the rows and the columns of its matrix."""

    rows: Axes
    columns: Axes


def _listed_axes(params: Params, operand: str, rank: int) -> Axes:
    parameter = f"axes_{operand}"
    if params[parameter] is None:
        detail = f"axes_a and axes_b go together, but {parameter} is missing"
        raise Problem(Code.INVALID_PARAMETER, detail, parameter)
    if rank == 0 and params[parameter]:
        detail = f"{parameter} names an axis, but {operand} is 0-d and has none"
        raise Problem(Code.INVALID_PARAMETER, detail, parameter)
    axes = tuple(axis_of(axis, rank, operand, parameter) for axis in params[parameter])
    for axis in axes:
        if axes.count(axis) > 1:
            detail = f"{parameter} names axis {axis} more than once"
            raise Problem(Code.INVALID_PARAMETER, detail, parameter)
    return axes


def _contracted(a: Shape, b: Shape, params: Params) -> tuple[Axes, Axes]:
    if params["axes_a"] is None and params["axes_b"] is None:
        count = 2 if params["axes"] is None else params["axes"]
        if count > min(len(a), len(b)):
            detail = f"axes is {count}, but a has {len(a)} dimensions and b has {len(b)}"
            raise Problem(Code.INVALID_PARAMETER, detail, "axes")
        return tuple(range(len(a) - count, len(a))), tuple(range(count))
    if params["axes"] is not None:
        raise Problem(Code.INVALID_PARAMETER, "give axes, or axes_a and axes_b, not both", "axes")
    axes_a, axes_b = _listed_axes(params, "a", len(a)), _listed_axes(params, "b", len(b))
    if len(axes_a) != len(axes_b):
        detail = f"axes_a lists {len(axes_a)} axes and axes_b {len(axes_b)}, but they must pair up"
        raise Problem(Code.INVALID_PARAMETER, detail, "axes_b")
    return axes_a, axes_b


def _splits(a: Shape, b: Shape, params: Params) -> tuple[_Split, _Split]:
    pairs = list(zip(*_contracted(a, b, params), strict=True))
    for in_a, in_b in pairs:
        if a[in_a] != b[in_b]:
            raise Problem(
                Code.INVALID_SHAPE,
                f"axis {in_a} of a has size {a[in_a]} and axis {in_b} of b has size {b[in_b]}, "
                "but contracted axes must be equal",
                "b",
            )
    # The pairs may come in any order: that of the larger operand may spare it a copy.
    pairs.sort(key=lambda pair: pair[math.prod(b) > math.prod(a)])
    axes_a, axes_b = tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs)
    free_a = tuple(axis for axis in range(len(a)) if axis not in axes_a)
    free_b = tuple(axis for axis in range(len(b)) if axis not in axes_b)
    return _Split(free_a, axes_a), _Split(axes_b, free_b)


def _out_shape(a: Shape, b: Shape, left: _Split, right: _Split) -> Shape:
    return (*(a[axis] for axis in left.rows), *(b[axis] for axis in right.columns))


def _infer(specs: Specs, params: Params) -> Inference:
    a, b = specs["a"], specs["b"]
    left, right = _splits(a.shape, b.shape, params)
    leading = [("a", axis) for axis in left.rows] + [("b", axis) for axis in right.columns]
    rows_of_out = tuple(name for name, axis in leading[:1] if axis == 0)
    return Inference(
        {"out": TensorSpec(a.dtype, _out_shape(a.shape, b.shape, left, right))}, rows_of_out
    )


def _arithmetic(specs: Specs, params: Params) -> float:
    a, b = specs["a"], specs["b"]
    columns = math.prod(b.shape[axis] for axis in _splits(a.shape, b.shape, params)[1].columns)
    return (
        math.prod(a.shape)
        * columns
        * at_least_float32(a.dtype).itemsize
        / BYTES_MULTIPLIED_A_SECOND
    )


def _matrix_view(tensor: Array, split: _Split) -> Array | None:
    """The tensor's own memory as a matrix, in C or Fortran order, if it is one."""
    rows = math.prod(tensor.shape[axis] for axis in split.rows)
    if tensor.transpose(split.rows + split.columns).flags.c_contiguous:
        return tensor.transpose(split.rows + split.columns).reshape(rows, -1)
    if tensor.transpose(split.columns + split.rows).flags.c_contiguous:
        return tensor.transpose(split.columns + split.rows).reshape(-1, rows).T
    return None


def _staging(backend: Backend, tensor: Array, split: _Split, dtype: DType) -> tuple[Array, Array]:
    """A new matrix, and a view of it in the tensor's shape. The fastest axis stays so if it can."""
    flipped = tensor.ndim - 1 in split.rows
    order = split.columns + split.rows if flipped else split.rows + split.columns
    block = backend.empty(tuple(tensor.shape[axis] for axis in order), dtype)
    shaped = block.transpose([order.index(axis) for axis in range(tensor.ndim)])
    matrix = _matrix_view(shaped, split)
    assert matrix is not None
    return matrix, shaped


def _as_matrix(backend: Backend, tensor: Array, split: _Split, dtype: DType) -> Array:
    matrix = _matrix_view(tensor, split) if tensor.dtype == dtype else None
    if matrix is None:
        matrix, shaped = _staging(backend, tensor, split, dtype)
        backend.copy(tensor, shaped)
    return matrix


def _multiply_into(backend: Backend, a: Array, b: Array, result: Array, split: _Split) -> None:
    matrix = _matrix_view(result, split) if result.dtype == a.dtype else None
    if matrix is not None:
        backend.matmul(a, b, matrix)
        return
    matrix, shaped = _staging(backend, result, split, a.dtype)
    backend.matmul(a, b, matrix)
    backend.copy(shaped, result)


def _compute(step: Step) -> None:
    backend, a, b = step.backend, step.inputs["a"], step.inputs["b"]
    left, right = _splits(a.shape, b.shape, step.params)
    shape, dtype = _out_shape(a.shape, b.shape, left, right), at_least_float32(a.dtype)
    out, grad_a, grad_b = step.result("out"), step.result("grad_a"), step.result("grad_b")
    grad_out = step.grad_out(shape, a.dtype)
    if a.size == 0 or b.size == 0:
        fill_with_zeros(backend, out, grad_a, grad_b)
        return

    matrix_a = cache(lambda: _as_matrix(backend, a, left, dtype))
    matrix_b = cache(lambda: _as_matrix(backend, b, right, dtype))
    if out is not None:
        axes = tuple(range(len(shape)))
        split = _Split(axes[: len(left.rows)], axes[len(left.rows) :])
        _multiply_into(backend, matrix_a(), matrix_b(), out, split)
    if grad_out is not None:
        rows = math.prod(shape[: len(left.rows)])
        grad = converted(backend, grad_out, dtype).reshape(rows, -1)
        if grad_a is not None:
            _multiply_into(backend, grad, matrix_b().T, grad_a, left)
        # A copy of b makes room for the staging of its gradient.
        matrix_b.cache_clear()
        if grad_b is not None:
            _multiply_into(backend, matrix_a().T, grad, grad_b, right)


OPS = (
    Op(
        "tensordot",
        "Contract axes of `a` with axes of `b`.",
        inputs=(Input("a", "The left operand.", FLOATS), Input("b", "The right operand.", FLOATS)),
        parameters=(
            Parameter("axes_a", "The axes of `a` to contract. Empty: the outer product.", "list"),
            Parameter("axes_b", "The axes of `b` that they pair with, in the same order.", "list"),
            Parameter(
                "axes",
                "In place of the lists: the last N axes of `a` with the first N of `b`. "
                "With none of the three, it is 2.",
                "integer",
                minimum=0,
            ),
        ),
        infer=_infer,
        compute=_compute,
        example=Example(
            {"axes": 1},
            {"a": [[1, 2]], "b": [[3], [4]], "grad_out": 1},
            {"out": [[11]], "grad_a": [[3, 4]], "grad_b": [[1], [2]]},
        ),
        aliases=("tensormmul",),
        arithmetic=_arithmetic,
        reads=lambda name, params: ("b",) if name == "a" else ("a",),
    ),
)
