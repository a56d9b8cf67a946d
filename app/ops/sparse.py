"""Softmax of a sparse tensor, whose unspecified entries count as -inf."""

from functools import partial

from app.errors import Code, Problem
from app.ops import coo
from app.ops.checks import as_int64, axis_of, check_grad_out, converted, wrong_shape
from app.ops.record import (
    GRAD_OUT,
    Example,
    Inference,
    Input,
    Op,
    Params,
    Role,
    Specs,
    Step,
)
from app.ops.softmax import AXIS, DTYPE, INCOMING, MASKED, SAVED_OUT, Form, normalise_axis
from app.tensors import INTEGERS, NUMBERS, Array, DType, TensorSpec, at_least_float32

_PATTERN = "grad_out_indices"


def _infer(form: Form, specs: Specs, params: Params) -> Inference:
    name = "out" if form.saved else "values"
    rank = coo.check_layout(specs, "indices", name)
    axis_of(params["axis"], rank, "the sparse tensor")
    indices, values = specs["indices"], specs[name]
    dtype = form.result_dtype(name, values.dtype, params)
    # Duplicates merge, so the data decides the number of entries.
    out = TensorSpec(dtype, (0, *values.shape[1:]), open_axes=(0,))
    if _PATTERN in specs:
        _check_gradient_pattern(specs, values)
    elif form.saved:
        check_grad_out(specs[GRAD_OUT].shape, values)
    if form.saved:
        return Inference({"grad_values": TensorSpec(dtype, values.shape)})
    out_indices = TensorSpec(indices.dtype, (indices.shape[0], 0), open_axes=(1,))
    return Inference({"out": out, "out_indices": out_indices})


def _check_gradient_pattern(specs: Specs, values: TensorSpec) -> None:
    if GRAD_OUT not in specs:
        detail = f"{_PATTERN} is given, but grad_out, which holds its values, is missing"
        raise Problem(Code.MISSING_TENSOR, detail, GRAD_OUT)
    pattern, sparse_rank = specs[_PATTERN].shape, specs["indices"].shape[0]
    if len(pattern) != 2 or pattern[0] != sparse_rank:
        raise wrong_shape(_PATTERN, pattern, f"it must be ({sparse_rank}, entries), like indices")
    needed = (pattern[1], *values.shape[1:])
    if specs[GRAD_OUT].shape not in ((), needed):
        raise wrong_shape(GRAD_OUT, specs[GRAD_OUT].shape, f"{_PATTERN} needs it to be {needed}")


def _incoming(step: Step, shape: Array, keys: Array, values: Array, dtype: DType) -> Array | None:
    """`grad_out`, with one row for each distinct entry."""
    if _PATTERN not in step.inputs:
        return step.grad_out(values.shape, dtype)
    pattern = coo.coordinates(step.backend, _PATTERN, step.inputs[_PATTERN], shape)
    grad = step.grad_out((pattern.shape[1], *values.shape[1:]), dtype)
    return None if grad is None else coo.realigned(step.backend, keys, pattern, grad)


def _compute(form: Form, step: Step) -> None:
    backend, name = step.backend, "out" if form.saved else "values"
    indices, values, shape = (
        step.inputs["indices"],
        step.inputs[name],
        backend.fetch(step.inputs["shape"]),
    )
    coo.check_sizes(shape, name, values)
    keys = as_int64(backend, indices)
    # Any integers are safe to compare, and the same pass finds the bounds for the check.
    classes = backend.duplicates(keys)
    coo.check_inside(backend, "indices", indices, keys, shape)
    dtype = form.working_dtype(name, values.dtype, step.params)
    values = converted(backend, values if step.saved is None else step.saved, dtype)

    if classes is not None and form.saved:
        raise _repeated_entry(*map(backend.fetch, classes))
    count = keys.shape[1] if classes is None else len(classes.first)
    out_indices = step.result("out_indices", open_size=count)
    if classes is None:
        if out_indices is not None:
            backend.copy(indices, out_indices)
    else:
        if out_indices is not None:
            coo.take_columns(backend, indices, classes.first, out_indices)
        keys = coo.distinct(backend, keys, classes.first)
        # The sum of duplicates need not fit a half type.
        dtype = at_least_float32(dtype)
        values = converted(backend, values, dtype)
        if step.saved is None:
            values = coo.summed_rows(backend, values, classes.inverse, count)

    grad_out = _incoming(step, shape, keys, values, dtype)
    grad_values = grad_entries = step.result("grad_values", dtype)
    if classes is not None and grad_values is not None:
        grad_entries = backend.empty(values.shape, dtype)
    job = form.job(step, values, step.result("out", dtype, count), grad_out, grad_entries)
    if values.size == 0 or (job.out is None and job.grad_x is None):
        return

    axis, sparse_rank = step.params["axis"] % max(len(shape), 1), len(keys)
    if axis < sparse_rank or len(shape) == 0:
        backend.grouped_softmax(job.reshaped((count, -1)), coo.without_row(backend, keys, axis))
    else:
        normalise_axis(backend, job, axis - sparse_rank + 1)
    if classes is not None and grad_values is not None and grad_entries is not None:
        coo.take_rows(backend, grad_entries, classes.inverse, grad_values)


