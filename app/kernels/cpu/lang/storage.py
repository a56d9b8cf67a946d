"""Between stored elements and the type that they are computed in, for scalars and vectors.

Half types go by bit operations: LLVM's own conversions call a library function that the JIT lacks
on processors without F16C.
"""

from functools import partial
from typing import Any

from llvmlite import ir

from app.kernels.cpu.lang.types import I32, I64, constant, shaped

_F32_INFINITY = 0x7F800000
# The exponent biases of float32 and float16 differ by this, in place.
_REBIAS = (127 - 15) << 23
_F16_SMALLEST_NORMAL = (127 - 14) << 23
_F16_OVERFLOW = (127 + 16) << 23
_ONE_HALF = 126 << 23


def decoded(builder: Any, element: str, stored: Any) -> Any:
    if element == "int32":
        return builder.sext(stored, shaped(I64, stored))
    if element not in ("float16", "bfloat16"):
        return stored
    bits = builder.zext(stored, shaped(I32, stored))
    widened = (
        _from_float16(builder, bits)
        if element == "float16"
        else builder.shl(bits, constant(bits.type, 16))
    )
    return builder.bitcast(widened, shaped(ir.FloatType(), stored))


def encoded(builder: Any, element: str, real: Any) -> Any:
    """Floats round to nearest, ties to even; integers wrap."""
    if element == "int32":
        return builder.trunc(real, shaped(I32, real))
    if element not in ("float16", "bfloat16"):
        return real
    narrow = _to_float16 if element == "float16" else _to_bfloat16
    bits = narrow(builder, builder.bitcast(real, shaped(I32, real)))
    return builder.trunc(bits, shaped(ir.IntType(16), real))


def _plus_half(builder: Any, bits: Any, sign: float) -> Any:
    """Add or subtract 0.5 as floats. At 0.5, float32's last bit is a float16 subnormal's."""
    real = builder.bitcast(bits, shaped(ir.FloatType(), bits))
    return builder.bitcast(builder.fadd(real, constant(real.type, sign * 0.5)), bits.type)


def _rounded_shift(builder: Any, bits: Any, places: int) -> Any:
    number = partial(constant, bits.type)
    odd = builder.and_(builder.lshr(bits, number(places)), number(1))
    nudged = builder.add(builder.add(bits, number((1 << places - 1) - 1)), odd)
    return builder.lshr(nudged, number(places))


def _from_float16(builder: Any, bits: Any) -> Any:
    number = partial(constant, bits.type)
    magnitude = builder.and_(bits, number(0x7FFF))
    normal = builder.add(builder.shl(magnitude, number(13)), number(_REBIAS))
    special = builder.or_(normal, number(_F32_INFINITY))
    subnormal = _plus_half(builder, builder.or_(magnitude, number(_ONE_HALF)), -1)
    result = builder.select(builder.icmp_signed("<", magnitude, number(0x400)), subnormal, normal)
    result = builder.select(builder.icmp_signed(">=", magnitude, number(0x7C00)), special, result)
    return builder.or_(result, builder.shl(builder.xor(bits, magnitude), number(16)))


def _to_float16(builder: Any, bits: Any) -> Any:
    number = partial(constant, bits.type)
    magnitude = builder.and_(bits, number(0x7FFFFFFF))
    result = _rounded_shift(builder, builder.sub(magnitude, number(_REBIAS)), 13)
    subnormal = builder.sub(_plus_half(builder, magnitude, 1), number(_ONE_HALF))
    for comparison, border, replacement in (
        ("<", _F16_SMALLEST_NORMAL, subnormal),
        (">=", _F16_OVERFLOW, number(0x7C00)),
        (">", _F32_INFINITY, number(0x7E00)),
    ):
        applies = builder.icmp_signed(comparison, magnitude, number(border))
        result = builder.select(applies, replacement, result)
    return builder.or_(result, builder.lshr(builder.xor(bits, magnitude), number(16)))


def _to_bfloat16(builder: Any, bits: Any) -> Any:
    real = builder.bitcast(bits, shaped(ir.FloatType(), bits))
    is_nan = builder.fcmp_unordered("uno", real, real)
    return builder.select(is_nan, constant(bits.type, 0x7FC0), _rounded_shift(builder, bits, 16))
