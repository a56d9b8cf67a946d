"""Exponentials and logarithms of vectors, to about one unit in the last place."""

import math
from typing import Any, NamedTuple

from numba.extending import overload

from app.kernels.cpu.lang.kernel import OPTIONS, inline
from app.kernels.cpu.lang.vectors import Vec, like, multiply_add, reinterpret, select

# ln 2 in two parts. The first is short, so that its product with an exponent is exact.
_LN2_HEAD = 355 / 512
_LN2_TAIL = -2.1219444005469058e-4
_LOG2_E = 1 / math.log(2)
# The power of two is built this much too large and the polynomial this much too small, so that
# their product reaches the subnormal numbers.
_HEADROOM = 60
_HIGHEST = 40


class _Format(NamedTuple):
    fraction_bits: int
    exponent_bias: int
    terms: int
    underflow: float


_FORMATS = {
    "float32": _Format(23, 127, 8, -104.0),
    "float64": _Format(52, 1023, 14, -745.2),
}


def _exp_sum(value: Vec, correction: Vec) -> Vec:
    """exp(value + correction), for a tiny correction and a value up to half the overflow."""
    raise TypeError("only kernels can call this")


@overload(_exp_sum, jit_options=OPTIONS | {"forceinline": True}, strict=False)
def _exp_sum_for(value: Any, correction: Any) -> Any:
    fraction_bits, exponent_bias, terms, underflow = _FORMATS[value.element]
    # Adding this rounds to a whole number, and leaves the biased exponent in the low bits.
    rounder = 1.5 * 2.0**fraction_bits + exponent_bias + _HEADROOM
    series = tuple(2.0**-_HEADROOM / math.factorial(power) for power in reversed(range(terms)))

    def compute(value: Vec, correction: Vec) -> Vec:
        rounded = multiply_add(value, _LOG2_E, rounder)
        exponent = rounded - rounder
        rest = multiply_add(exponent, -_LN2_HEAD, value)
        rest += multiply_add(exponent, -_LN2_TAIL, correction)
        polynomial = like(value, series[0])
        for place in range(1, terms):
            polynomial = multiply_add(polynomial, rest, series[place])
        power = reinterpret(reinterpret(rounded) << fraction_bits)
        return select(value < underflow, 0, polynomial * power)

    return compute


@inline
def exp_difference(value: Vec, top: Vec) -> Vec:
    """exp(value - top) for value <= top, as if the subtraction were exact.

    Its rounding error alone would cost a float32 result 1e-6 at a distance of 20.
    """
    difference = value - top
    minus_top = 0 - top
    larger = select(value < minus_top, value, minus_top)
    smaller = select(value > minus_top, value, minus_top)
    return _exp_sum(difference, smaller - (difference - larger))


@inline
def exp(value: Vec) -> Vec:
    """exp(value) for a logarithm of a probability. Values above 40, which none is, give NaN."""
    return select(value > _HIGHEST, math.nan, _exp_sum(value, like(value, 0)))


_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
_ATANH_SERIES = tuple(2 / power for power in range(21, 0, -2))


@inline
def log1p(value: Vec) -> Vec:
    """log(1 + value) for a float64 vector of finite values that are not negative."""
    whole = value + 1
    exponent = (reinterpret(whole) - _SQRT_HALF_BITS) >> 52
    mantissa = reinterpret(reinterpret(whole) - (exponent << 52))
    excess = select(exponent == 0, value, mantissa - 1)
    ratio = excess / (excess + 2)
    square = ratio * ratio
    polynomial = like(whole, _ATANH_SERIES[0])
    for place in range(1, len(_ATANH_SERIES)):
        polynomial = multiply_add(polynomial, square, _ATANH_SERIES[place])
    return multiply_add(like(whole, exponent), 1 / _LOG2_E, ratio * polynomial)
