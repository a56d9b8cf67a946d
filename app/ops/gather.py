"""Gather and take. Their gradient is a scatter sum."""

from app.errors import Code, Problem
from app.graph.core import Value
from app.graph.indexing import gather
from app.graph.layout import take_slice
from app.graph.sizes import Dims, count_of
from app.ops import addressing
from app.ops.addressing import Addressing
from app.ops.checks import axis_of
from app.ops.record import Example, Input, Op, Parameter, Results, Role, with_rows
from app.tensors import BOOL, INTEGERS, NUMBERS

AXIS = Parameter("axis", "The axis of `x` that the index runs along.", "integer", 0)
BROADCAST = Parameter(
    "broadcast", "Stretch dimensions of size 1, as `numpy.take_along_axis`.", "boolean", False
)
INDEX = Input(
    "index",
    "With the rank of `x`, element by element; 1-D, whole slices. Values in [-n, 0) wrap.",
    INTEGERS,
    Role.INDEX,
)
_SOURCE = Input("x", "The tensor to pick from.", (*NUMBERS, BOOL))


def _pick(x: Value, index: Value, where: Addressing, shape: Dims, ignore: int | None) -> Results:
    form = addressing.canonical_indexing(where, index, ignore)
    out = gather(x.reshape(form.x), form.index, form.along).reshape(shape)
    return with_rows(out, *["x"] * (where.by_slices and where.axis > 0))


def at_constant(x: Value, axis: int, place: int) -> Value:
    """A slice needs no index, and on the first axis no copy."""
    size = x.shape[axis]
    if place >= size or -place > size:
        detail = f"index is {place}, but axis {axis} of x has size {size}"
        raise Problem(Code.INDEX_OUT_OF_RANGE, detail, "index")
    picked = take_slice(x, axis, place if place >= 0 else size + place, 1)
    return picked.reshape((*x.shape[:axis], *x.shape[axis + 1 :]))


def _gather(
    x: Value, index: Value, axis: int, broadcast: bool, ignore_index: int | None
) -> Results:
    where = addressing.of_index(x.shape, index.shape, axis, broadcast)
    if x.rank and index.known is not None and ignore_index is None:
        return with_rows(at_constant(x, where.axis, int(index.known)))
    return _pick(x, index, where, where.picked if index.rank else (), ignore_index)


def take(x: Value, index: Value, axis: int) -> Results:
    axis = axis_of(axis, x.rank, "x")
    if x.rank and index.known is not None:
        return with_rows(at_constant(x, axis, int(index.known)))
    where = addressing.of_slices(x.shape, axis, count_of(index.shape))
    return _pick(x, index, where, (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]), None)


OPS = (
    Op(
        "gather",
        "Pick elements or whole slices along an axis.",
        inputs=(_SOURCE, INDEX),
        parameters=(
            AXIS,
            BROADCAST,
            Parameter("ignore_index", "An index that gives the value and gradient 0.", "integer"),
        ),
        define=_gather,
        example=Example(
            {"axis": 0},
            {"x": [10, 20, 30], "index": [-1, 0, -1], "grad_out": [1, 2, 4]},
            {"out": [30, 10, 30], "grad_x": [2, 0, 5]},
        ),
    ),
    Op(
        "take",
        "Pick slices with an index of any rank, as `numpy.take`: an embedding look-up.",
        inputs=(_SOURCE, Input("index", "Any rank. Values in [-n, 0) wrap.", INTEGERS, Role.INDEX)),
        parameters=(AXIS,),
        define=take,
        example=Example(
            {"axis": 0},
            {"x": [[1, 2], [3, 4]], "index": [[1], [0]]},
            {"out": [[[3, 4]], [[1, 2]]]},
        ),
    ),
)
