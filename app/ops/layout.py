"""Ops that keep the values, and change their arrangement or their dtype."""

import math

from app.errors import Code, Problem
from app.ops.checks import axis_of, distinct_axes, fill_with_zeros, wrong_shape
from app.ops.record import Example, Inference, Input, Op, Parameter, Params, Specs, Step
from app.tensors import BOOL, NUMBERS, Array, Shape, TensorSpec, dtype_named, is_float

_ANY = (*NUMBERS, BOOL)
_X = Input("x", "The tensor.", _ANY)


def _give(step: Step, name: str, view: Array) -> None:
    if not step.wants(name):
        return
    if view.flags.c_contiguous:
        step.forward(name, view)
    elif (result := step.result(name)) is not None:
        step.backend.copy(view, result)


def _new_shape(x: Shape, params: Params) -> Shape:
    shape, size = tuple(params["shape"]), math.prod(x)
    known = math.prod(each for each in shape if each != -1)
    if shape.count(-1) > 1:
        fault = "only one size may be -1"
    elif -1 in shape and known == 0:
        fault = "beside a 0, the -1 could stand for any size"
    elif size % known if -1 in shape else size != known:
        fault = f"x has shape {x}, and its {size} elements do not fill that"
    else:
        return tuple(size // known if each == -1 else each for each in shape)
    raise Problem(Code.INVALID_PARAMETER, f"shape is {shape}, but {fault}", "shape")


def _infer_reshape(specs: Specs, params: Params) -> Inference:
    return Inference({"out": TensorSpec(specs["x"].dtype, _new_shape(specs["x"].shape, params))})


def _reshape(step: Step) -> None:
    x = step.inputs["x"]
    shape = _new_shape(x.shape, step.params)
    if x.size == 0:
        # `result` refuses a shape whose other sizes no array can have.
        fill_with_zeros(step.backend, step.result("out"), step.result("grad_x"))
        return
    if step.wants("out"):
        step.forward("out", x.reshape(shape))
    if (grad_out := step.grad_out(shape, x.dtype)) is not None:
        _give(step, "grad_x", grad_out.reshape(x.shape))


def _order(rank: int, params: Params) -> tuple[int, ...]:
    axes = params["axes"]
    if axes is None:
        return tuple(reversed(range(rank)))
    if len(axes) != rank:
        detail = f"axes is {tuple(axes)}, but it must list each of the {rank} axes of x once"
        raise Problem(Code.INVALID_PARAMETER, detail, "axes")
    return distinct_axes(axes, rank, "x")


def _infer_transpose(specs: Specs, params: Params) -> Inference:
    x = specs["x"]
    order = _order(x.rank, params)
    out = TensorSpec(x.dtype, tuple(x.shape[axis] for axis in order))
    return Inference({"out": out}, ("x",) if order[:1] == (0,) else ())


def _transpose(step: Step) -> None:
    x = step.inputs["x"]
    order = _order(x.ndim, step.params)
    if step.wants("out"):
        _give(step, "out", x.transpose(order))
    if (grad_out := step.grad_out(tuple(x.shape[axis] for axis in order), x.dtype)) is not None:
        _give(step, "grad_x", grad_out.transpose([order.index(axis) for axis in range(x.ndim)]))


def _joined(a: Shape, b: Shape, params: Params) -> tuple[int, Shape]:
    for name, shape in (("a", a), ("b", b)):
        if not shape:
            raise wrong_shape(name, shape, "it needs an axis to be joined along")
    axis = axis_of(params["axis"], len(a), "a")
    if len(a) != len(b) or (a[:axis], a[axis + 1 :]) != (b[:axis], b[axis + 1 :]):
        raise wrong_shape("b", b, f"it may differ from a, of shape {a}, only on axis {axis}")
    return axis, (*a[:axis], a[axis] + b[axis], *a[axis + 1 :])


def _infer_concat(specs: Specs, params: Params) -> Inference:
    axis, shape = _joined(specs["a"].shape, specs["b"].shape, params)
    return Inference({"out": TensorSpec(specs["a"].dtype, shape)}, ("a", "b") if axis else ())


def _concat(step: Step) -> None:
    a, b = step.inputs["a"], step.inputs["b"]
    axis, shape = _joined(a.shape, b.shape, step.params)
    out, grad_out = step.result("out"), step.grad_out(shape, a.dtype)
    for name, part in (("a", slice(a.shape[axis])), ("b", slice(a.shape[axis], None))):
        where = (*[slice(None)] * axis, part)
        if out is not None:
            step.backend.copy(step.inputs[name], out[where])
        if grad_out is not None:
            _give(step, f"grad_{name}", grad_out[where])


def _infer_cast(specs: Specs, params: Params) -> Inference:
    return Inference({"out": TensorSpec(dtype_named(params["dtype"]), specs["x"].shape)}, ("x",))


def _cast(step: Step) -> None:
    x, dtype = step.inputs["x"], dtype_named(step.params["dtype"])
    if step.wants("out"):
        step.forward("out", x)
    if not is_float(dtype):
        fill_with_zeros(step.backend, step.result("grad_x"))
    elif (grad_out := step.grad_out(x.shape, dtype)) is not None:
        _give(step, "grad_x", grad_out)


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
            ),
        ),
        infer=_infer_reshape,
        compute=_reshape,
        reads=lambda name, params: (),
        example=Example({"shape": "2,-1"}, {"x": [1, 2, 3, 4]}, {"out": [[1, 2], [3, 4]]}),
    ),
    Op(
        "transpose",
        "Put the axes in another order.",
        inputs=(_X,),
        parameters=(
            Parameter("axes", "The axes of `x`, in their new order. By default, reversed.", "list"),
        ),
        infer=_infer_transpose,
        compute=_transpose,
        reads=lambda name, params: (),
        example=Example({}, {"x": [[1, 2], [3, 4]]}, {"out": [[1, 3], [2, 4]]}),
    ),
    Op(
        "concat",
        "Join two tensors along an axis.",
        inputs=(Input("a", "The first part.", _ANY), Input("b", "The second part.", _ANY)),
        parameters=(Parameter("axis", "The axis to join along.", "integer", 0),),
        infer=_infer_concat,
        compute=_concat,
        reads=lambda name, params: (),
        example=Example({}, {"a": [1, 2], "b": [3]}, {"out": [1, 2, 3]}),
    ),
    Op(
        "cast",
        "Convert to another dtype. To an integer, floats are cut toward 0 and clamped; NaN is 0.",
        inputs=(_X,),
        parameters=(Parameter("dtype", "The new dtype.", "choice", choices=_ANY, required=True),),
        infer=_infer_cast,
        compute=_cast,
        reads=lambda name, params: (),
        example=Example({"dtype": "uint8"}, {"x": [-3, 2.7, 300]}, {"out": [0, 2, 255]}),
    ),
)
