"""The sum and the mean over axes."""

import math
from functools import partial

from app.graph.core import Value
from app.graph.sizes import count_of
from app.graph.totals import total
from app.ops.checks import distinct_axes
from app.ops.record import Example, Input, Op, Parameter, Results, with_rows
from app.tensors import NUMBERS, is_float


def _define(mean: bool, x: Value, axes: tuple[int, ...] | None, keepdims: bool) -> Results:
    axes = tuple(range(x.rank)) if axes is None else distinct_axes(axes, x.rank, "x")[: x.rank]
    out = total(x, axes, mean)
    if mean and is_float(x.dtype) and count_of(x.shape[axis] for axis in axes) == 0:
        out = x.graph.full(out.shape, math.nan, x.dtype)
    if not keepdims:
        out = out.reshape(tuple(size for axis, size in enumerate(x.shape) if axis not in axes))
    return with_rows(out, *["x"] * (0 not in axes))


def _total(name: str, summary: str, example: Example) -> Op:
    return Op(
        name,
        summary,
        inputs=(Input("x", "The values.", NUMBERS),),
        parameters=(
            Parameter("axes", "The axes to reduce. By default, all.", "list"),
            Parameter("keepdims", "Keep those axes, with size 1.", "boolean", False),
        ),
        define=partial(_define, name == "mean"),
        example=example,
    )


OPS = (
    _total(
        "sum",
        "The sum over axes. Integers wrap.",
        Example({"axes": "0"}, {"x": [[1, 2], [3, 4]]}, {"out": [4, 6]}),
    ),
    _total(
        "mean",
        "The mean over axes. Integers round down.",
        Example({}, {"x": [1, 2], "grad_out": 1}, {"out": 1.5, "grad_x": [0.5, 0.5]}),
    ),
)
