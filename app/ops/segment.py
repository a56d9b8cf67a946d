"""Pooling and softmax over the rows that share a segment id."""

from app.errors import Code, Problem
from app.graph.core import Value
from app.graph.indexing import Reducer, gather, scatter
from app.graph.indices import ranked, segments
from app.graph.sizes import Dim, differ
from app.graph.softmax import Variant, softmax
from app.kernels.interface import Reduce
from app.ops.checks import wrong_shape
from app.ops.record import Example, Input, Op, Parameter, Results, Role, with_rows
from app.ops.scatter import REDUCE_ALIASES
from app.ops.softmax import DTYPE, MASKED, as_scores
from app.tensors import INTEGERS, NUMBERS, STRING, name_of

_IDS = "segment_ids"


def _check_ids(x: Value, ids: Value) -> None:
    if x.rank == 0:
        raise wrong_shape("x", x.shape, "it needs a first axis, whose rows the ids label")
    if differ(ids.shape, x.shape[:1]):
        raise wrong_shape(_IDS, ids.shape, f"x has {x.shape[0]} rows: it must be {x.shape[:1]}")


def _softmax(x: Value, segment_ids: Value, dtype: str | None, masked: str) -> Results:
    _check_ids(x, segment_ids)
    variant = Variant(log=False, zero_masked=masked == "zero", axis=None)
    return with_rows(softmax(as_scores("x", x, dtype), segment_ids, variant), "x")


def _reduce(
    x: Value, segment_ids: Value, reduce: Reduce, num_segments: Dim | None, ties: str, compact: bool
) -> Value | Results:
    _check_ids(x, segment_ids)
    reducer = Reducer(reduce, split_ties=ties == "split")
    if not compact:
        if name_of(segment_ids.dtype) == STRING:
            detail = f"{_IDS} holds strings, which need compact=true"
            raise Problem(Code.INVALID_DTYPE, detail, _IDS)
        return scatter(x, *segments(segment_ids, num_segments), reducer=reducer)
    if num_segments is not None:
        detail = (
            "num_segments cannot go with compact=true, which gives a row to each id that occurs"
        )
        raise Problem(Code.INVALID_PARAMETER, detail, "num_segments")
    first, ranks, counts = ranked(segment_ids)
    out = scatter(x, ranks, first.shape[0], reducer=reducer)
    results = {"out": out, "out_ids": gather(segment_ids, first), "out_counts": counts}
    return Results(results, rows_of_out=("out_ids", "out_counts"))


OPS = (
    Op(
        "segment_softmax",
        "Softmax over the rows of each segment.",
        inputs=(
            Input("x", "The scores. `-inf` is a mask.", NUMBERS),
            Input(_IDS, "Any integer for each row of `x`.", INTEGERS, Role.INDEX),
        ),
        parameters=(DTYPE, MASKED),
        define=_softmax,
        example=Example({}, {"x": [900, 900, 1], _IDS: [0, 0, 1]}, {"out": [0.5, 0.5, 1]}),
    ),
    Op(
        "segment_reduce",
        "Pool the rows of each segment. An empty segment is 0.",
        inputs=(
            Input("x", "The rows to pool.", NUMBERS),
            Input(
                _IDS,
                "For each row of `x`, an id from 0 up; with `compact`, any integer or string.",
                (*INTEGERS, STRING),
                Role.INDEX,
            ),
        ),
        parameters=(
            Parameter(
                "reduce",
                "How the rows of a segment combine.",
                "choice",
                "sum",
                choices=("sum", "mean", "max", "min"),
                aliases=REDUCE_ALIASES,
            ),
            Parameter(
                "num_segments",
                "The rows of the result. By default, the largest id plus 1.",
                "integer",
                minimum=0,
                is_size=True,
            ),
            Parameter(
                "ties",
                "Whether equal extremes share the gradient, or each get all of it.",
                "choice",
                "split",
                choices=("split", "all"),
            ),
            Parameter(
                "compact",
                "A group-by: one row for each id that occurs, with `out_ids` and `out_counts`.",
                "boolean",
                False,
            ),
        ),
        define=_reduce,
        results=("out", "out_ids", "out_counts"),
        example=Example(
            {"reduce": "mean"},
            {"x": [1, 3, 10], _IDS: [0, 0, 2], "grad_out": 1},
            {"out": [2, 0, 10], "grad_x": [0.5, 0.5, 1]},
        ),
    ),
)
