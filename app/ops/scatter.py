"""Scatter, with six reductions."""

from app.graph.core import Value
from app.graph.indexing import Reducer, scatter
from app.graph.layout import take_slice
from app.graph.sizes import Dims, differ, stretches
from app.kernels.interface import Reduce
from app.ops import addressing
from app.ops.addressing import Addressing
from app.ops.checks import wrong_shape
from app.ops.gather import AXIS, BROADCAST, INDEX
from app.ops.record import Example, Input, Op, Parameter, Results, with_rows
from app.tensors import NUMBERS

REDUCE_ALIASES = (("add", "sum"), ("amax", "max"), ("amin", "min"))


def _check_src(src: Dims, index: Dims, where: Addressing, broadcast: bool) -> None:
    picked = where.picked
    sizes = list(zip(reversed(src), reversed(picked), strict=False))
    if broadcast:
        if len(src) > len(picked) or not all(stretches(size, needed) for size, needed in sizes):
            raise wrong_shape("src", src, f"it must broadcast to {picked}")
    elif where.by_slices:
        if differ(src, picked):
            raise wrong_shape("src", src, f"a slice of x for each index makes {picked}")
    elif len(src) != len(picked) or any(size < needed for size, needed in sizes):
        needed = f"it must have the rank of index, of shape {index}, and be nowhere smaller"
        raise wrong_shape("src", src, needed)


def _scatter(
    x: Value,
    index: Value,
    src: Value,
    axis: int,
    reduce: Reduce,
    include_self: bool,
    broadcast: bool,
) -> Results:
    where = addressing.of_index(x.shape, index.shape, axis, broadcast)
    if src.rank:
        _check_src(src.shape, index.shape, where, broadcast)
    base = x
    if (broadcast or not src.rank) and (src.shape != where.picked or src.dtype != x.dtype):
        # The gradient of a stretched value is a sum, whose terms a half type would round away.
        base, src = x.widened(), src.widened().broadcast_to(where.picked)
    for other, size in enumerate(where.picked):
        src = take_slice(src, other, 0, size)
    form = addressing.canonical_indexing(where, index)
    out = scatter(
        src.reshape(form.picked), form.index, form.x[form.along.axis], form.along,
        Reducer(reduce, include_self), base.reshape(form.x),
    )  # fmt: skip
    src_keeps_rows = where.by_slices and where.axis > 0 and not broadcast
    return with_rows(out.reshape(x.shape).narrowed(x.dtype), "x", *["src"] * src_keeps_rows)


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
        define=_scatter,
        example=Example(
            {"reduce": "max"},
            {"x": [0, 5], "index": [0, 0, 1], "src": [3, 3, 1], "grad_out": 1},
            {"out": [3, 5], "grad_x": [0, 1], "grad_src": [0.5, 0.5, 0]},
        ),
    ),
)
