"""Elementary functions of vectors, to a unit or two in the last place over their whole range."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from app.kernels.llvm.code import Vec, multiply_add, select
from app.kernels.llvm.conversion import convert

# ln 2 in two parts. The first is short, so that its product with an exponent is exact.
_LN2_HEAD = 355 / 512
_LN2_TAIL = -2.1219444005469058e-4
# Farther from 0 than this, exp(x) - 1 loses less than two bits.
_NEAR_ZERO = 0.35
_SUBNORMAL_SHIFT = 60


class _Format(NamedTuple):
    integer: str
    fraction_bits: int
    bias: int
    exp_terms: int
    log_terms: int
    underflow: float
    overflow: float
    sqrt_half_bits: int


_FORMATS = {
    "float32": _Format("int32", 23, 127, 8, 5, -104.0, 89.0, 0x3F3504F3),
    "float64": _Format("int64", 52, 1023, 14, 11, -745.2, 710.0, 0x3FE6A09E667F3BCD),
}


def polynomial(x: Vec, coefficients: Sequence[float]) -> Vec:
    """The constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = multiply_add(total, x, coefficient)
    return total


def exp(x: Vec, correction: Vec | float = 0) -> Vec:
    """`correction` is a tiny addition to `x` that its precision cannot hold."""
    form = _FORMATS[x.dtype]
    # These lanes are computed as 0, since subnormal numbers are slow.
    vanishes = x < form.underflow
    x = select(vanishes, 0, select(x > form.overflow, form.overflow, x))
    # Adding this rounds to a whole number, and leaves that in the low bits.
    rounder = x.like(1.5 * 2.0**form.fraction_bits)
    rounded = multiply_add(x, 1 / math.log(2), rounder)
    exponent = rounded - rounder
    rest = multiply_add(exponent, -_LN2_HEAD, x) + multiply_add(exponent, -_LN2_TAIL, correction)
    result = polynomial(rest, [1 / math.factorial(n) for n in range(form.exp_terms)])
    # The power of two comes in two halves, as the whole may be no normal number.
    whole = rounded.view(form.integer) - rounder.view(form.integer)
    for half in (whole >> 1, whole - (whole >> 1)):
        result *= (half + form.bias << form.fraction_bits).view(x.dtype)
    return select(vanishes, 0, result)


def expm1(x: Vec) -> Vec:
    series = [1 / math.factorial(n + 1) for n in range(_FORMATS[x.dtype].exp_terms)]
    return select(abs(x) < _NEAR_ZERO, polynomial(x, series) * x, exp(x) - 1)


def log(x: Vec) -> Vec:
    form = _FORMATS[x.dtype]
    subnormal = x < 2.0 ** (1 - form.bias)
    bits = select(subnormal, x * 2.0**_SUBNORMAL_SHIFT, x).view(form.integer)
    shift = bits - form.sqrt_half_bits >> form.fraction_bits
    excess = (bits - (shift << form.fraction_bits)).view(x.dtype) - 1
    exponent = convert(convert(shift, "int32"), x.dtype)
    exponent = select(subnormal, exponent - _SUBNORMAL_SHIFT, exponent)
    # log(1 + e) is 2 atanh(r), arranged so that its largest term is e itself, which is exact.
    ratio = excess / (excess + 2)
    square = ratio * ratio
    series = square * polynomial(square, [2 / (2 * n + 3) for n in range(form.log_terms)])
    small = multiply_add(ratio, series - excess, exponent * _LN2_TAIL)
    result = multiply_add(exponent, _LN2_HEAD, excess + small)
    result = select(x < math.inf, result, x)
    return select(x < 0, math.nan, select(x.equals(0), -math.inf, result))


def log1p(x: Vec) -> Vec:
    whole = x + 1
    lost = select((whole > 0) & (whole < math.inf), (x - (whole - 1)) / whole, 0)
    return select(whole.equals(1), x, log(whole) + lost)


def tanh(x: Vec) -> Vec:
    less_one = expm1(abs(x) * -2)
    magnitude: Vec = less_one / (less_one + 2)
    return magnitude.intrinsic("copysign", x)


def sigmoid(x: Vec) -> Vec:
    decay = exp(-abs(x))
    result: Vec = select(x < 0, decay, 1) / (decay + 1)
    return result


def sigmoid_slope(x: Vec) -> Vec:
    decay = exp(-abs(x))
    result: Vec = decay / ((decay + 1) * (decay + 1))
    return result


def softplus(x: Vec) -> Vec:
    return select(x > 0, x, 0) + log1p(exp(-abs(x)))


def divided(a: Vec, b: Vec) -> tuple[Vec, Vec]:
    """The quotient, rounded down, and the remainder, which has the sign of `b`."""
    a, b = a.paired(b)
    if a.is_float:
        rest = a.emit(f"frem {a}, {b.name}")
        whole = (a - rest) / b
    else:
        # The processor traps on a divisor of 0, and on -1 under the least integer.
        negates = b.equals(0 if b.is_unsigned else -1)
        safe = select(b.equals(0) | negates, 1, b)
        whole = a.emit(f"{'udiv' if a.is_unsigned else 'sdiv'} {a}, {safe.name}")
        rest = a - whole * safe
        whole = select(b.equals(0), 0, select(negates, -a, whole))
    overshot = ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))
    whole, rest = select(overshot, whole - 1, whole), select(overshot, rest + b, rest)
    if a.is_float:
        return select(b.equals(0), a / b, whole.intrinsic("rint")), rest.intrinsic("copysign", b)
    return whole, rest


def power(base: Vec, exponent: Vec) -> Vec:
    if not base.is_float:
        return _integer_power(base, exponent)
    if base.dtype == "float64":
        return base.intrinsic("pow", exponent)
    # In float64, the error of the logarithm does not reach the last bit of a float32.
    size = abs(base)
    product = convert(exponent, "float64") * log(convert(size, "float64"))
    result = convert(exp(product), base.dtype)
    result = select(size.equals(1) & exponent.equals(exponent), 1, result)
    whole, half = exponent.intrinsic("floor").equals(exponent), exponent * 0.5
    odd = whole & ~half.intrinsic("floor").equals(half)
    result = select(odd, result.intrinsic("copysign", base), result)
    result = select((base < 0) & (size < math.inf) & ~whole, math.nan, result)
    return select(exponent.equals(0) | base.equals(1), 1, result)


def _integer_power(base: Vec, exponent: Vec) -> Vec:
    """By squaring. It wraps, and the exponent is not negative."""
    code = base.code
    result, square, rest = map(code.variable, (base.like(1), base, exponent))

    def any_left() -> Vec:
        left = rest.get()
        return code.call(f"llvm.vector.reduce.or.{left.suffix}", left.lane(0), left) > 0

    with code.repeating(any_left):
        result.set(select((rest.get() & 1).equals(1), result.get() * square.get(), result.get()))
        square.set(square.get() * square.get())
        rest.set(rest.get() >> 1)
    return result.get()
