"""Ops over the rows that share a segment: pooling, softmax, the greatest rows, and products."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from app.errors import Code, Problem
from app.graph.core import Value
from app.graph.indexing import Along, Reducer, gather
from app.graph.segments import (
    IDS,
    OFFSETS,
    Segments,
    by_ids,
    by_rank,
    first_extreme,
    ids_from,
    segment_matmul,
    top_rows,
)
from app.graph.sizes import Dim, differ
from app.graph.softmax import Variant, softmax
from app.ops import pooling
from app.ops.checks import wrong_shape
from app.ops.record import Example, Input, Op, Parameter, Results, Role, Setting, with_rows
from app.ops.scatter import REDUCE_ALIASES
from app.ops.softmax import DTYPE, MASKED, as_scores
from app.tensors import FLOATS, INTEGERS, LABELS, NUMBERS, is_float, name_of


def _ids_of(x: Value, ids: Value | None, offsets: Value | None, ignore: int | None) -> Value:
    """Checks what can be told of either without the data."""
    if x.rank == 0:
        raise wrong_shape("x", x.shape, "it needs a first axis, whose rows the ids label")
    if offsets is not None:
        if ids is not None:
            detail = f"{IDS} and {OFFSETS} are both given, but each says all: send one"
            raise Problem(Code.DUPLICATE_TENSOR, detail, OFFSETS)
        if offsets.rank != 1 or offsets.shape[0] == 0:
            needed = "it must list where each segment starts, and then where the last one ends"
            raise wrong_shape(OFFSETS, offsets.shape, needed)
        if ignore is not None:
            raise _refusal("ignore_index", f"names an id, so it cannot go with {OFFSETS}")
        return ids_from(offsets, x.shape[0])
    assert ids is not None
    if differ(ids.shape, x.shape[:1]):
        raise wrong_shape(IDS, ids.shape, f"x has {x.shape[0]} rows: it must be {x.shape[:1]}")
    if ignore is not None and not _are_integers(ids):
        raise _refusal("ignore_index", f"is an integer, but {IDS} holds {name_of(ids.dtype)}s")
    return ids


def _are_integers(ids: Value) -> bool:
    return name_of(ids.dtype) in INTEGERS


def _refusal(parameter: str, reason: str) -> Problem:
    return Problem(Code.INVALID_PARAMETER, f"{parameter} {reason}", parameter)


def _pooled(
    pool: Callable[..., Value | dict[str, Value]], x: Value, num_segments: Dim | None,
    compact: bool, ignore_index: int | None,
    segment_ids: Value | None = None, offsets: Value | None = None, **params: Any,
) -> Results:  # fmt: skip
    """For the ops that give a row for each segment."""
    ids, described = _ids_of(x, segment_ids, offsets, ignore_index), {}
    if compact:
        if num_segments is not None:
            reason = "cannot go with compact=true, which gives a row to each id that occurs"
            raise _refusal("num_segments", reason)
        segments, described["out_ids"], described["out_counts"] = by_rank(ids, ignore_index)
    elif offsets is not None:
        segments = by_ids(ids, offsets.shape[0] - 1)
        if num_segments is not None and num_segments != segments.count:
            reason = f"is {num_segments}, but {OFFSETS} describes {segments.count} segments"
            raise _refusal("num_segments", reason)
    elif _are_integers(ids):
        segments = by_ids(ids, num_segments, ignore_index)
    else:
        detail = f"{IDS} holds {name_of(ids.dtype)}s, which need compact=true"
        raise Problem(Code.INVALID_DTYPE, detail, IDS)
    made = pool(x, segments, **params)
    results = (made if isinstance(made, dict) else {"out": made}) | described
    return Results(results, rows_of_out=tuple(results))


def _reduce(x: Value, segments: Segments, reduce: Any, ties: str, correction: Setting) -> Value:
    if reduce in ("max", "min") and ties == "first":
        return first_extreme(x, segments, reduce == "min")
    if reduce in ("var", "std", "logsumexp") and not is_float(x.dtype):
        detail = f"x is {name_of(x.dtype)}, but reduce={reduce} needs floats: cast it first"
        raise Problem(Code.INVALID_DTYPE, detail, "x")
    if reduce in ("var", "std"):
        out = pooling.dispersion(segments.filled(x, 0), segments, reduce, correction)
    elif reduce == "logsumexp":
        out = pooling.logsumexp(segments.filled(x, 0), segments)
    elif reduce == "prod":
        out = pooling.product(segments.filled(x, 1), segments)
    else:
        out = segments.reduced(x, Reducer(reduce, split_ties=ties != "all"))
    return segments.without_padding(out).narrowed(x.dtype)


def _or_minus_one(rows: Value, x: Value) -> Value:
    return rows.equals(x.shape[0]).select(-1, rows)


def _extreme_rows(smallest: bool, x: Value, segments: Segments) -> Value:
    rows = top_rows(x, segments, 1, smallest).reshape((segments.count, *x.shape[1:]))
    return _or_minus_one(rows, x)


def _topk(x: Value, segments: Segments, k: Dim) -> dict[str, Value]:
    if x.rank != 1:
        raise wrong_shape("x", x.shape, "it must be 1-D: one score for each row")
    rows = top_rows(x, segments, k).reshape((segments.count, k))
    values = gather(x, rows, Along(padded=True)).reshape(rows.shape).widened()
    lowest = -math.inf if is_float(x.dtype) else np.iinfo(x.dtype).min
    out = rows.equals(x.shape[0]).select(lowest, values).narrowed(x.dtype)
    return {"out": out, "out_index": _or_minus_one(rows, x)}


def _softmax(
    log: bool, x: Value, dtype: str | None, masked: str, ignore_index: int | None,
    segment_ids: Value | None = None, offsets: Value | None = None,
) -> Results:  # fmt: skip
    ids = _ids_of(x, segment_ids, offsets, ignore_index)
    scores, variant = as_scores("x", x, dtype), Variant(log, masked == "zero", axis=None)
    if ignore_index is None and _are_integers(ids):
        return with_rows(softmax(scores, ids, variant), "x")
    segments, _, _ = by_rank(ids, ignore_index)
    out = softmax(segments.filled(scores, 0), segments.ids, variant)
    return with_rows(segments.filled(out, -math.inf if log else 0), "x")


def _matmul(
    x: Value, weight: Value, ignore_index: int | None,
    segment_ids: Value | None = None, offsets: Value | None = None,
) -> Results:  # fmt: skip
    if x.rank != 2:
        raise wrong_shape("x", x.shape, "it must be a matrix: (rows, features)")
    if weight.rank != 3 or differ(weight.shape[1:2], x.shape[1:]):
        needed = f"x, of shape {x.shape}, needs it to be (segments, {x.shape[1]}, outputs)"
        raise wrong_shape("weight", weight.shape, needed)
    ids, count = _ids_of(x, segment_ids, offsets, ignore_index), weight.shape[0]
    if offsets is None:
        segments = by_ids(ids, count, ignore_index, "the number of matrices in weight is")
    elif differ(offsets.shape, (count + 1,)):
        needed = f"weight has {count} matrices: it must be {(count + 1,)}"
        raise wrong_shape(OFFSETS, offsets.shape, needed)
    else:
        segments = Segments(ids, count)
    out = segment_matmul(x.widened(), weight.widened(), segments)
    return with_rows(out.narrowed(x.dtype), "x")


def _ids(doc: str, dtypes: tuple[str, ...] = (*INTEGERS, *LABELS)) -> Input:
    return Input(IDS, doc, dtypes, Role.INDEX)


_OFFSETS = Input(
    OFFSETS,
    "In place of `segment_ids`: the first row of each segment, and then the number of rows.",
    INTEGERS,
    Role.INDEX,
    required=False,
    replaces=IDS,
)
_IGNORE = Parameter("ignore_index", "The id of padding rows, which count nowhere.", "integer")
_NUM_SEGMENTS = Parameter(
    "num_segments",
    "The rows of the result. By default, the largest id plus 1.",
    "integer",
    minimum=0,
    is_size=True,
)
_COMPACT = Parameter(
    "compact",
    "A group-by: one row for each id that occurs, with `out_ids` and `out_counts`.",
    "boolean",
    False,
)


def _softmax_op(name: str, summary: str, example: Example) -> Op:
    scores = Input("x", "The scores. `-inf` is a mask.", NUMBERS)
    return Op(
        name,
        summary,
        inputs=(scores, _ids("Any integer, string or timestamp for each row of `x`.")),
        extras=(_OFFSETS,),
        parameters=(DTYPE, MASKED, _IGNORE),
        define=partial(_softmax, "log" in name),
        example=example,
    )


def _pooling_op(
    name: str, summary: str, x_doc: str, pool: Callable[..., Any], example: Example,
    parameters: tuple[Parameter, ...] = (_NUM_SEGMENTS,), results: tuple[str, ...] = ("out",),
) -> Op:  # fmt: skip
    ids = _ids("For each row of `x`, an id from 0 up; with `compact`, any integer, string or time.")
    return Op(
        name,
        summary,
        inputs=(Input("x", x_doc, NUMBERS), ids),
        extras=(_OFFSETS,),
        parameters=(*parameters, _COMPACT, _IGNORE),
        define=partial(_pooled, pool),
        results=(*results, "out_ids", "out_counts"),
        example=example,
    )


_SCORES = {"x": [1, 5, 5, 2], IDS: [0, 0, 0, 2]}

OPS = (
    _softmax_op(
        "segment_softmax",
        "Softmax over the rows of each segment.",
        Example({}, {"x": [900, 900, 1], IDS: [0, 0, 1]}, {"out": [0.5, 0.5, 1]}),
    ),
    _softmax_op(
        "segment_log_softmax",
        "Log-softmax over the rows of each segment.",
        Example({}, {"x": [0, -1000, 7], OFFSETS: [0, 2, 3]}, {"out": [0, -1000, 0]}),
    ),
    _pooling_op(
        "segment_reduce",
        "Pool the rows of each segment.",
        "The rows to pool.",
        _reduce,
        Example(
            {"reduce": "mean"},
            {"x": [1, 3, 10], IDS: [0, 0, 2], "grad_out": 1},
            {"out": [2, 0, 10], "grad_x": [0.5, 0.5, 1]},
        ),
        parameters=(
            Parameter(
                "reduce",
                "How rows combine. No rows give 0, but 1 for `prod` and `-inf` for `logsumexp`.",
                "choice",
                "sum",
                choices=("sum", "mean", "max", "min", "prod", "logsumexp", "var", "std"),
                aliases=(*REDUCE_ALIASES, ("mul", "prod")),
            ),
            _NUM_SEGMENTS,
            Parameter(
                "ties",
                "Whether equal extremes share the gradient, each get all of it, or the first does.",
                "choice",
                "split",
                choices=("split", "all", "first"),
            ),
            Parameter(
                "correction",
                "`var` and `std` divide by a segment's rows less this: 1 for a sample's.",
                "number",
                0.0,
                bounds=(0, math.inf),
                at_runtime=True,
            ),
        ),
    ),
    _pooling_op(
        "segment_argmax",
        "The number of the first row with each segment's maximum, or -1 if it is empty.",
        "The rows to compare, column by column.",
        partial(_extreme_rows, False),
        Example({}, _SCORES, {"out": [1, -1, 3]}),
    ),
    _pooling_op(
        "segment_argmin",
        "The number of the first row with each segment's minimum, or -1 if it is empty.",
        "The rows to compare, column by column.",
        partial(_extreme_rows, True),
        Example({}, _SCORES, {"out": [0, -1, 3]}),
    ),
    _pooling_op(
        "segment_topk",
        "The `k` largest values of each segment, largest first, and their rows as `out_index`.",
        "The scores: 1-D.",
        _topk,
        Example(
            {"k": 2},
            {"x": [1, 5, 5, 2, 3], IDS: [0, 0, 0, 1, 1]},
            {"out": [[5, 5], [3, 2]], "out_index": [[1, 2], [4, 3]]},
        ),
        parameters=(
            Parameter(
                "k",
                "How many. A segment with fewer rows is padded with `-inf` and -1.",
                "integer",
                minimum=0,
                required=True,
                is_size=True,
            ),
            _NUM_SEGMENTS,
        ),
        results=("out", "out_index"),
    ),
    Op(
        "segment_matmul",
        "Multiply each row by its segment's matrix: `x[i] @ weight[segment_ids[i]]`.",
        inputs=(
            Input("x", "(rows, features).", FLOATS),
            _ids("For each row of `x`, the number of a matrix, in any order.", INTEGERS),
            Input("weight", "(segments, features, outputs).", FLOATS),
        ),
        extras=(_OFFSETS,),
        parameters=(_IGNORE,),
        define=_matmul,
        example=Example(
            {},
            {"x": [[1], [2]], IDS: [2, 0], "weight": [[[3]], [[4]], [[5]]]},
            {"out": [[5], [6]]},
        ),
    ),
)
