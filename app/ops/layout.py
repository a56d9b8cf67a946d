"""Ops that keep the values, and change their arrangement or their dtype."""

from collections.abc import Mapping

from app.errors import Code, Problem
from app.graph.core import Value, stop_gradient
from app.graph.layout import concat, resized, take_slice, transpose
from app.graph.sizes import Dim, Dims, count_of, differ, greatest, least, stretches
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


def _concat(axis: int, **parts: Value) -> Results:
    if "x.0" in parts and (name := next(iter(parts))) != "x.0":
        detail = f"{name} and x.0 are both given, but concat takes a and b, or x.0, x.1 and so on"
        raise Problem(Code.UNKNOWN_TENSOR, detail, name)
    for name in () if "x.0" in parts else ("a", "b"):
        if name not in parts:
            detail = f"{name} is missing: concat needs a and b, or x.0, x.1 and so on"
            raise Problem(Code.MISSING_TENSOR, detail, name)
    for name, part in parts.items():
        if not part.rank:
            raise wrong_shape(name, (), "it needs an axis to be joined along")
    leader, first = next(iter(parts.items()))
    axis = axis_of(axis, first.rank, leader)
    for name, part in parts.items():
        if part.rank != first.rank or differ(*(resized(x.shape, axis, 0) for x in (first, part))):
            needed = f"it may differ from {leader}, of shape {first.shape}, only on axis {axis}"
            raise wrong_shape(name, part.shape, needed)
    return _joined(parts, axis)


def _joined(parts: Mapping[str, Value], axis: int) -> Results:
    return with_rows(concat([*parts.values()], axis), *parts if axis else ())


def _stack(axis: int, **parts: Value) -> Results:
    shape = parts["x.0"].shape
    axis = axis_of(axis, len(shape) + 1, "the result")
    for name, part in parts.items():
        if differ(part.shape, shape):
            raise wrong_shape(name, part.shape, f"it must have that of x.0, {shape}")
    # Beside a half type, a single number has come as float32.
    dtype = min((part.dtype for part in parts.values()), key=lambda each: each.itemsize)
    shape = (*shape[:axis], 1, *shape[axis:])
    return _joined({name: x.narrowed(dtype).reshape(shape) for name, x in parts.items()}, axis)


def sliced(x: Value, axis: int, start: Dim | None, stop: Dim | None, step: int) -> Results:
    if not x.rank:
        raise wrong_shape("x", (), "it needs an axis to be sliced along")
    if step == 0:
        raise Problem(Code.INVALID_PARAMETER, "step is 0, but a slice must move", "step")
    axis = axis_of(axis, x.rank, "x")
    size = x.shape[axis]
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def place(given: Dim | None, default: Dim) -> Dim:
        if given is None:
            return default
        return greatest(given + size, low) if given < 0 else least(given, high)

    first, end = place(start, low if step > 0 else high), place(stop, high if step > 0 else low)
    span = greatest(end - first if step > 0 else first - end, 0)
    out = take_slice(x, axis, first, (span + (abs(step) - 1)) // abs(step), step)
    return with_rows(out, *["x"] * (axis > 0))


def _broadcast_to(x: Value, shape: Dims) -> Value:
    if x.rank > len(shape) or not all(map(stretches, reversed(x.shape), reversed(shape))):
        detail = f"shape is {shape}, but x, of shape {x.shape}, does not broadcast to that"
        raise Problem(Code.INVALID_PARAMETER, detail, "shape")
    return x.broadcast_to(shape)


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
        "Join tensors along an axis: `a` and `b`, or any number as `x.0`, `x.1` and so on.",
        inputs=(
            Input("a", "The first of two parts.", _ANY, required=False),
            Input("b", "The second of two parts.", _ANY, required=False),
        ),
        numbered=Input("x", "One of any number of parts, numbered from 0.", _ANY, required=False),
        parameters=(Parameter("axis", "The axis to join along.", "integer", 0),),
        define=_concat,
        example=Example({}, {"a": [1, 2], "b": [3]}, {"out": [1, 2, 3]}),
    ),
    Op(
        "stack",
        "Join tensors of one shape, `x.0`, `x.1` and so on, along a new axis.",
        inputs=(),
        numbered=Input("x", "One of any number of parts, numbered from 0.", _ANY),
        parameters=(Parameter("axis", "The place of the new axis in the result.", "integer", 0),),
        define=_stack,
        example=Example({"axis": 1}, {"x.0": [1, 2], "x.1": [3, 4]}, {"out": [[1, 3], [2, 4]]}),
    ),
    Op(
        "slice",
        "`x[start:stop:step]` along an axis, as in Python.",
        inputs=(_X,),
        parameters=(
            Parameter("axis", "The axis to cut.", "integer", 0),
            Parameter("start", "The first place. Below 0, from the end.", "integer", is_size=True),
            Parameter("stop", "The place to stop before.", "integer", is_size=True),
            Parameter("step", "The distance between places. Below 0, backwards.", "integer", 1),
        ),
        define=sliced,
        example=Example({"start": 1, "step": 2}, {"x": [1, 2, 3, 4]}, {"out": [2, 4]}),
    ),
    Op(
        "broadcast_to",
        "Repeat along new first axes and along axes of size 1.",
        inputs=(_X,),
        parameters=(
            Parameter("shape", "The new shape.", "list", minimum=0, required=True, is_size=True),
        ),
        define=_broadcast_to,
        example=Example(
            {"shape": "2,2"},
            {"x": [1, 2], "grad_out": 1},
            {"out": [[1, 2], [1, 2]], "grad_x": [2, 2]},
        ),
    ),
    Op(
        "cast",
        "Convert to another dtype. To an integer, floats are cut toward 0 and clamped; NaN is 0.",
        inputs=(_X,),
        parameters=(Parameter("dtype", "The new dtype.", "choice", choices=_ANY, required=True),),
        define=lambda x, dtype: with_rows(x.widened().astype(dtype_named(dtype)), "x"),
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
