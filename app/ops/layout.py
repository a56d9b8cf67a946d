"""Ops that keep the values, and change their arrangement or their dtype."""

from app.errors import Code, Problem
from app.graph.core import Value, stop_gradient
from app.graph.layout import concat, resized, transpose
from app.graph.sizes import Dims, count_of, differ
from app.ops.checks import axis_of, distinct_axes, wrong_shape
from app.ops.record import Example, Input, Op, Parameter, Results, with_rows
from app.tensors import BOOL, NUMBERS, dtype_named

_ANY = (*NUMBERS, BOOL)
_X = Input("x", "The tensor.", _ANY)


def _reshape(x: Value, shape: Dims) -> Value:
    rests = [each == -1 for each in shape]
    size = count_of(x.shape)
    known = count_of(each for each, rest in zip(shape, rests, strict=True) if not rest)
    if sum(rests) > 1:
        fault = "only one size may be -1"
    elif any(rests) and known == 0:
        fault = "beside a 0, the -1 could stand for any size"
    elif size % known != 0 if any(rests) else size != known:
        fault = f"x has shape {x.shape}, and its {size} elements do not fill that"
    else:
        return x.reshape(resized(shape, rests.index(True), size // known) if any(rests) else shape)
    raise Problem(Code.INVALID_PARAMETER, f"shape is {shape}, but {fault}", "shape")


def _transpose(x: Value, axes: tuple[int, ...] | None) -> Results:
    if axes is not None and len(axes) != x.rank:
        detail = f"axes is {axes}, but it must list each of the {x.rank} axes of x once"
        raise Problem(Code.INVALID_PARAMETER, detail, "axes")
    order = tuple(reversed(range(x.rank))) if axes is None else distinct_axes(axes, x.rank, "x")
    return with_rows(transpose(x, order), *["x"] * (order[:1] == (0,)))


def _concat(a: Value, b: Value, axis: int) -> Results:
    for name, part in (("a", a), ("b", b)):
        if not part.rank:
            raise wrong_shape(name, (), "it needs an axis to be joined along")
    axis = axis_of(axis, a.rank, "a")
    if a.rank != b.rank or differ(resized(a.shape, axis, 0), resized(b.shape, axis, 0)):
        raise wrong_shape(
            "b", b.shape, f"it may differ from a, of shape {a.shape}, only on axis {axis}"
        )
    return with_rows(concat((a, b), axis), *("a", "b") if axis else ())


OPS = (
    Op(
        "reshape",
        "The same elements, in row-major order, in another shape.",
        inputs=(_X,),
        parameters=(
            Parameter(
                "shape",
                "The new sizes. One may be -1: the rest.",
                "list",
                minimum=-1,
                required=True,
                is_size=True,
            ),
        ),
        define=_reshape,
        example=Example({"shape": "2,-1"}, {"x": [1, 2, 3, 4]}, {"out": [[1, 2], [3, 4]]}),
    ),
    Op(
        "transpose",
        "Put the axes in another order.",
        inputs=(_X,),
        parameters=(
            Parameter("axes", "The axes of `x`, in their new order. By default, reversed.", "list"),
        ),
        define=_transpose,
        example=Example({}, {"x": [[1, 2], [3, 4]]}, {"out": [[1, 3], [2, 4]]}),
    ),
    Op(
        "concat",
        "Join two tensors along an axis.",
        inputs=(Input("a", "The first part.", _ANY), Input("b", "The second part.", _ANY)),
        parameters=(Parameter("axis", "The axis to join along.", "integer", 0),),
        define=_concat,
        example=Example({}, {"a": [1, 2], "b": [3]}, {"out": [1, 2, 3]}),
    ),
    Op(
        "cast",
        "Convert to another dtype. To an integer, floats are cut toward 0 and clamped; NaN is 0.",
        inputs=(_X,),
        parameters=(Parameter("dtype", "The new dtype.", "choice", choices=_ANY, required=True),),
        define=lambda x, dtype: with_rows(x.astype(dtype_named(dtype)), "x"),
        example=Example({"dtype": "uint8"}, {"x": [-3, 2.7, 300]}, {"out": [0, 2, 255]}),
    ),
    Op(
        "stop_gradient",
        "The same values, through which no derivative passes.",
        inputs=(_X,),
        parameters=(),
        define=lambda x: with_rows(stop_gradient(x), "x"),
        example=Example({}, {"x": [1, 2], "grad_out": 1}, {"out": [1, 2], "grad_x": [0, 0]}),
    ),
)
