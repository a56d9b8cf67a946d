"""From any dtype to any other.

Half types go by bit operations: LLVM's own conversions call a library function that the JIT lacks
on processors without F16C.
"""

from app.kernels.llvm.code import Vec, bits_of, select
from app.tensors import HALVES

_INFINITY = 0x7F800000
# The exponent biases of float32 and float16 differ by this, in place.
_REBIAS = (127 - 15) << 23
# At one half, the last bit of a float32 is worth that of a subnormal float16.
_ONE_HALF = 126 << 23


def convert(x: Vec, dtype: str) -> Vec:
    """A float becomes an integer by cutting toward 0 and clamping, and NaN becomes 0."""
    if x.dtype == dtype:
        return x
    if x.dtype in HALVES:
        return convert(_widened(x), dtype)
    if dtype in HALVES:
        return _narrowed(convert(x, "float32"), dtype)
    if dtype == "bool":
        return x.compare("!=", 0)
    like = x.code.constant(0, dtype, x.lanes)
    if x.is_float and like.is_float:
        return x.cast("fpext" if dtype == "float64" else "fptrunc", dtype)
    if x.is_float:
        name = "fptoui" if like.is_unsigned else "fptosi"
        return x.code.call(f"llvm.{name}.sat.{like.suffix}.{x.suffix}", like, x)
    if like.is_float:
        return x.cast("uitofp" if x.is_unsigned else "sitofp", dtype)
    if bits_of(dtype) < bits_of(x.dtype):
        return x.cast("trunc", dtype)
    return x.cast("zext" if x.is_unsigned else "sext", dtype)


def _widened(half: Vec) -> Vec:
    bits = half.cast("zext", "int32")
    if half.dtype == "bfloat16":
        whole: Vec = bits << 16
        return whole.view("float32")
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + _REBIAS
    subnormal = ((magnitude | _ONE_HALF).view("float32") - 0.5).view("int32")
    whole = select(magnitude < 0x400, subnormal, normal)
    whole = select(magnitude >= 0x7C00, normal | _INFINITY, whole) | (bits ^ magnitude) << 16
    return whole.view("float32")


def _shifted_to_nearest_even(bits: Vec, places: int) -> Vec:
    shifted: Vec = (bits + ((1 << places - 1) - 1) + (bits >> places & 1)) >> places
    return shifted


def _narrowed(x: Vec, dtype: str) -> Vec:
    bits = x.view("uint32")
    if dtype == "bfloat16":
        return select(x.equals(x), _shifted_to_nearest_even(bits, 16), 0x7FC0).cast("trunc", dtype)
    magnitude = bits & 0x7FFFFFFF
    half = _shifted_to_nearest_even(magnitude - _REBIAS, 13)
    subnormal = (magnitude.view("float32") + 0.5).view("uint32") - _ONE_HALF
    half = select(magnitude < (127 - 14) << 23, subnormal, half)
    half = select(magnitude >= (127 + 16) << 23, 0x7C00, half)
    half = select(magnitude > _INFINITY, 0x7E00, half) | (bits ^ magnitude) >> 16
    return half.cast("trunc", dtype)
