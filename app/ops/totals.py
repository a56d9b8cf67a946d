"""The sum and the mean over axes."""

import math
from functools import partial

from app.kernels.formulas import Formula, Function
from app.ops.checks import distinct_axes
from app.ops.record import Example, Inference, Input, Op, Parameter, Params, Specs, Step
from app.ops.summing import sum_axes
from app.tensors import NUMBERS, Shape, TensorSpec, is_float


def _layout(x: Shape, params: Params) -> tuple[tuple[int, ...], Shape, Shape]:
    """The axes that are summed, and the result's shape: with them as 1, and as it is returned."""
    given, rank = params["axes"], len(x)
    axes = tuple(range(rank)) if given is None else distinct_axes(given, rank, "x")[:rank]
    ones = tuple(1 if axis in axes else size for axis, size in enumerate(x))
    others = tuple(size for axis, size in enumerate(x) if axis not in axes)
    return axes, ones, ones if params["keepdims"] else others


def _infer(specs: Specs, params: Params) -> Inference:
    axes, _, shape = _layout(specs["x"].shape, params)
    return Inference({"out": TensorSpec(specs["x"].dtype, shape)}, () if 0 in axes else ("x",))


def _compute(mean: bool, step: Step) -> None:
    backend, x = step.backend, step.inputs["x"]
    axes, ones, shape = _layout(x.shape, step.params)
    count = math.prod(x.shape[axis] for axis in axes)
    if (out := step.result("out")) is not None:
        sum_axes(backend, x, axes, out, mean)
        if mean and count == 0 and is_float(x.dtype):
            backend.elementwise(Formula(Function.SCALE, math.nan), (out,), out)
    grad_x, grad_out = step.result("grad_x"), step.grad_out(shape, x.dtype)
    if grad_x is not None and grad_out is not None and count:
        share = Formula(Function.SCALE, 1 / count if mean else 1.0)
        backend.elementwise(share, (grad_out.reshape(ones),), grad_x)


def _total(name: str, summary: str, example: Example) -> Op:
    return Op(
        name,
        summary,
        inputs=(Input("x", "The values.", NUMBERS),),
        parameters=(
            Parameter("axes", "The axes to reduce. By default, all.", "list"),
            Parameter("keepdims", "Keep those axes, with size 1.", "boolean", False),
        ),
        infer=_infer,
        compute=partial(_compute, name == "mean"),
        reads=lambda name, params: (),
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
