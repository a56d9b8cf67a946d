"""Scatter, with six reductions."""

from app.kernels.interface import Scatter, reshaped
from app.ops import addressing
from app.ops.addressing import Addressing
from app.ops.checks import converted, fill_with_zeros, wrong_shape
from app.ops.gather import AXIS, BROADCAST, INDEX
from app.ops.record import GRAD_OUT, Example, Inference, Input, Op, Parameter, Params, Specs, Step
from app.ops.summing import sum_stretched_axes
from app.tensors import NUMBERS, Shape, TensorSpec, at_least_float32

REDUCE_ALIASES = (("add", "sum"), ("amax", "max"), ("amin", "min"))


def _layout(x: Shape, index: Shape, src: Shape, params: Params) -> Addressing:
    where = addressing.of_index(x, index, params["axis"], params["broadcast"])
    picked = where.picked
    sizes = list(zip(reversed(src), reversed(picked), strict=False))
    if not src:
        return where
    if params["broadcast"]:
        if len(src) > len(picked) or any(size not in (1, needed) for size, needed in sizes):
            raise wrong_shape("src", src, f"it must broadcast to {picked}")
    elif where.by_slices:
        if src != picked:
            raise wrong_shape("src", src, f"a slice of x for each index makes {picked}")
    elif len(src) != len(picked) or any(size < needed for size, needed in sizes):
        needed = f"it must have the rank of index, of shape {index}, and be nowhere smaller"
        raise wrong_shape("src", src, needed)
    return where


def _infer(specs: Specs, params: Params) -> Inference:
    x = specs["x"]
    where = _layout(x.shape, specs["index"].shape, specs["src"].shape, params)
    src_keeps_rows = where.by_slices and where.axis > 0 and not params["broadcast"]
    return Inference(
        {"out": TensorSpec(x.dtype, x.shape)}, ("x", "src") if src_keeps_rows else ("x",)
    )


def _compute(step: Step) -> None:
    backend, params = step.backend, step.params
    x, index, src = step.inputs["x"], step.inputs["index"], step.inputs["src"]
    where = _layout(x.shape, index.shape, src.shape, params)
    stretched = src.shape != where.picked and (params["broadcast"] or src.ndim == 0)
    used = ... if stretched else tuple(slice(size) for size in where.picked)

    # The gradient of a stretched value is a sum, whose terms a half type would round away.
    dtype = at_least_float32(x.dtype) if stretched and GRAD_OUT in step.inputs else x.dtype
    x = converted(backend, x, dtype)
    out, grad_x = step.result("out", dtype), step.result("grad_x", dtype)
    grad_src = grad_used = step.result("grad_src", dtype)
    grad_out = step.grad_out(x.shape, dtype)
    with addressing.kernel_form(backend, where, index) as form:
        if form is None:
            for source, result in ((x, out), (grad_out, grad_x)):
                if source is not None and result is not None:
                    backend.copy(source, result)
            fill_with_zeros(backend, grad_src)
            return
        if grad_src is not None and src.shape != where.picked:
            grad_used = backend.empty(where.picked, x.dtype)
        backend.scatter(
            Scatter(
                params["reduce"],
                form.x[1],
                form.index,
                converted(backend, src[used], x.dtype, where.picked).reshape(form.picked),
                out=reshaped(out, form.x),
                base=x.reshape(form.x),
                grad_out=reshaped(grad_out, form.x),
                grad_base=reshaped(grad_x, form.x),
                grad_src=reshaped(grad_used, form.picked),
                include_self=params["include_self"],
            )
        )

    if grad_src is None or grad_used is None or grad_used is grad_src:
        return
    if stretched:
        sum_stretched_axes(backend, grad_used, grad_src)
    else:
        fill_with_zeros(backend, grad_src)
        backend.copy(grad_used, grad_src[used])


OPS = (
    Op(
        "scatter",
        "Write or reduce `src` into a copy of `x`, at elements or whole slices along an axis.",
        inputs=(
            Input("x", "The tensor to start from.", NUMBERS, leads=True),
            INDEX,
            Input("src", "The values to write, or one number.", NUMBERS),
        ),
        parameters=(
            AXIS,
            Parameter(
                "reduce",
                "How values that reach one position combine. With `assign` the last one wins.",
                "choice",
                "assign",
                choices=("assign", "sum", "mean", "prod", "max", "min"),
                aliases=(*REDUCE_ALIASES, ("mul", "prod"), ("multiply", "prod")),
            ),
            Parameter(
                "include_self",
                "Whether `x` takes part at a position that is written to.",
                "boolean",
                True,
            ),
            BROADCAST,
        ),
        infer=_infer,
        compute=_compute,
        example=Example(
            {"reduce": "max"},
            {"x": [0, 5], "index": [0, 0, 1], "src": [3, 3, 1], "grad_out": 1},
            {"out": [3, 5], "grad_x": [0, 1], "grad_src": [0.5, 0.5, 0]},
        ),
    ),
)
