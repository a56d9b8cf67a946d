"""Gather and take. Their gradient is a scatter sum."""

import math

from app.kernels.interface import Scatter, reshaped
from app.ops import addressing
from app.ops.addressing import Addressing
from app.ops.checks import axis_of, fill_with_zeros
from app.ops.record import Example, Inference, Input, Op, Parameter, Params, Role, Specs, Step
from app.tensors import BOOL, INTEGERS, NUMBERS, Shape, TensorSpec

AXIS = Parameter("axis", "The axis of `x` that the index runs along.", "integer", 0)
BROADCAST = Parameter(
    "broadcast", "Stretch dimensions of size 1, as `numpy.take_along_axis`.", "boolean", False
)
INDEX = Input(
    "index",
    "With the rank of `x`, element by element; 1-D, whole slices. Values in [-n, 0) wrap.",
    INTEGERS,
    Role.INDEX,
)
_SOURCE = Input("x", "The tensor to pick from.", (*NUMBERS, BOOL))


def _gather_layout(x: Shape, index: Shape, params: Params) -> tuple[Addressing, Shape]:
    where = addressing.of_index(x, index, params["axis"], params["broadcast"])
    return where, where.picked if index else ()


def _take_layout(x: Shape, index: Shape, params: Params) -> tuple[Addressing, Shape]:
    axis = axis_of(params["axis"], len(x), "x")
    return addressing.of_slices(x, axis, math.prod(index)), (*x[:axis], *index, *x[axis + 1 :])


def _inference(x: TensorSpec, where: Addressing, shape: Shape) -> Inference:
    keeps_rows = where.by_slices and where.axis > 0
    return Inference({"out": TensorSpec(x.dtype, shape)}, ("x",) if keeps_rows else ())


def _infer_gather(specs: Specs, params: Params) -> Inference:
    return _inference(specs["x"], *_gather_layout(specs["x"].shape, specs["index"].shape, params))


def _infer_take(specs: Specs, params: Params) -> Inference:
    return _inference(specs["x"], *_take_layout(specs["x"].shape, specs["index"].shape, params))


def _pick(step: Step, where: Addressing, shape: Shape, ignore: int | None) -> None:
    backend, x = step.backend, step.inputs["x"]
    out, grad_x, grad_out = step.result("out"), step.result("grad_x"), step.grad_out(shape, x.dtype)
    padded = ignore is not None
    with addressing.kernel_form(backend, where, step.inputs["index"], ignore) as form:
        if form is None or x.size == 0:
            fill_with_zeros(backend, out, grad_x)
            return
        if out is not None:
            backend.gather(x.reshape(form.x), form.index, out.reshape(form.picked), padded)
        if grad_out is not None:
            src, total = grad_out.reshape(form.picked), reshaped(grad_x, form.x)
            backend.scatter(Scatter("sum", form.x[1], form.index, src, total, padded=padded))


def _gather(step: Step) -> None:
    layout = _gather_layout(step.inputs["x"].shape, step.inputs["index"].shape, step.params)
    _pick(step, *layout, step.params["ignore_index"])


def _take(step: Step) -> None:
    _pick(
        step, *_take_layout(step.inputs["x"].shape, step.inputs["index"].shape, step.params), None
    )


OPS = (
    Op(
        "gather",
        "Pick elements or whole slices along an axis.",
        inputs=(_SOURCE, INDEX),
        parameters=(
            AXIS,
            BROADCAST,
            Parameter("ignore_index", "An index that gives the value and gradient 0.", "integer"),
        ),
        infer=_infer_gather,
        compute=_gather,
        reads=lambda name, params: ("index",),
        example=Example(
            {"axis": 0},
            {"x": [10, 20, 30], "index": [-1, 0, -1], "grad_out": [1, 2, 4]},
            {"out": [30, 10, 30], "grad_x": [2, 0, 5]},
        ),
    ),
    Op(
        "take",
        "Pick slices with an index of any rank, as `numpy.take`: an embedding look-up.",
        inputs=(_SOURCE, Input("index", "Any rank. Values in [-n, 0) wrap.", INTEGERS, Role.INDEX)),
        parameters=(AXIS,),
        infer=_infer_take,
        compute=_take,
        reads=lambda name, params: ("index",),
        example=Example(
            {"axis": 0},
            {"x": [[1, 2], [3, 4]], "index": [[1], [0]]},
            {"out": [[[3, 4]], [[1, 2]]]},
        ),
    ),
)
