"""Dense softmax and log-softmax, their backward ops, and what all softmax ops share."""

import math
from functools import partial
from typing import NamedTuple

from app.errors import Code, Problem
from app.kernels.interface import Backend, Softmax
from app.ops.checks import axis_of, check_grad_out, converted
from app.ops.record import (
    GRAD_OUT,
    Example,
    Inference,
    Input,
    Op,
    Parameter,
    Params,
    Role,
    Specs,
    Step,
)
from app.tensors import (
    FLOAT32,
    FLOATS,
    NUMBERS,
    Array,
    DType,
    Shape,
    TensorSpec,
    dtype_named,
    is_float,
    name_of,
)

AXIS = Parameter("axis", "The axis to normalise along.", "integer", -1)
DTYPE = Parameter(
    "dtype",
    "The result's type. The input is converted first; integers need this.",
    "choice",
    choices=FLOATS,
)
MASKED = Parameter(
    "masked",
    "What a slice that is all `-inf` gives: NaN, or 0 (`-inf` for the log forms) with gradient 0.",
    "choice",
    "nan",
    choices=("nan", "zero"),
)
SAVED_OUT = Input("out", "The result of the forward op.", FLOATS)
INCOMING = Input(
    GRAD_OUT, "The gradient with respect to `out`, or one number.", NUMBERS, Role.COTANGENT
)


class Form(NamedTuple):
    """Which of the four functions an op is."""

    log: bool
    saved: bool

    def result_dtype(self, name: str, given: DType, params: Params) -> DType:
        if params["dtype"] is not None:
            return dtype_named(params["dtype"])
        if not is_float(given):
            detail = f"{name} is {name_of(given)}, but softmax needs floats: add dtype=float32"
            raise Problem(Code.INVALID_DTYPE, detail, name)
        return given

    def working_dtype(self, name: str, given: DType, params: Params) -> DType:
        """A backward op never narrows the saved result before it is used."""
        result = self.result_dtype(name, given, params)
        if not self.saved or result == given:
            return result
        return max(FLOAT32, given, result, key=lambda dtype: dtype.itemsize)

    def job(
        self, step: Step, x: Array, out: Array | None, grad_out: Array | None, grad_x: Array | None
    ) -> Softmax:
        zero_masked = step.params["masked"] == "zero"
        saved = self.saved or step.saved is not None
        return Softmax(x, out, grad_out, grad_x, self.log, zero_masked, saved)

    def job_on(self, step: Step, name: str) -> Softmax:
        """The job for a dense input, whose results have its shape."""
        given = step.inputs[name]
        dtype = self.working_dtype(name, given.dtype, step.params)
        x = converted(step.backend, given if step.saved is None else step.saved, dtype)
        out, grad_x = step.result("out", dtype), step.result("grad_x", dtype)
        return self.job(step, x, out, step.grad_out(x.shape, dtype), grad_x)


def normalise_axis(backend: Backend, job: Softmax, axis: int) -> None:
    if job.x.size:
        shape: Shape = job.x.shape or (1,)
        outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        backend.softmax(job.reshaped((outer, shape[axis], inner)))


def _infer(form: Form, specs: Specs, params: Params) -> Inference:
    name, result = ("out", "grad_x") if form.saved else ("x", "out")
    given = specs[name]
    axis_of(params["axis"], given.rank, name)
    if form.saved:
        check_grad_out(specs[GRAD_OUT].shape, given)
    spec = TensorSpec(form.result_dtype(name, given.dtype, params), given.shape)
    return Inference({result: spec}, rows_of_out=("x",))


def _compute(form: Form, step: Step) -> None:
    job = form.job_on(step, "out" if form.saved else "x")
    normalise_axis(step.backend, job, step.params["axis"] % max(job.x.ndim, 1))


def _op(name: str, summary: str, form: Form, example: Example) -> Op:
    x = Input("x", "The scores. `-inf` is a mask.", NUMBERS)
    return Op(
        name,
        summary,
        inputs=(SAVED_OUT, INCOMING) if form.saved else (x,),
        parameters=(AXIS, DTYPE, MASKED),
        infer=partial(_infer, form),
        compute=partial(_compute, form),
        example=example,
        results=("grad_x",) if form.saved else ("out",),
        differentiable=not form.saved,
        reads=lambda name, params: ("out",),
    )


OPS = (
    _op(
        "softmax",
        "exp(x) over its sum along an axis.",
        Form(log=False, saved=False),
        Example(
            {"axis": -1},
            {"x": [[0, 0], [1, "-Infinity"]], "grad_out": [[1, 0], [1, 0]]},
            {"out": [[0.5, 0.5], [1, 0]], "grad_x": [[0.25, -0.25], [0, 0]]},
        ),
    ),
    _op(
        "log_softmax",
        "The logarithm of softmax, never clipped and accurate near 0.",
        Form(log=True, saved=False),
        Example({}, {"x": [0, -25]}, {"out": [-1.3887943864867583e-11, -25.000000000013888]}),
    ),
    _op(
        "softmax_backward",
        "The gradient of softmax, from its saved result.",
        Form(log=False, saved=True),
        Example({}, {"out": [0.25, 0.75], "grad_out": [1, 0]}, {"grad_x": [0.1875, -0.1875]}),
    ),
    _op(
        "log_softmax_backward",
        "The gradient of log-softmax, from its saved result.",
        Form(log=True, saved=True),
        Example({}, {"out": [0, "-Infinity"], "grad_out": [1, 2]}, {"grad_x": [-2, 2]}),
    ),
)
