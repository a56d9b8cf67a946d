"""Softmax of a sparse tensor, whose unspecified entries count as -inf."""

from functools import partial

from app.errors import Code, Problem
from app.graph.core import Value
from app.graph.indexing import Along, gather, scatter
from app.graph.indices import class_of, firsts
from app.graph.sizes import differ
from app.graph.softmax import Variant, softmax, softmax_gradient
from app.ops import coo
from app.ops.checks import axis_of, stretched_like, wrong_shape
from app.ops.record import GRAD_OUT, Example, Input, Op, Results, Role
from app.ops.softmax import AXIS, DTYPE, INCOMING, MASKED, SAVED_OUT, as_scores, backward_dtypes
from app.tensors import INTEGERS, NUMBERS

_PATTERN = "grad_out_indices"


def _slices(
    log: bool, keys: Value, values: Value, rank: int, axis: int, masked: str
) -> tuple[Value | None, Variant]:
    axis, sparse_rank = axis_of(axis, rank, "the sparse tensor"), rank + 1 - values.rank
    if axis < sparse_rank or rank == 0:
        return keys, Variant(log, masked == "zero", axis)
    return None, Variant(log, masked == "zero", axis - sparse_rank + 1)


def _forward(
    log: bool, indices: Value, values: Value, shape: Value,
    axis: int, dtype: str | None, masked: str,
) -> Results:  # fmt: skip
    rank = coo.check_layout(indices, "values", values, shape)
    axis_of(axis, rank, "the sparse tensor")
    scores = entries = as_scores("values", values, dtype)
    count = coo.count_entries(indices, shape, values)
    all_distinct = count == indices.shape[1]
    if not all_distinct:
        # The sum of duplicates need not fit a half type.
        entries = scatter(scores.widened(), class_of(indices), count)
        indices = gather(indices, firsts(indices, count), Along(axis=1))
    out = softmax(entries, *_slices(log, indices, values, rank, axis, masked))
    return Results({"out": out.narrowed(scores.dtype), "out_indices": indices})


def _realigned(keys: Value, like: Value, shape: Value, pattern: Value, g: Value | None) -> Value:
    """`grad_out`, which has a pattern of its own, with a row for each row of `like`."""
    if g is None:
        detail = f"{_PATTERN} is given, but grad_out, which holds its values, is missing"
        raise Problem(Code.MISSING_TENSOR, detail, GRAD_OUT)
    if pattern.rank != 2 or pattern.shape[0] != keys.shape[0]:
        needed = f"it must be ({keys.shape[0]}, entries), like indices"
        raise wrong_shape(_PATTERN, pattern.shape, needed)
    rows = (pattern.shape[1], *like.shape[1:])
    if g.rank and differ(g.shape, rows):
        raise wrong_shape(GRAD_OUT, g.shape, f"{_PATTERN} needs it to be {rows}")
    g = stretched_like(g, rows, like.dtype)
    return coo.realigned(keys, coo.inside(_PATTERN, pattern, shape), g)


def _align(results: Results, shape: Value, **given: Value) -> Value | None:
    if _PATTERN not in given:
        return None
    keys, out = results.values["out_indices"], results.values["out"]
    return _realigned(keys, out, shape, given[_PATTERN], given.get(GRAD_OUT))


def _backward(
    log: bool, indices: Value, out: Value, shape: Value, grad_out: Value,
    axis: int, dtype: str | None, masked: str, grad_out_indices: Value | None = None,
) -> Results:  # fmt: skip
    rank = coo.check_layout(indices, "out", out, shape)
    working, result = backward_dtypes(out, dtype)
    out, indices = out.astype(working), coo.all_distinct(indices, shape, out)
    indices.graph.effects.append(indices)
    keys, variant = _slices(log, indices, out, rank, axis, masked)
    if grad_out_indices is not None:
        grad_out = _realigned(indices, out, shape, grad_out_indices, grad_out)
    g = stretched_like(grad_out, out.shape, working)
    return Results({"grad_values": softmax_gradient(out, keys, g, variant).astype(result)})


def _op(name: str, summary: str, example: Example) -> Op:
    indices = Input("indices", "Coordinates: (sparse dimensions, entries).", INTEGERS, Role.INDEX)
    values = Input("values", "(entries, *dense dimensions). Duplicates are summed.", NUMBERS)
    shape = Input("shape", "The whole shape, as a 1-D tensor.", INTEGERS, Role.INDEX)
    pattern_doc = "Makes `grad_out` a sparse tensor with these coordinates, and 0 elsewhere."
    saved = name.endswith("_backward")
    return Op(
        name,
        summary,
        inputs=(indices, SAVED_OUT, shape, INCOMING) if saved else (indices, values, shape),
        extras=(Input(_PATTERN, pattern_doc, INTEGERS, Role.INDEX, required=False),),
        parameters=(AXIS, DTYPE, MASKED),
        define=partial(_backward if saved else _forward, "log" in name),
        example=example,
        results=("grad_values",) if saved else ("out", "out_indices"),
        differentiable=not saved,
        align=None if saved else _align,
    )


_ENTRIES = {"indices": [[0, 0, 1], [0, 2, 1]], "shape": [2, 3]}
_ONE_EACH = {"indices": [[0, 1], [2, 1]], "shape": [2, 3]}

OPS = (
    _op(
        "sparse_softmax",
        "Softmax over the stored entries of a COO tensor.",
        Example(
            {"axis": 1},
            {**_ENTRIES, "values": [4, 4, 7]},
            {"out": [0.5, 0.5, 1], "out_indices": _ENTRIES["indices"]},
        ),
    ),
    _op(
        "sparse_log_softmax",
        "Log-softmax over the stored entries of a COO tensor.",
        Example(
            {"axis": 1},
            {**_ONE_EACH, "values": [4, 7]},
            {"out": [0, 0], "out_indices": _ONE_EACH["indices"]},
        ),
    ),
    _op(
        "sparse_softmax_backward",
        "The gradient of sparse softmax, from its saved result.",
        Example(
            {"axis": 1},
            {**_ENTRIES, "out": [0.5, 0.5, 1], "grad_out": [1, 0, 1]},
            {"grad_values": [0.25, -0.25, 0]},
        ),
    ),
    _op(
        "sparse_log_softmax_backward",
        "The gradient of sparse log-softmax, from its saved result.",
        Example(
            {"axis": 1}, {**_ONE_EACH, "out": [0, 0], "grad_out": [1, 2]}, {"grad_values": [0, 0]}
        ),
    ),
)
