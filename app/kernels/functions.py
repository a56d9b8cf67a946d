"""The scalar functions. Every element-wise kernel, on every device, is an expression over these.

A function's operands have one dtype, but for conditions, which are bool. It is never a half type:
those are only converted. Integers wrap.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from app.kernels.llvm import elementary, special
from app.kernels.llvm.code import Vec, select

Formula = Callable[..., Any]

# Random draws are those of SplitMix64, whose n-th value needs no earlier one.
_DRAW_STEP = 0x9E3779B97F4A7C15
_DRAW_MIXERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
DRAW_BITS = 53


class Function(NamedTuple):
    # Of arrays, in which floats are float64.
    numpy: Formula
    # Of LLVM vectors.
    cpu: Callable[..., Vec]
    # An expression, in which {0} is the first operand. It may call what functions.cuh defines.
    cuda: str
    # For each operand: its gradient, from the result's gradient, the result and the operands.
    # These are values of a graph. None, or no entry, says that no gradient passes.
    derivatives: tuple[Formula | None, ...] = ()
    gives_bool: bool = False


def _draw(key: Any, position: Any) -> Any:
    bits = position * _DRAW_STEP + key
    bits = (bits ^ bits >> 30) * _DRAW_MIXERS[0]
    bits = (bits ^ bits >> 27) * _DRAW_MIXERS[1]
    return (bits ^ bits >> 31) >> 64 - DRAW_BITS


def _times(a: Any, b: Any) -> Any:
    """For slopes that may overflow where their true value is finite."""
    return a.apply("absorbing_product", b)


def _absorbing_product(a: Vec, b: Vec) -> Vec:
    product = a * b
    return select(~product.equals(product) & a.equals(a) & b.equals(b), 0, product)


def _slope_in_base(g: Any, y: Any, base: Any, exponent: Any) -> Any:
    if (known := exponent.known) == 0:
        return None
    return _times(g, _times(exponent, base.power(exponent - 1 if known is None else known - 1)))


def _slope_in_exponent(g: Any, y: Any, base: Any, exponent: Any) -> Any:
    """The powers of 0 do not change with the exponent, and 0^0 counts among them."""
    flat = base.equals(0) & (exponent >= 0)
    return _times(g, _times(y, flat.select(1, base).apply("log")))


def _share_of_winner(g: Any, wins: Any, a: Any, b: Any) -> Any:
    return a.equals(b).select(g * 0.5, wins.select(g, 0))


def _extreme(relation: str, in_numpy: Formula, loses: Formula) -> Function:
    """NaN wins, and ties share the gradient."""
    return Function(
        in_numpy,
        lambda a, b: select(a.compare(relation, b) | a.compare("!=", a), a, b),
        f"{{0}} {relation} {{1}} || {{0}} != {{0}} ? {{0}} : {{1}}",
        (
            lambda g, y, a, b: _share_of_winner(g, ~loses(a, b), a, b),
            lambda g, y, a, b: _share_of_winner(g, ~loses(b, a), a, b),
        ),
    )


def _gaussian(x: Any, rate: Any) -> Any:
    return np.exp(-rate * np.asarray(x, np.longdouble) ** 2).astype(np.float64)


def _normal_cdf(x: Any) -> Any:
    """In the tail the rounding of x / sqrt(2) would show, so one step along the slope undoes it."""
    exact = np.clip(x, -40, 40) / -np.sqrt(np.longdouble(2))
    near = np.asarray(exact, np.float64)
    lost = (exact - near).astype(np.float64) * _gaussian(near, 1) / math.sqrt(math.pi)
    return np.vectorize(math.erfc, otypes=[float])(near) / 2 - lost


def _comparison(relation: str, in_numpy: Formula) -> Function:
    return Function(
        in_numpy, lambda a, b: a.compare(relation, b), f"{{0}} {relation} {{1}}", gives_bool=True
    )


FUNCTIONS: dict[str, Function] = {
    "copy": Function(np.asarray, lambda x: x, "{0}", (lambda g, y, x: g,)),
    "add": Function(
        np.add, Vec.__add__, "plus({0}, {1})", (lambda g, y, a, b: g, lambda g, y, a, b: g)
    ),
    "subtract": Function(
        np.subtract, Vec.__sub__, "minus({0}, {1})", (lambda g, y, a, b: g, lambda g, y, a, b: -g)
    ),
    "multiply": Function(
        np.multiply,
        Vec.__mul__,
        "times({0}, {1})",
        (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    ),
    # A product in which 0 times infinity is 0. NaN stays NaN.
    "absorbing_product": Function(
        lambda a, b: np.where(np.isnan(a * b) & ~np.isnan(a) & ~np.isnan(b), 0, a * b),
        _absorbing_product,
        "absorbing_product({0}, {1})",
        (lambda g, y, a, b: _times(g, b), lambda g, y, a, b: _times(g, a)),
    ),
    "divide": Function(
        np.divide,
        Vec.__truediv__,
        "{0} / {1}",
        (lambda g, y, a, b: g / b, lambda g, y, a, b: _times(-g, y / b)),
    ),
    "negative": Function(np.negative, Vec.__neg__, "negated({0})", (lambda g, y, x: -g,)),
    "abs": Function(
        np.abs,
        Vec.__abs__,
        "magnitude({0})",
        (lambda g, y, x: (x > 0).select(g, (x < 0).select(-g, 0)),),
    ),
    "relu": Function(
        lambda x: np.where(x <= 0, 0, x),
        lambda x: select(x <= 0, 0, x),
        "{0} <= 0 ? 0 : {0}",
        (lambda g, y, x: (y <= 0).select(0, g),),
    ),
    "pow": Function(
        np.power,
        elementary.power,
        "power({0}, {1})",
        (_slope_in_base, _slope_in_exponent),
    ),
    "sqrt": Function(
        np.sqrt, lambda x: x.intrinsic("sqrt"), "sqrt({0})", (lambda g, y, x: g / (y + y),)
    ),
    "exp": Function(np.exp, elementary.exp, "exp({0})", (lambda g, y, x: _times(g, y),)),
    "expm1": Function(
        np.expm1, elementary.expm1, "expm1({0})", (lambda g, y, x: _times(g, x.apply("exp")),)
    ),
    "log": Function(np.log, elementary.log, "log({0})", (lambda g, y, x: g / x,)),
    "log1p": Function(np.log1p, elementary.log1p, "log1p({0})", (lambda g, y, x: g / (x + 1),)),
    # In the tails these two have lost the digits of their slopes, so those come from `x`.
    "tanh": Function(
        np.tanh,
        elementary.tanh,
        "tanh({0})",
        (lambda g, y, x: g * (4 * (x + x).apply("sigmoid_slope")),),
    ),
    "sigmoid": Function(
        lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x))),
        elementary.sigmoid,
        "sigmoid({0})",
        (lambda g, y, x: g * x.apply("sigmoid_slope"),),
    ),
    "sigmoid_slope": Function(
        lambda x: (2 * np.cosh(x / 2)) ** -2,
        elementary.sigmoid_slope,
        "sigmoid_slope({0})",
        (lambda g, y, x: g * (y * (x * -0.5).apply("tanh")),),
    ),
    "softplus": Function(
        lambda x: np.logaddexp(x, 0),
        elementary.softplus,
        "({0} > 0 ? {0} : 0) + log1p(exp(-magnitude({0})))",
        (lambda g, y, x: g * x.apply("sigmoid"),),
    ),
    "sin": Function(np.sin, special.sin, "sin({0})", (lambda g, y, x: g * x.apply("cos"),)),
    "cos": Function(np.cos, special.cos, "cos({0})", (lambda g, y, x: g * -x.apply("sin"),)),
    # exp(-rate * x * x), for a rate that is a constant power of two.
    "gaussian": Function(
        _gaussian,
        special.gaussian,
        "gaussian({0}, {1})",
        (lambda g, y, x, rate: g * (y * (y.equals(0).select(0, x) * (rate * -2))),),
    ),
    "erf": Function(
        np.vectorize(math.erf, otypes=[float]),
        special.erf,
        "erf({0})",
        (lambda g, y, x: g * (x.apply("gaussian", 1) * (2 / math.sqrt(math.pi))),),
    ),
    "normal_cdf": Function(
        _normal_cdf,
        special.normal_cdf,
        "normal_cdf({0})",
        (lambda g, y, x: g * (x.apply("gaussian", 0.5) * (1 / math.sqrt(2 * math.pi))),),
    ),
    "maximum": _extreme(">", np.maximum, lambda a, b: a < b),
    "minimum": _extreme("<", np.minimum, lambda a, b: a > b),
    "floor": Function(np.floor, lambda x: x.intrinsic("floor"), "floor({0})"),
    # As Python's // and %. An integer divisor of 0 gives 0.
    "floor_divide": Function(
        np.floor_divide, lambda a, b: elementary.divided(a, b)[0], "floor_divide({0}, {1})"
    ),
    "remainder": Function(
        np.remainder,
        lambda a, b: elementary.divided(a, b)[1],
        "floor_remainder({0}, {1})",
        (lambda g, y, a, b: g, lambda g, y, a, b: _times(-g, a.apply("floor_divide", b))),
    ),
    "select": Function(
        np.where,
        select,
        "{0} ? {1} : {2}",
        (None, lambda g, y, c, a, b: c.select(g, 0), lambda g, y, c, a, b: c.select(0, g)),
    ),
    # As `select`, but its gradients remember which positions were not taken: see `Value.masked`.
    "where": Function(
        np.where,
        select,
        "{0} ? {1} : {2}",
        (None, lambda g, y, c, a, b: g.masked(c), lambda g, y, c, a, b: g.masked(~c)),
    ),
    "masked": Function(
        lambda c, x: np.where(c, x, 0),
        lambda c, x: select(c, x, 0),
        "{0} ? {1} : 0",
        (None, lambda g, y, c, x: g.masked(c)),
    ),
    "equal": _comparison("==", np.equal),
    "not_equal": _comparison("!=", np.not_equal),
    "less": _comparison("<", np.less),
    "less_equal": _comparison("<=", np.less_equal),
    "and": Function(np.logical_and, Vec.__and__, "{0} && {1}"),
    "or": Function(np.logical_or, lambda a, b: a | b, "{0} || {1}"),
    "bitwise_and": Function(np.bitwise_and, Vec.__and__, "{0} & {1}"),
    "bitwise_or": Function(np.bitwise_or, lambda a, b: a | b, "{0} | {1}"),
    "bitwise_xor": Function(np.bitwise_xor, Vec.__xor__, "{0} ^ {1}"),
    "not": Function(np.logical_not, Vec.__invert__, "!{0}"),
    # Of a uint64 key and position.
    "draw": Function(_draw, _draw, "draw({0}, {1})"),
}
