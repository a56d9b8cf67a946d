"""The sine, the cosine and the normal distribution, of vectors."""

import math

from app.kernels.llvm.code import Vec, multiply_add, select
from app.kernels.llvm.conversion import convert
from app.kernels.llvm.elementary import exp, polynomial

# Pi in two parts. The first has 31 bits, so that its product with a count of half turns is exact.
_PI_HEAD = math.floor(math.pi * 2**29) / 2**29
# The sine of the float nearest to pi is what that float lacks.
_PI_TAIL = (math.pi - _PI_HEAD) + math.sin(math.pi)
_LARGEST_REDUCED = 2.0**20
_SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in range(8)]

# With u = (a - 4) / (a + 4), these polynomials in u give (a + 4) exp(a^2 / 2) P(X > a). Each is
# mpmath's `chebyfit` of that, for `a` from 0 to where the dtype underflows: 15 and 40.
_TAILS = {
    "float32": (
        0.755285139, -0.607896594, 0.387136683, -0.186523307, 0.0604061855, -0.00752540242,
        -0.00352097282, 0.00156688169, 0.000188996519, -0.000125558386,
    ),
    "float64": (
        0.7552851304157515, -0.6078966419718917, 0.38713740074221936, -0.1865218579596934,
        0.06039657489067665, -0.007540188965625017, -0.0034796923618040597, 0.0016308184424805887,
        0.00013334424978358428, -0.00023109482414997105, -1.9078434059248706e-06,
        3.51442149682578e-05, 7.149308325478401e-07, -5.919013186154044e-06,
        -6.249906995369785e-07, 1.0200713392568465e-06, 2.6354310560684456e-07,
        -1.546196819122192e-07, -7.634712843441086e-08, 1.4842390072751344e-08,
        1.3976528155950821e-08, -1.015295717649618e-11, -9.990624160023276e-10,
    ),
}  # fmt: skip
_LAST_TAIL = 40
# Nearer to 0 than this, erf is its Taylor series, of so many terms.
_ERF_SERIES_REACH, _ERF_TERMS = 0.75, {"float32": 8, "float64": 15}
# The integer type of a float's bits, and a mask that keeps the upper half of its digits.
_UPPER_DIGITS = {"float32": ("int32", -(1 << 12)), "float64": ("int64", -(1 << 27))}


def sin(x: Vec) -> Vec:
    return _wave(x, "sin")


def cos(x: Vec) -> Vec:
    return _wave(x, "cos")


def _wave(x: Vec, name: str) -> Vec:
    """The C library does float64, and angles too large to be reduced here."""
    if x.dtype == "float64":
        return x.intrinsic(name)
    # Both are the sine of the distance to their nearest zero, with a sign that alternates.
    wide, shift = convert(x, "float64"), 0.5 * (name == "cos")
    rounder = wide.like(1.5 * 2.0**52)
    rounded = multiply_add(wide, 1 / math.pi, shift) + rounder
    zero = rounded - rounder - shift
    rest = multiply_add(zero, -_PI_TAIL, multiply_add(zero, -_PI_HEAD, wide))
    value = (rest * polynomial(rest * rest, _SINE)).view("int64") ^ rounded.view("int64") << 63
    result = x.code.variable(convert(value.view("float64"), x.dtype))
    huge = abs(x) > _LARGEST_REDUCED
    with x.code.when(_any(huge)):
        result.set(select(huge, convert(wide.intrinsic(name), x.dtype), result.get()))
    return result.get()


def _any(flags: Vec) -> Vec:
    if not flags.lanes:
        return flags
    return flags.code.call(f"llvm.vector.reduce.or.v{flags.lanes}i1", flags.lane(0), flags)


def gaussian(x: Vec, rate: Vec | float) -> Vec:
    """exp(-rate * x * x) for a power of two, with what the rounding of the square has lost."""
    integer, mask = _UPPER_DIGITS[x.dtype]
    x = select(abs(x) > _LAST_TAIL, _LAST_TAIL, x)
    head, square = (x.view(integer) & mask).view(x.dtype), x * x
    lost = multiply_add(x - head, x + head, head * head - square)
    return exp(-square * rate, -lost * rate)


def _scaled_tail(a: Vec) -> Vec:
    """exp(a^2 / 2) P(X > a), for `a` of 0 or more."""
    a = select(a > _LAST_TAIL, _LAST_TAIL, a)
    inverse = 1 / (a + 4)
    return polynomial((a - 4) * inverse, _TAILS[a.dtype]) * inverse


def normal_cdf(x: Vec) -> Vec:
    tail = gaussian(x, 0.5) * _scaled_tail(abs(x))
    return select(x > 0, 1 - tail, tail)


def erf(x: Vec) -> Vec:
    series = [
        2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1))
        for n in range(_ERF_TERMS[x.dtype])
    ]
    far = multiply_add(gaussian(x, 1), _scaled_tail(abs(x) * math.sqrt(2)) * -2, 1)
    near = x * polynomial(x * x, series)
    return select(abs(x) < _ERF_SERIES_REACH, near, far.intrinsic("copysign", x))
