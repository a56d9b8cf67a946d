"""Element-wise ops that give bool."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from app.graph.core import Value
from app.ops.record import Example, Input, Op
from app.tensors import BOOL, BOOLEAN, FLOAT64, NUMBERS, is_float


class _Order(NamedTuple):
    """Beside a NaN, none of them holds."""

    less: Value
    equal: Value
    greater: Value


def _comparable(x: Value) -> Value:
    return x.astype(np.dtype(np.uint8)) if x.dtype == BOOLEAN else x.rounded()


def _order(a: Value, b: Value) -> _Order:
    if (a.dtype == BOOLEAN) != (b.dtype == BOOLEAN) and a.rank and b.rank:
        a, b = (a.astype(b.dtype), b) if a.dtype == BOOLEAN else (a, b.astype(a.dtype))
    a, b = _comparable(a), _comparable(b)
    if a.dtype == b.dtype:
        return _Order(a < b, a.equals(b), a > b)
    if b.rank or is_float(a.dtype):
        return _Order(*reversed(_against_a_number(b, a)))
    return _against_a_number(a, b)


def _against_a_number(x: Value, number: Value) -> _Order:
    """Integers are compared with the nearest one of their dtype, and the number settles a tie."""
    limits = np.iinfo(x.dtype)
    if (known := number.known) is not None and limits.min <= known <= limits.max and known % 1 == 0:
        return _order(x, x.like(int(known)))
    if is_float(number.dtype):
        number = number.astype(FLOAT64)
        near = number.astype(x.dtype)
        back = near.astype(FLOAT64)
        # The greatest 64-bit integer rounds up as a float.
        below, above = (back < number) | (number >= float(limits.max + 1)), back > number
        is_number = number.equals(number)
    else:
        own = np.iinfo(number.dtype)
        least, most = max(limits.min, own.min), min(limits.max, own.max)
        below, above = number > most, number < least
        near = below.select(most, above.select(least, number)).astype(x.dtype)
        is_number = x.graph.number(True, BOOLEAN)
    tie = x.equals(near)
    return _Order(
        ((x < near) | (tie & below)) & is_number,
        tie & (is_number & ~(below | above)),
        ((x > near) | (tie & above)) & is_number,
    )


def _truth(x: Value) -> Value:
    return x.rounded().astype(BOOLEAN)


def _is_finite(x: Value) -> Value:
    return abs(x.rounded()) < math.inf if is_float(x.dtype) else x.graph.number(True, BOOLEAN)


def _test(name: str, summary: str, define: Callable[..., Value], example: Example) -> Op:
    docs = {"x": "The values.", "a": "The first operand.", "b": "The second operand."}
    return Op(
        name,
        summary,
        inputs=tuple(Input(each, docs[each], (*NUMBERS, BOOL)) for each in example.body),
        parameters=(),
        define=define,
        example=example,
        differentiable=False,
        elementwise=True,
        compares=True,
        result_dtype=BOOL,
    )


def _comparison(name: str, sign: str, holds: Callable[[_Order], Value], *out: bool) -> Op:
    example = Example({}, {"a": [1, 2, 3], "b": 2}, {"out": list(out)})
    summary = f"`a {sign} b`, with broadcasting."
    return _test(name, summary, lambda a, b: holds(_order(a, b)), example)


_FLAGS = {"a": [0, 0, 1], "b": [0, 1, 1]}
_SPECIAL = {"x": [1, "Infinity", "NaN"]}

OPS = (
    _comparison("equal", "==", lambda order: order.equal, False, True, False),
    _comparison("not_equal", "!=", lambda order: ~order.equal, True, False, True),
    _comparison("less", "<", lambda order: order.less, True, False, False),
    _comparison("less_equal", "<=", lambda order: order.less | order.equal, True, True, False),
    _comparison("greater", ">", lambda order: order.greater, False, False, True),
    _comparison(
        "greater_equal", ">=", lambda order: order.greater | order.equal, False, True, True
    ),
    _test(
        "logical_and",
        "Whether neither `a` nor `b` is 0, with broadcasting.",
        lambda a, b: _truth(a) & _truth(b),
        Example({}, _FLAGS, {"out": [False, False, True]}),
    ),
    _test(
        "logical_or",
        "Whether `a` or `b` is not 0, with broadcasting.",
        lambda a, b: _truth(a) | _truth(b),
        Example({}, _FLAGS, {"out": [False, True, True]}),
    ),
    _test(
        "logical_not",
        "Whether `x` is 0.",
        lambda x: ~_truth(x),
        Example({}, {"x": [0, 2]}, {"out": [True, False]}),
    ),
    _test(
        "isnan",
        "Whether `x` is NaN.",
        lambda x: ~_order(x, x).equal,
        Example({}, _SPECIAL, {"out": [False, False, True]}),
    ),
    _test(
        "isfinite",
        "Whether `x` is neither infinite nor NaN.",
        _is_finite,
        Example({}, _SPECIAL, {"out": [True, False, False]}),
    ),
)
