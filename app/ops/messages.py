"""Message passing in one step: gather rows, weigh them, and sum them by segment.

The planner puts it in place of those three ops, so it is not listed. It never makes their tensor of
edges by features.
"""

import math
from typing import NamedTuple

from app.kernels.interface import Messages
from app.ops.checks import (
    as_int64,
    check_index,
    converted,
    fill_with_zeros,
    segment_count,
    wrong_shape,
)
from app.ops.record import Example, Inference, Input, Op, Parameter, Params, Role, Specs, Step
from app.ops.summing import sum_axes
from app.tensors import FLOATS, INTEGERS, Array, Shape, TensorSpec, at_least_float32, is_float

_IDS = "segment_ids"


class _Form(NamedTuple):
    """The weight's rows, and the features as heads that each share a weight over their depth."""

    rows: int
    heads: int
    depth: int

    def by_heads(self, array: Array) -> Array:
        return array.reshape(len(array), self.heads, self.depth)


def _form(x: Shape, edges: int, weight: Shape) -> _Form | None:
    if not 0 < len(x) >= len(weight):
        return None
    rows, *sizes = (1,) * (len(x) - len(weight)) + weight
    while sizes and sizes[-1] == 1:
        sizes.pop()
    if rows not in (1, edges) or tuple(sizes) != x[1 : 1 + len(sizes)]:
        return None
    heads, depth = math.prod(sizes), math.prod(x[1 + len(sizes) :])
    # The gradient of a weight that all edges share is summed from one for each edge and head.
    return None if rows != edges and heads > 1 and depth == 1 else _Form(rows, heads, depth)


def fits(specs: Specs) -> bool:
    """Whether the op takes these inputs: the weight may vary by edge and by leading features."""
    x, index, weight, ids = (specs[each.name] for each in POOLED_MESSAGES.inputs)
    return (
        is_float(x.dtype)
        and weight.dtype == x.dtype
        and all(spec.dtype.kind in "iu" for spec in (index, ids))
        and not any(spec.open_axes for spec in (x, index, weight, ids))
        and index.rank == 1
        and ids.shape == index.shape
        and _form(x.shape, index.shape[0], weight.shape) is not None
    )


def _infer(specs: Specs, params: Params) -> Inference:
    x, count = specs["x"], params["num_segments"]
    if not fits(specs):
        needed = (
            f"it must weigh the rows of x, of shape {x.shape}, by edge and leading features, "
            f"for one list of edges; index has shape {specs['index'].shape} and {_IDS} "
            f"{specs[_IDS].shape}"
        )
        raise wrong_shape("weight", specs["weight"].shape, needed)
    out = TensorSpec(x.dtype, (count or 0, *x.shape[1:]), (0,) if count is None else ())
    return Inference({"out": out})


def _compute(step: Step) -> None:
    backend = step.backend
    x, index, weight, ids = (step.inputs[each.name] for each in POOLED_MESSAGES.inputs)
    check_index(backend, index, len(x), 0, None)
    count = segment_count(backend, ids, step.params["num_segments"])
    out = step.result("out", open_size=count)
    grad_out = step.grad_out((count, *x.shape[1:]), x.dtype)
    if index.size == 0 or x.size == 0:
        fill_with_zeros(backend, out, step.result("grad_x"), step.result("grad_weight"))
        return
    form = _form(x.shape, len(index), weight.shape)
    assert form is not None
    sources, targets = as_int64(backend, index), as_int64(backend, ids)
    if out is not None:
        rows, weights = form.by_heads(x), weight.reshape(form.rows, form.heads)
        backend.pass_messages(Messages(rows, sources, targets, count, weights, form.by_heads(out)))
    if grad_out is not None:
        _gradients(step, form, sources, targets, grad_out)


def _gradients(step: Step, form: _Form, sources: Array, targets: Array, grad_out: Array) -> None:
    """`grad_out` travels back along the edges, and meets `x` there for the weights' gradient."""
    backend, x = step.backend, step.inputs["x"]
    shared = form.rows < len(sources)
    # A half type would round away the terms of a shared weight's sum.
    dtype = at_least_float32(x.dtype) if shared else x.dtype
    grad_x, grad_weight = step.result("grad_x", dtype), step.result("grad_weight", dtype)
    grad = form.by_heads(converted(backend, grad_out, dtype))
    job = Messages(grad, targets, sources, len(x))
    if grad_x is not None:
        weights = converted(backend, step.inputs["weight"], dtype).reshape(form.rows, form.heads)
        job = job._replace(weight=weights, out=form.by_heads(grad_x))
    if grad_weight is None:
        backend.pass_messages(job)
        return
    rows, shape = form.by_heads(converted(backend, x, dtype)), (len(sources), form.heads)
    products = backend.empty(shape, dtype) if shared else grad_weight.reshape(shape)
    if grad_x is None:
        # The products are the same either way, and this way the edges are more often sorted.
        job = Messages(rows, sources, targets, len(grad), partner=grad, products=products)
    else:
        job = job._replace(partner=rows, products=products)
    backend.pass_messages(job)
    if shared:
        sum_axes(backend, products, (0,), grad_weight)


POOLED_MESSAGES: Op = Op(
    "pooled_messages",
    "For each segment, the sum over its edges of `weight * x[index]`.",
    inputs=(
        Input("x", "The rows to send.", FLOATS),
        Input("index", "Each edge's row of `x`. Values in [-n, 0) wrap.", INTEGERS, Role.INDEX),
        Input("weight", "It broadcasts to `x[index]`.", FLOATS),
        Input(_IDS, "Each edge's row of the result.", INTEGERS, Role.INDEX),
    ),
    parameters=(
        Parameter(
            "num_segments",
            "The rows of the result. By default, the largest id plus 1.",
            "integer",
            minimum=0,
        ),
    ),
    infer=_infer,
    compute=_compute,
    reads=lambda name, params: ("index", _IDS, "weight" if name == "x" else "x"),
    example=Example(
        {},
        {"x": [1, 10], "index": [0, -1, 1], "weight": [2, 3, 4], _IDS: [0, 0, 2], "grad_out": 1},
        {"out": [32, 0, 40], "grad_x": [2, 7], "grad_weight": [1, 10, 10]},
    ),
)