def _repeated_entry(first: Array, inverse: Array) -> Problem:
    entry = int((first[inverse] != range(len(inverse))).argmax())
    return Problem(
        Code.INVALID_VALUE,
        f"indices[:, {entry}] repeats indices[:, {first[inverse[entry]]}], but a saved result "
        "has each entry once: send the forward op's out_indices",
        "indices",
    )


def _op(name: str, summary: str, form: Form, example: Example) -> Op:
    indices = Input("indices", "Coordinates: (sparse dimensions, entries).", INTEGERS, Role.INDEX)
    values = Input("values", "(entries, *dense dimensions). Duplicates are summed.", NUMBERS)
    shape = Input("shape", "The whole shape, as a 1-D tensor.", INTEGERS, Role.INDEX)
    pattern_doc = "Makes `grad_out` a sparse tensor with these coordinates, and 0 elsewhere."
    return Op(
        name,
        summary,
        inputs=(indices, SAVED_OUT, shape, INCOMING) if form.saved else (indices, values, shape),
        extras=(Input(_PATTERN, pattern_doc, INTEGERS, Role.INDEX, required=False),),
        parameters=(AXIS, DTYPE, MASKED),
        infer=partial(_infer, form),
        compute=partial(_compute, form),
        example=example,
        results=("grad_values",) if form.saved else ("out", "out_indices"),
        differentiable=not form.saved,
        reads=lambda name, params: ("out", "indices", "shape"),
    )


_ENTRIES = {"indices": [[0, 0, 1], [0, 2, 1]], "shape": [2, 3]}
_ONE_EACH = {"indices": [[0, 1], [2, 1]], "shape": [2, 3]}

OPS = (
    _op(
        "sparse_softmax",
        "Softmax over the stored entries of a COO tensor.",
        Form(log=False, saved=False),
        Example(
            {"axis": 1},
            {**_ENTRIES, "values": [4, 4, 7]},
            {"out": [0.5, 0.5, 1], "out_indices": _ENTRIES["indices"]},
        ),
    ),
    _op(
        "sparse_log_softmax",
        "Log-softmax over the stored entries of a COO tensor.",
        Form(log=True, saved=False),
        Example(
            {"axis": 1},
            {**_ONE_EACH, "values": [4, 7]},
            {"out": [0, 0], "out_indices": _ONE_EACH["indices"]},
        ),
    ),
    _op(
        "sparse_softmax_backward",
        "The gradient of sparse softmax, from its saved result.",
        Form(log=False, saved=True),
        Example(
            {"axis": 1},
            {**_ENTRIES, "out": [0.5, 0.5, 1], "grad_out": [1, 0, 1]},
            {"grad_values": [0.25, -0.25, 0]},
        ),
    ),
    _op(
        "sparse_log_softmax_backward",
        "The gradient of sparse log-softmax, from its saved result.",
        Form(log=True, saved=True),
        Example(
            {"axis": 1}, {**_ONE_EACH, "out": [0, 0], "grad_out": [1, 2]}, {"grad_values": [0, 0]}
        ),
    ),
)
