"""Sums, extremes and tests along axes, and what all such reductions share."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from app.errors import Code, Problem
from app.graph.core import Value
from app.graph.layout import flattened
from app.graph.reductions import Axes, Extreme, extreme, length_of, place_of_extreme, running_sum
from app.graph.totals import total
from app.ops.checks import axis_of, distinct_axes, wrong_shape
from app.ops.record import Example, Input, Op, Parameter, Results, with_rows
from app.tensors import BOOL, BOOLEAN, FLOAT32, FLOAT64, INT64, NUMBERS, is_float

_ANY = (*NUMBERS, BOOL)


def reduction(
    name: str, summary: str, example: Example, reduce: Callable[..., Value],
    dtypes: tuple[str, ...] = _ANY, parameters: tuple[Parameter, ...] = (),
    result_dtype: str | None = None,
) -> Op:  # fmt: skip
    """`reduce` takes `x`, the axes and its own parameters, and keeps those axes with size 1."""

    def define(
        x: Value, axes: Axes | None, axis: Axes | None, keepdims: bool, **params: Any
    ) -> Results:
        if axes is not None and axis is not None:
            raise Problem(Code.INVALID_PARAMETER, "give axes or axis, not both", "axis")
        given, spelling = (axes, "axes") if axis is None else (axis, "axis")
        axes = range(x.rank) if given is None else distinct_axes(given, x.rank, "x", spelling)
        out = reduce(x, axes := tuple(axes)[: x.rank], **params)
        if not keepdims:
            out = out.reshape(tuple(size for n, size in enumerate(x.shape) if n not in axes))
        return with_rows(out, *["x"] * (0 not in axes))

    return Op(
        name,
        summary,
        inputs=(Input("x", "The values.", dtypes),),
        parameters=(
            Parameter("axes", "The axes to reduce. By default, all.", "list"),
            Parameter("keepdims", "Keep those axes, with size 1.", "boolean", False),
            Parameter("axis", "Another name for `axes`.", "list"),
            *parameters,
        ),
        define=define,
        example=example,
        differentiable=result_dtype is None,
        result_dtype=result_dtype,
    )


def _sum(x: Value, axes: Axes) -> Value:
    if x.dtype == BOOLEAN:
        # The sum of floats is the fastest, and it counts exactly.
        return total(x.astype(FLOAT64), axes).astype(INT64)
    return total(x, axes)


def _mean(x: Value, axes: Axes) -> Value:
    x = x.astype(FLOAT64) if x.dtype == BOOLEAN else x
    out = total(x, axes, mean=True)
    if is_float(x.dtype) and length_of(x, axes) == 0:
        return x.graph.full(out.shape, math.nan, x.dtype)
    return out


def _ordered(x: Value, axes: Axes, which: Extreme) -> Value:
    if length_of(x, axes) == 0:
        raise wrong_shape("x", x.shape, f"the axes to reduce are empty, and so have no {which}imum")
    return x.astype(np.dtype(np.int32)) if x.dtype == BOOLEAN else x


def _extreme(which: Extreme, x: Value, axes: Axes) -> Value:
    return extreme(_ordered(x, axes, which), axes, which).astype(x.dtype)


def _place(which: Extreme, x: Value, axes: Axes) -> Value:
    return place_of_extreme(_ordered(x, axes, which), axes, which)


def _any(x: Value, axes: Axes) -> Value:
    return total(x.rounded().astype(BOOLEAN).astype(FLOAT32), axes) > 0


def _cumsum(x: Value, axis: int | None) -> Results:
    x = x.astype(INT64) if x.dtype == BOOLEAN else x
    if axis is None or not x.rank:
        axis_of(axis or 0, x.rank, "x")
        return with_rows(running_sum(flattened(x), 0), *["x"] * (x.rank == 1))
    return with_rows(running_sum(x, axis_of(axis, x.rank, "x")), "x")


_ROWS = {"x": [[1, 5, 5], [4, 2, 3]]}

OPS = (
    reduction(
        "sum",
        "The sum over axes. Integers wrap, and bool is counted as int64.",
        Example({"axes": "0"}, {"x": [[1, 2], [3, 4]]}, {"out": [4, 6]}),
        _sum,
    ),
    reduction(
        "mean",
        "The mean over axes. Integers round down, and bool gives float64.",
        Example({}, {"x": [1, 2], "grad_out": 1}, {"out": 1.5, "grad_x": [0.5, 0.5]}),
        _mean,
    ),
    reduction(
        "max",
        "The greatest value over axes. NaN wins, and ties share the gradient.",
        Example(
            {"axis": "1"},
            {**_ROWS, "grad_out": 1},
            {"out": [5, 4], "grad_x": [[0, 0.5, 0.5], [1, 0, 0]]},
        ),
        partial(_extreme, "max"),
    ),
    reduction(
        "min",
        "The least value over axes. NaN wins, and ties share the gradient.",
        Example({"axis": "1"}, _ROWS, {"out": [1, 2]}),
        partial(_extreme, "min"),
    ),
    reduction(
        "argmax",
        "The place of the first greatest value. Several axes count as one, in row-major order.",
        Example({"axis": "1"}, _ROWS, {"out": [1, 0]}),
        partial(_place, "max"),
        result_dtype="int64",
    ),
    reduction(
        "argmin",
        "The place of the first least value. Several axes count as one, in row-major order.",
        Example({"axis": "1"}, _ROWS, {"out": [0, 1]}),
        partial(_place, "min"),
        result_dtype="int64",
    ),
    reduction(
        "any",
        "Whether some value over axes is not 0.",
        Example({"axis": "1"}, {"x": [[0, 0], [0, 2]]}, {"out": [False, True]}),
        _any,
        result_dtype=BOOL,
    ),
    reduction(
        "all",
        "Whether no value over axes is 0.",
        Example({"axis": "1"}, {"x": [[1, 3], [0, 2]]}, {"out": [True, False]}),
        lambda x, axes: ~_any(~x.rounded().astype(BOOLEAN), axes),
        result_dtype=BOOL,
    ),
    Op(
        "cumsum",
        "The running sum along an axis. Integers wrap, and bool is counted as int64.",
        inputs=(Input("x", "The values.", _ANY),),
        parameters=(
            Parameter("axis", "The axis to sum along. By default `x` is flattened.", "integer"),
        ),
        define=_cumsum,
        example=Example(
            {}, {"x": [1, 2, 3], "grad_out": 1}, {"out": [1, 3, 6], "grad_x": [3, 2, 1]}
        ),
    ),
)
