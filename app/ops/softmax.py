"""Dense softmax and log-softmax, their backward ops, and what all softmax ops share."""

from functools import partial

from app.errors import Code, Problem
from app.graph.core import Value
from app.graph.softmax import Variant, softmax, softmax_gradient
from app.ops.checks import axis_of, stretched_like
from app.ops.record import GRAD_OUT, Example, Input, Op, Parameter, Results, Role, with_rows
from app.tensors import FLOAT32, FLOATS, NUMBERS, DType, dtype_named, is_float, name_of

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


def as_scores(name: str, x: Value, dtype: str | None) -> Value:
    if dtype is None and not is_float(x.dtype):
        detail = f"{name} is {name_of(x.dtype)}, but softmax needs floats: add dtype=float32"
        raise Problem(Code.INVALID_DTYPE, detail, name)
    return x if dtype is None else x.astype(dtype_named(dtype))


def backward_dtypes(out: Value, dtype: str | None) -> tuple[DType, DType]:
    """The one to work in, which never narrows the saved result, and that of the gradient."""
    result = out.dtype if dtype is None else dtype_named(dtype)
    widest = max(FLOAT32, out.dtype, result, key=lambda each: each.itemsize)
    return result if result == out.dtype else widest, result


def _forward(log: bool, x: Value, axis: int, dtype: str | None, masked: str) -> Results:
    variant = Variant(log, masked == "zero", axis_of(axis, x.rank, "x"))
    return with_rows(softmax(as_scores("x", x, dtype), None, variant), "x")


def _backward(
    log: bool, out: Value, grad_out: Value, axis: int, dtype: str | None, masked: str
) -> Results:
    variant = Variant(log, masked == "zero", axis_of(axis, out.rank, "out"))
    working, result = backward_dtypes(out, dtype)
    g = stretched_like(grad_out, out.shape, working)
    grad_x = softmax_gradient(out.astype(working), None, g, variant)
    return Results({"grad_x": grad_x.astype(result)}, ("x",))


def _op(name: str, summary: str, example: Example) -> Op:
    x, saved = Input("x", "The scores. `-inf` is a mask.", NUMBERS), name.endswith("_backward")
    return Op(
        name,
        summary,
        inputs=(SAVED_OUT, INCOMING) if saved else (x,),
        parameters=(AXIS, DTYPE, MASKED),
        define=partial(_backward if saved else _forward, "log" in name),
        example=example,
        results=("grad_x",) if saved else ("out",),
        differentiable=not saved,
    )


OPS = (
    _op(
        "softmax",
        "exp(x) over its sum along an axis.",
        Example(
            {"axis": -1},
            {"x": [[0, 0], [1, "-Infinity"]], "grad_out": [[1, 0], [1, 0]]},
            {"out": [[0.5, 0.5], [1, 0]], "grad_x": [[0.25, -0.25], [0, 0]]},
        ),
    ),
    _op(
        "log_softmax",
        "The logarithm of softmax, never clipped and accurate near 0.",
        Example({}, {"x": [0, -25]}, {"out": [-1.3887943864867583e-11, -25.000000000013888]}),
    ),
    _op(
        "softmax_backward",
        "The gradient of softmax, from its saved result.",
        Example({}, {"out": [0.25, 0.75], "grad_out": [1, 0]}, {"grad_x": [0.1875, -0.1875]}),
    ),
    _op(
        "log_softmax_backward",
        "The gradient of log-softmax, from its saved result.",
        Example({}, {"out": [0, "-Infinity"], "grad_out": [1, 2]}, {"grad_x": [-2, 2]}),
    ),
)
