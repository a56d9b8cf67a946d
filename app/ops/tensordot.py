"""Tensordot: both operands are viewed as matrices, and are copied only if they must be."""

from typing import Any, NamedTuple

from app.errors import Code, Problem
from app.graph.core import Value
from app.graph.layout import moves_elements, transpose
from app.graph.products import product
from app.graph.sizes import Dims, count_of
from app.ops.checks import axis_of
from app.ops.record import Example, Input, Op, Parameter, Params, Results, with_rows
from app.tensors import FLOATS

Axes = tuple[int, ...]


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


def _contracted(a: Dims, b: Dims, params: Params) -> tuple[Axes, Axes]:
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


def _splits(a: Dims, b: Dims, params: Params) -> tuple[_Split, _Split]:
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
    if len(pairs) > 1:
        larger = count_of(b) > count_of(a)
        pairs.sort(key=lambda pair: pair[larger])
    axes_a, axes_b = tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs)
    free_a = tuple(axis for axis in range(len(a)) if axis not in axes_a)
    free_b = tuple(axis for axis in range(len(b)) if axis not in axes_b)
    return _Split(free_a, axes_a), _Split(axes_b, free_b)


def _as_matrix(x: Value, split: _Split) -> tuple[Value, bool]:
    """With whether it is flipped. If it must be copied, its fastest axis stays so if it can."""
    flipped = moves_elements(x.shape, split.rows + split.columns) and (
        not moves_elements(x.shape, split.columns + split.rows) or x.rank - 1 in split.rows
    )
    parts = split[::-1] if flipped else split
    shape = tuple(count_of(x.shape[axis] for axis in part) for part in parts)
    return transpose(x, parts[0] + parts[1]).widened().reshape(shape), flipped


def _tensordot(a: Value, b: Value, **params: Any) -> Results:
    left, right = _splits(a.shape, b.shape, params)
    (first, flip_a), (second, flip_b) = _as_matrix(a, left), _as_matrix(b, right)
    free = [("a", a, axis) for axis in left.rows] + [("b", b, axis) for axis in right.columns]
    out = product(first, second, flip_a, flip_b).reshape(tuple(x.shape[n] for _, x, n in free))
    dtype = a.dtype if a.rank or not b.rank else b.dtype
    return with_rows(out.narrowed(dtype), *(name for name, _, axis in free[:1] if axis == 0))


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
        define=_tensordot,
        example=Example(
            {"axes": 1},
            {"a": [[1, 2]], "b": [[3], [4]], "grad_out": 1},
            {"out": [[11]], "grad_a": [[3, 4]], "grad_b": [[1], [2]]},
        ),
        aliases=("tensormmul",),
    ),
)
