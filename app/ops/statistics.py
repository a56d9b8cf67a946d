"""Variances, norms and log-sum-exp along axes."""

import math
from collections.abc import Callable
from typing import Any

from app.errors import Code, Problem
from app.graph.core import Value, with_gradient
from app.graph.reductions import (
    Axes,
    as_rows,
    centered,
    extreme,
    length_of,
    logsumexp,
    root_mean_square,
    squares,
)
from app.graph.totals import total
from app.ops.record import Example, Op, Parameter, Setting
from app.ops.totals import reduction
from app.tensors import FLOAT64, FLOATS

_CORRECTION = Parameter(
    "correction",
    "What is taken off the count that divides: 1 for a sample's estimate.",
    "number",
    0.0,
    at_runtime=True,
)


def _degrees_of_freedom(x: Value, axes: Axes, correction: Setting) -> Value:
    """NaN where there are none."""
    count = x.graph.number(length_of(x, axes), FLOAT64)
    left = count - correction.value(FLOAT64)
    return ((left > 0) & (count > 0)).select(left, math.nan)


def _var(x: Value, axes: Axes, correction: Setting) -> Value:
    distances, count = centered(x, axes), _degrees_of_freedom(x, axes, correction)
    out = (squares(distances, axes) / count).astype(x.dtype)
    return with_gradient(out, x, lambda g, y: distances * (g * (2 / count).astype(x.dtype)))


def _std(x: Value, axes: Axes, correction: Setting) -> Value:
    return root_mean_square(centered(x, axes), axes, _degrees_of_freedom(x, axes, correction))


def _vector_norm(x: Value, axes: Axes, ord: float) -> Value:
    if ord not in (1, 2, math.inf):
        raise Problem(Code.INVALID_PARAMETER, f"ord is {ord}, but must be 1, 2 or inf", "ord")
    if ord == 2:
        return root_mean_square(x, axes, x.graph.number(1, FLOAT64))
    return total(abs(x), axes) if ord == 1 else extreme(abs(x), axes, "max")


def _of_floats(
    name: str, summary: str, example: Example, reduce: Callable[..., Value], *parameters: Parameter
) -> Op:
    def widely(x: Value, axes: Axes, **params: Any) -> Value:
        first = x.rank - len(axes)
        if not axes or min(axes) != first or first == 0:
            return reduce(x.widened(), axes, **params).narrowed(x.dtype)
        out = reduce(as_rows(x, first).widened(), [1], **params)
        return out.narrowed(x.dtype).reshape((*x.shape[:first], *[1] * len(axes)))

    return reduction(name, summary, example, widely, FLOATS, parameters)


OPS = (
    _of_floats(
        "var",
        "The variance over axes.",
        Example({"correction": 1}, {"x": [1, 3], "grad_out": 1}, {"out": 2, "grad_x": [-2, 2]}),
        _var,
        _CORRECTION,
    ),
    _of_floats(
        "std",
        "The standard deviation over axes. For equal values it is 0, and so is its gradient.",
        Example(
            {"axis": "1"},
            {"x": [[3, 3], [1, 5]], "grad_out": 1},
            {"out": [0, 2], "grad_x": [[0, 0], [-0.5, 0.5]]},
        ),
        _std,
        _CORRECTION,
    ),
    _of_floats(
        "logsumexp",
        "`log(sum(exp(x)))` over axes, without overflow. `-inf` is a mask.",
        Example({}, {"x": [1000, "-Infinity"], "grad_out": 1}, {"out": 1000, "grad_x": [1, 0]}),
        logsumexp,
    ),
    _of_floats(
        "vector_norm",
        "The length over axes. Its gradient at 0 is 0.",
        Example(
            {"axis": "1"},
            {"x": [[0, 0], [3, 4]], "grad_out": 1},
            {"out": [0, 5], "grad_x": [[0, 0], [0.6, 0.8]]},
        ),
        _vector_norm,
        Parameter(
            "ord",
            "2 is the Euclidean length, 1 the sum of magnitudes, and `inf` the greatest.",
            "number",
            2,
            is_element=True,
        ),
    ),
)
