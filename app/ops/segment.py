"""Pooling and softmax over the rows that share a segment id."""

import math

import numpy as np

from app.errors import Code, Problem
from app.kernels.interface import Scatter, reshaped
from app.ops.checks import as_int64, fill_with_zeros, segment_count, wrong_shape
from app.ops.record import Example, Inference, Input, Op, Parameter, Params, Role, Specs, Step
from app.ops.scatter import REDUCE_ALIASES
from app.ops.softmax import DTYPE, MASKED, Form
from app.tensors import INT64, INTEGERS, NUMBERS, STRING, Array, TensorSpec, name_of

_IDS = "segment_ids"
_SOFTMAX = Form(log=False, saved=False)


def _check_ids(specs: Specs) -> None:
    x, ids = specs["x"], specs[_IDS]
    if x.rank == 0:
        raise wrong_shape("x", x.shape, "it needs a first axis, whose rows the ids label")
    if ids.shape != x.shape[:1]:
        raise wrong_shape(_IDS, ids.shape, f"x has {x.shape[0]} rows: it must be {x.shape[:1]}")


def _infer_softmax(specs: Specs, params: Params) -> Inference:
    _check_ids(specs)
    x = specs["x"]
    out = TensorSpec(_SOFTMAX.result_dtype("x", x.dtype, params), x.shape)
    return Inference({"out": out}, rows_of_out=("x",))


def _softmax(step: Step) -> None:
    job = _SOFTMAX.job_on(step, "x")
    if job.x.size:
        keys = as_int64(step.backend, step.inputs[_IDS]).reshape(1, -1)
        step.backend.grouped_softmax(job.reshaped((len(job.x), -1)), keys)


def _infer_reduce(specs: Specs, params: Params) -> Inference:
    _check_ids(specs)
    x, ids, count = specs["x"], specs[_IDS], params["num_segments"]
    out = TensorSpec(x.dtype, (count or 0, *x.shape[1:]), (0,) if count is None else ())
    if not params["compact"]:
        if name_of(ids.dtype) == STRING:
            detail = f"{_IDS} holds strings, which need compact=true"
            raise Problem(Code.INVALID_DTYPE, detail, _IDS)
        return Inference({"out": out})
    if count is not None:
        detail = (
            "num_segments cannot go with compact=true, which gives a row to each id that occurs"
        )
        raise Problem(Code.INVALID_PARAMETER, detail, "num_segments")
    results = {
        "out": out,
        "out_ids": TensorSpec(ids.dtype, (0,), open_axes=(0,)),
        "out_counts": TensorSpec(INT64, (0,), open_axes=(0,)),
    }
    return Inference(results, rows_of_out=("out_ids", "out_counts"))


def _compacted(step: Step, ids: Array) -> tuple[Array, int]:
    """Ids from 0 up in place of any, and their number."""
    (first, inverse), counts = step.backend.rank(ids)
    out_ids = step.result("out_ids", open_size=len(first))
    if out_ids is not None:
        step.backend.gather(ids[None, :, None], first[None, :, None], out_ids[None, :, None])
    out_counts = step.result("out_counts", open_size=len(first))
    if out_counts is not None:
        step.backend.copy(counts, out_counts)
    return inverse, len(first)


def _reduce(step: Step) -> None:
    backend, params, x, ids = step.backend, step.params, step.inputs["x"], step.inputs[_IDS]
    if params["compact"]:
        ids, count = _compacted(step, ids)
    else:
        ids = ids if ids.dtype == np.uint64 else as_int64(backend, ids)
        count = segment_count(backend, ids, params["num_segments"])
    out, grad_x = step.result("out", open_size=count), step.result("grad_x")
    grad_out = step.grad_out((count, *x.shape[1:]), x.dtype)
    if x.size == 0 or (out is None and grad_x is None):
        fill_with_zeros(backend, out)
        return
    width = math.prod(x.shape[1:])
    rows, pooled = (1, len(x), width), (1, count, width)
    positions = as_int64(backend, ids).reshape(1, -1, 1)
    if out is None and params["reduce"] == "sum":
        assert grad_out is not None and grad_x is not None
        backend.gather(grad_out.reshape(pooled), positions, grad_x.reshape(rows))
        return
    backend.scatter(
        Scatter(
            params["reduce"],
            count,
            positions,
            x.reshape(rows),
            out=reshaped(out, pooled),
            grad_out=reshaped(grad_out, pooled),
            grad_src=reshaped(grad_x, rows),
            split_ties=params["ties"] == "split",
        )
    )


OPS = (
    Op(
        "segment_softmax",
        "Softmax over the rows of each segment.",
        inputs=(
            Input("x", "The scores. `-inf` is a mask.", NUMBERS),
            Input(_IDS, "Any integer for each row of `x`.", INTEGERS, Role.INDEX),
        ),
        parameters=(DTYPE, MASKED),
        infer=_infer_softmax,
        compute=_softmax,
        reads=lambda name, params: ("out", _IDS),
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
        infer=_infer_reduce,
        compute=_reduce,
        results=("out", "out_ids", "out_counts"),
        reads=lambda name, params: (_IDS,) if params["reduce"] == "sum" else ("x", _IDS),
        example=Example(
            {"reduce": "mean"},
            {"x": [1, 3, 10], _IDS: [0, 0, 2], "grad_out": 1},
            {"out": [2, 0, 10], "grad_x": [0.5, 0.5, 1]},
        ),
    ),
)
