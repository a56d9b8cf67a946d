"""Element-wise arithmetic. Several tensors broadcast as in NumPy."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from app.errors import Code, Problem
from app.graph.core import Kind, Primitive, Value, stop_gradient
from app.graph.indices import first_where
from app.kernels.interface import Backend
from app.ops.activations import unary
from app.ops.record import Example, Input, Op, Parameter, Role, Setting
from app.tensors import BOOL, BOOLEAN, FLOAT64, INTEGERS, NUMBERS, Array, DType, is_float, name_of


def _whole_alpha(alpha: float, dtype: str) -> int:
    if alpha != int(alpha) or abs(alpha) >= 1 << 53:
        detail = f"alpha is {alpha}, but for {dtype} tensors it must be a whole number below 2^53"
        raise Problem(Code.INVALID_PARAMETER, detail, "alpha")
    return int(alpha)


def _add(a: Value, b: Value, alpha: Setting) -> Value:
    if alpha.known in (1, -1):
        return a + b if alpha.known == 1 else a - b
    if not is_float(a.dtype):
        return a + b * alpha.value(a.dtype, _whole_alpha, name_of(a.dtype))
    # The product alone may round badly, or overflow.
    return (a.astype(FLOAT64) + b.astype(FLOAT64) * alpha.value(FLOAT64)).astype(a.dtype)


def _divide(a: Value, b: Value) -> Value:
    if not is_float(a.dtype):
        name = "b" if b.rank and not a.rank else "a"
        detail = f"{name} is {name_of(a.dtype)}, but divide needs floats: cast it first"
        raise Problem(Code.INVALID_DTYPE, detail, name)
    return a / b


def _checked_exponents(backend: Backend, b: Array) -> Array:
    if b.size and backend.bounds(b)[0] < 0:
        found = backend.fetch(b)
        detail = f"{first_where('b', found, found < 0)}, but an integer has no negative power"
        raise Problem(Code.INVALID_VALUE, f"{detail}: cast it to a float first", "b")
    return b


_CHECKED_EXPONENTS = Primitive("checked_exponents", _checked_exponents, kind=Kind.RETURNS)


def _pow(a: Value, b: Value) -> Value:
    if not is_float(a.dtype) and (b.known is None or b.known < 0):
        b = b.graph.add(_CHECKED_EXPONENTS, (b,), b.dtype, b.shape)
    if b.known == 0.5:
        return a.apply("sqrt")
    return 1 / a if b.known == -1 else a.power(b)


def _checked_divisors(backend: Backend, b: Array) -> Array:
    if not (found := backend.fetch(b)).all():
        detail = f"{first_where('b', found, found == 0)}, but an integer cannot be divided by 0"
        raise Problem(Code.INVALID_VALUE, detail, "b")
    return b


_CHECKED_DIVISORS = Primitive("checked_divisors", _checked_divisors, kind=Kind.RETURNS)


def _floored(function: str, a: Value, b: Value) -> Value:
    if not is_float(a.dtype) and not b.known and 0 not in a.shape:
        b = b.graph.add(_CHECKED_DIVISORS, (b,), b.dtype, b.shape)
    return a.apply(function, b)


def _sign(x: Value) -> Value:
    return stop_gradient((x > 0).select(1, (x < 0).select(-x.like(1), x)))


def _bound(bound: float, name: str, dtype: DType) -> float:
    if math.isnan(bound):
        raise Problem(Code.INVALID_PARAMETER, f"{name} is NaN, but must be a number", name)
    if is_float(dtype):
        return bound
    limits = np.iinfo(dtype)
    within = max(bound, limits.min) if name == "min" else min(bound, limits.max)
    if not (limits.min <= within <= limits.max and within == int(within)):
        detail = f"{name} is {bound}, which the call's dtype, {name_of(dtype)}, cannot hold"
        raise Problem(Code.INVALID_PARAMETER, detail, name)
    return int(within)


def _clip(x: Value, **bounds: Setting | None) -> Value:
    for name, bound in bounds.items():
        if bound is not None:
            limit = bound.value(x.dtype, _bound, name, x.dtype)
            x = (x < limit if name == "min" else x > limit).select(limit, x)
    return x


def _pair(first: str, second: str, dtypes: tuple[str, ...] = NUMBERS) -> tuple[Input, Input]:
    return Input("a", first, dtypes), Input("b", second, dtypes)


def _binary(name: str, summary: str, define: Callable[..., Value], example: Example) -> Op:
    inputs = _pair("The first operand.", "The second operand.")
    return Op(name, summary, inputs, (), define, example, elementwise=True)


OPS = (
    Op(
        "add",
        "`a + alpha * b`, with broadcasting.",
        inputs=_pair("The first term.", "The second term."),
        parameters=(
            Parameter("alpha", "The factor of `b`: -1 subtracts.", "number", 1.0, at_runtime=True),
        ),
        define=_add,
        elementwise=True,
        example=Example(
            {"alpha": -2},
            {"a": [[1, 2], [3, 4]], "b": [1, 0], "grad_out": 1},
            {"out": [[-1, 2], [1, 4]], "grad_a": [[1, 1], [1, 1]], "grad_b": [-4, -4]},
        ),
    ),
    _binary(
        "subtract",
        "`a - b`, with broadcasting.",
        lambda a, b: a - b,
        Example({}, {"a": [5, 7], "b": 2}, {"out": [3, 5]}),
    ),
    Op(
        "multiply",
        "`a * b`, with broadcasting.",
        inputs=_pair("The first factor.", "The second factor."),
        parameters=(),
        define=lambda a, b: a * b,
        elementwise=True,
        example=Example(
            {},
            {"a": [1, 2], "b": 3, "grad_out": 1},
            {"out": [3, 6], "grad_a": [3, 3], "grad_b": 3},
        ),
    ),
    Op(
        "divide",
        "`a / b` in floats, with broadcasting.",
        inputs=_pair("The dividend.", "The divisor."),
        parameters=(),
        define=_divide,
        elementwise=True,
        example=Example({}, {"a": [1, 6], "b": [2, 4]}, {"out": [0.5, 1.5]}),
    ),
    _binary(
        "floor_divide",
        "`a / b` rounded down, as Python's `//`, with broadcasting.",
        partial(_floored, "floor_divide"),
        Example({}, {"a": [7, -7], "b": 2}, {"out": [3, -4]}),
    ),
    _binary(
        "remainder",
        "What `floor_divide` leaves, as Python's `%`: it has the sign of `b`.",
        partial(_floored, "remainder"),
        Example({}, {"a": [7, -7], "b": 3}, {"out": [1, 2]}),
    ),
    Op(
        "pow",
        "`a` to the power `b`, with broadcasting. Integers wrap, and take no negative power.",
        inputs=_pair("The base.", "The exponent."),
        parameters=(),
        define=_pow,
        elementwise=True,
        example=Example({}, {"a": [2, -3], "b": 3}, {"out": [8, -27]}),
    ),
    _binary(
        "maximum",
        "The greater of `a` and `b`, with broadcasting. NaN wins, and ties share the gradient.",
        lambda a, b: a.apply("maximum", b),
        Example(
            {},
            {"a": [1, 2, 3], "b": 2, "grad_out": 1},
            {"out": [2, 2, 3], "grad_a": [0, 0.5, 1], "grad_b": 1.5},
        ),
    ),
    _binary(
        "minimum",
        "The lesser of `a` and `b`, with broadcasting. NaN wins, and ties share the gradient.",
        lambda a, b: a.apply("minimum", b),
        Example({}, {"a": [1, 2, 3], "b": 2}, {"out": [1, 2, 2]}),
    ),
    unary(
        "clip",
        "`x`, raised to `min` and then lowered to `max`. At a bound the gradient still passes.",
        Example({"min": 0, "max": 1}, {"x": [-2, 0.5, 3]}, {"out": [0, 0.5, 1]}),
        _clip,
        parameters=(
            Parameter(
                "min", "The lower bound, if any.", "number", is_element=True, at_runtime=True
            ),
            Parameter(
                "max", "The upper bound, if any.", "number", is_element=True, at_runtime=True
            ),
        ),
        dtypes=NUMBERS,
    ),
    unary("negative", "`-x`.", Example({}, {"x": [1, -2]}, {"out": [-1, 2]}), dtypes=NUMBERS),
    unary(
        "abs",
        "The absolute value. Its gradient at 0 is 0.",
        Example({}, {"x": [-2, 0, 3], "grad_out": 1}, {"out": [2, 0, 3], "grad_x": [-1, 0, 1]}),
        dtypes=NUMBERS,
    ),
    unary(
        "sign",
        "-1, 0 or 1. NaN stays NaN.",
        Example({}, {"x": [-2, 0, 3]}, {"out": [-1, 0, 1]}),
        _sign,
        dtypes=NUMBERS,
    ),
    unary(
        "floor",
        "The greatest whole number that is not above `x`.",
        Example({}, {"x": [-0.5, 2.5]}, {"out": [-1, 2]}),
        lambda x: x.apply("floor") if is_float(x.dtype) else x,
        dtypes=NUMBERS,
    ),
    Op(
        "where",
        "`a` where `condition` holds and `b` elsewhere, with broadcasting.",
        inputs=(
            Input(
                "condition", "Bool, or integers where 0 is false.", (BOOL, *INTEGERS), Role.INDEX
            ),
            *_pair("The values where it holds.", "The values elsewhere.", (*NUMBERS, BOOL)),
        ),
        parameters=(),
        define=lambda condition, a, b: condition.astype(BOOLEAN).select(a, b, "where"),
        elementwise=True,
        example=Example({}, {"condition": [1, 0], "a": [5, 6], "b": -1}, {"out": [5, -1]}),
    ),
)
