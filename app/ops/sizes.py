"""Sizes as numbers, and ops that make a tensor from sizes or find one in the data."""

import math
from collections.abc import Callable

import numpy as np

from app.errors import Code, Problem
from app.graph.core import SCALAR, Graph, Value
from app.graph.reductions import nonzero
from app.graph.sizes import Dim, Dims, Size, count_of, fixed, greatest, is_open, least
from app.ops.checks import axis_of, wrong_shape
from app.ops.record import Example, Input, Op, Parameter, Setting
from app.tensors import (
    BOOL,
    BOOLEAN,
    FLOAT64,
    INT64,
    NUMBERS,
    STRING,
    DType,
    at_least_float32,
    dtype_named,
    is_float,
    name_of,
)

_ANY = (*NUMBERS, BOOL)


def size_in(value: Value) -> Dim | None:
    """If it is an int64 that needs no data."""
    if value.dtype != INT64:
        return None
    number = value.node.params["number"] if value.node.primitive is SCALAR else value.known
    return number if isinstance(number, int | Size) else None


def as_number(graph: Graph, size: Dim) -> Value:
    if size >= 1 << 63 or size < -(1 << 63):
        raise Problem(Code.INVALID_VALUE, f"the size is {size}, which int64 cannot hold")
    return graph.number(size, INT64)


def _divisor(b: Dim) -> Dim:
    if b == 0:
        raise Problem(Code.INVALID_VALUE, "b is 0, but an integer cannot be divided by 0", "b")
    return b


def _sum(a: Dim, b: Dim, alpha: Setting) -> Dim | None:
    return None if alpha.known is None or alpha.known % 1 else a + b * int(alpha.known)


# The ops whose result is a size, if their inputs are.
SIZE_ARITHMETIC: dict[str, Callable[..., Dim | None]] = {
    "add": _sum,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "floor_divide": lambda a, b: a // _divisor(b),
    "remainder": lambda a, b: a % _divisor(b),
    "negative": lambda x: 0 - x,
    "maximum": greatest,
    "minimum": least,
}


def _size(x: Value, axis: int | None) -> Value:
    if axis is None:
        return as_number(x.graph, count_of(x.shape))
    if not x.rank:
        raise wrong_shape("x", (), "it needs an axis to have a size along one")
    return x.graph.number(x.shape[axis_of(axis, x.rank, "x")], INT64)


def _unheld(name: str, number: object, dtype: DType) -> Problem:
    detail = f"{name} is {number}, which the dtype {name_of(dtype)} cannot hold"
    return Problem(Code.INVALID_PARAMETER, detail, name)


def _held(value: float, dtype: DType) -> float:
    if is_float(dtype):
        return value
    low, high = (0, 1) if dtype == BOOLEAN else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if not (low <= value <= high and value % 1 == 0):
        raise _unheld("value", value, dtype)
    return int(value)


def _full(graph: Graph, shape: Dims, value: Setting, dtype: str | None) -> Value:
    kind = np.dtype(value.kind) if dtype is None else dtype_named(dtype)
    return value.value(at_least_float32(kind), _held, kind).broadcast_to(shape).narrowed(kind)


def _arange(
    graph: Graph, start: Dim | float | None, stop: Dim | float | None, step: float,
    dtype: str | None,
) -> Value:  # fmt: skip
    if stop is None:
        start, stop = 0, start
    if stop is None:
        raise Problem(Code.INVALID_PARAMETER, "arange needs the parameter stop", "stop")
    start = 0 if start is None else start
    given = {"start": start, "stop": stop, "step": step}
    for name, number in given.items():
        if (isinstance(number, float) and not math.isfinite(number)) or (
            name == "step" and step == 0
        ):
            detail = f"{name} is {number}, so the range has no end"
            raise Problem(Code.INVALID_PARAMETER, detail, name)
    kind: DType
    if isinstance(start, float) or isinstance(stop, float) or isinstance(step, float):
        kind, count = FLOAT64, _count_of_floats(start, stop, step)
    else:
        kind, count = INT64, greatest(0 - (start - stop) // step, 0)
    result: DType = kind if dtype is None else dtype_named(dtype)
    if not is_float(result):
        for name, number in (("start", start), ("step", step)):
            if isinstance(number, float) and (number % 1 or abs(number) >= 1 << 63):
                raise _unheld(name, number, result)
        start, step = int(start) if isinstance(start, float) else start, int(step)
        limits, kind = np.iinfo(result), INT64
        for name, end in (("start", start), ("stop", start + (count - 1) * step)):
            if (end < limits.min or end > limits.max) and count > 0:
                raise _unheld(name, given[name], result)
    else:
        kind = FLOAT64
    return (graph.positions((count,), INT64).astype(kind) * step + start).astype(result)


def _count_of_floats(start: Dim | float, stop: Dim | float, step: float) -> Dim:
    for end in (start, stop):
        if isinstance(end, Size) and is_open(end):
            return end
    first, last = (fixed(end) if isinstance(end, Size) else end for end in (start, stop))
    return math.ceil(min(max((last - first) / step, 0), 2.0**63))


def _nonzero(x: Value) -> Value:
    if not x.rank:
        raise wrong_shape("x", (), "it needs an axis for its elements to have places")
    return nonzero(x.rounded().astype(BOOLEAN))


SIZE = Op(
    "size",
    "The size of an axis. In a program it serves as a number, and as `@name` in a parameter.",
    inputs=(Input("x", "The tensor.", (*_ANY, STRING)),),
    parameters=(Parameter("axis", "The axis. By default, all elements are counted.", "integer"),),
    define=_size,
    example=Example({"axis": 1}, {"x": [[1, 2, 3]]}, {"out": 3}),
    differentiable=False,
    result_dtype="int64",
)
_DTYPE = "The result's type. By default int64 for integers, and otherwise float64."

OPS = (
    SIZE,
    Op(
        "arange",
        "The numbers from `start` to before `stop`, a `step` apart.",
        inputs=(),
        parameters=(
            Parameter(
                "start",
                "The first number, by default 0. Given alone, it is taken for `stop`.",
                "number",
                is_element=True,
                is_size=True,
            ),
            Parameter(
                "stop", "The end, which is left out.", "number", is_element=True, is_size=True
            ),
            Parameter("step", "The distance between numbers.", "number", 1, is_element=True),
            Parameter("dtype", _DTYPE, "choice", choices=NUMBERS),
        ),
        define=_arange,
        example=Example({"start": 1, "stop": 6, "step": 2}, {}, {"out": [1, 3, 5]}),
        differentiable=False,
    ),
    Op(
        "full",
        "A tensor whose elements all have one value.",
        inputs=(),
        parameters=(
            Parameter("shape", "Its shape.", "list", minimum=0, required=True, is_size=True),
            Parameter(
                "value", "The value.", "number", is_element=True, required=True, at_runtime=True
            ),
            Parameter("dtype", _DTYPE, "choice", choices=_ANY),
        ),
        define=_full,
        example=Example({"shape": "1,2", "value": 0.5}, {}, {"out": [[0.5, 0.5]]}),
        differentiable=False,
    ),
    Op(
        "nonzero",
        "The places of the elements that are not 0, as `numpy.nonzero`: one row for each axis.",
        inputs=(Input("x", "The values.", _ANY),),
        parameters=(),
        define=_nonzero,
        example=Example({}, {"x": [[0, 7, 0], [0, 0, 8]]}, {"out": [[0, 1], [1, 2]]}),
        differentiable=False,
        result_dtype="int64",
    ),
)
