"""Rows for element-wise operators, and for Python's arithmetic on sizes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from gradwire.torch._patterns import segment_mean, segment_softmax
from gradwire.torch._rows import ROWS, Builder, Unsupported, Value, row
from gradwire.torch._steps import Step


def _unary(op: str, b: Builder, x: Value) -> Step:
    return b.unary(op, b.cast(x))


def _binary(op: str, b: Builder, x: Any, y: Any) -> Step:
    if b.dtype == torch.bool:
        op = {"multiply": "logical_and", "minimum": "logical_and"}.get(op, "logical_or")
    return b.binary(op, b.cast(x), b.cast(y))


def _compare(op: str, b: Builder, x: Value, y: Any) -> Step:
    def example(each: Any) -> Any:
        if isinstance(each, Step):
            return 1.0 if each.dtype.is_floating_point else 1
        return torch.empty([0][: each.rank], dtype=each.dtype) if isinstance(each, Value) else each

    dtype = torch.result_type(example(x), example(y))
    return b.binary(op, b.cast(x, dtype), b.cast(y, dtype))


def _logical(op: str, b: Builder, *operands: Any) -> Step:
    return b.add(
        op, dict(zip("x" if len(operands) == 1 else "ab", map(b.cast, operands), strict=True))
    )


for _name in (
    "abs", "cos", "erf", "exp", "expm1", "floor", "log", "log1p", "relu", "silu",
    "sin", "sqrt",
):  # fmt: skip
    row(_name)(partial(_unary, _name))
row("neg")(partial(_unary, "negative"))
for _names, _op in {
    "mul.Tensor mul.Scalar": "multiply",
    "pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar": "pow",
    "remainder.Tensor remainder.Scalar": "remainder",
    "floor_divide": "floor_divide",
    "maximum": "maximum",
    "minimum": "minimum",
}.items():
    row(_names)(partial(_binary, _op))
_COMPARISONS = {
    "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater",
    "ge": "greater_equal",
}  # fmt: skip
for _name, _op in _COMPARISONS.items():
    row(f"{_name}.Tensor {_name}.Scalar")(partial(_compare, _op))
for _name, _op in {"and": "logical_and", "or": "logical_or", "xor": "not_equal"}.items():
    row(f"logical_{_name}")(partial(_logical, _op))
    row(f"bitwise_{_name}.Tensor bitwise_{_name}.Scalar")(partial(_logical, f"bitwise_{_name}"))
row("logical_not")(partial(_logical, "logical_not"))
row("bitwise_not")(partial(_logical, "bitwise_invert"))

_FORMULAS: dict[str, Callable[[Builder, Step], Step]] = {
    "reciprocal": lambda b, x: b.binary("divide", 1, x),
    "rsqrt": lambda b, x: b.binary("divide", 1, b.unary("sqrt", x)),
    "log2": lambda b, x: b.binary("divide", b.unary("log", x), math.log(2)),
    "log10": lambda b, x: b.binary("divide", b.unary("log", x), math.log(10)),
    "exp2": lambda b, x: b.binary("pow", 2, x),
    "tan": lambda b, x: b.binary("divide", b.unary("sin", x), b.unary("cos", x)),
    "sinh": lambda b, x: _half_sum(b, "expm1", x, -1),
    "cosh": lambda b, x: _half_sum(b, "exp", x, 1),
    "atanh": lambda b, x: _half_sum(b, "log1p", x, -1),
    "asinh": lambda b, x: _asinh(b, x),
    "acosh": lambda b, x: _acosh(b, x),
    "atan": lambda b, x: _atan2(b, x, b.full((), 1)),
    "asin": lambda b, x: _asin(b, x),
    "acos": lambda b, x: b.binary("multiply", _atan2(b, *_roots_around_1(b, x)), 2),
    "sign": lambda b, x: _sign(b, x),
    "tanh": lambda b, x: _flat_at_1(b, b.unary("tanh", x)),
    "sigmoid": lambda b, x: _sigmoid(b, x),
    "hardsigmoid": lambda b, x: _hardsigmoid(b, x),
    "hardswish": lambda b, x: b.binary("multiply", x, _hardsigmoid(b, x)),
    "ceil": lambda b, x: _ceil(b, x),
    "trunc": lambda b, x: _trunc(b, x),
    "round": lambda b, x: _round(b, x),
}
for _name, _formula in _FORMULAS.items():
    row(_name)(partial(lambda formula, b, x: formula(b, b.cast(x)), _formula))


def _half_sum(b: Builder, op: str, x: Step, sign: int) -> Step:
    both = b.binary("add", b.unary(op, x), b.unary(op, b.unary("negative", x)), alpha=sign)
    return b.binary("multiply", both, 0.5)


def _asinh(b: Builder, x: Step) -> Step:
    """In a form that neither cancels near 0 nor overflows."""
    sign = b.where(b.binary("less", x, 0), b.full((), -1), 1)
    size = b.binary("multiply", x, sign)
    square, inverse = (b.binary("pow", size, power) for power in (2, -2))
    root, other_root = (b.unary("sqrt", b.binary("add", each, 1)) for each in (square, inverse))
    rest = b.binary("divide", square, b.binary("add", root, 1))
    small = b.unary("log1p", b.binary("add", size, rest))
    large = b.binary("add", b.unary("log", size), b.unary("log1p", other_root))
    return b.binary("multiply", b.where(b.binary("greater", size, 1), large, small), sign)


def _acosh(b: Builder, x: Step) -> Step:
    half = b.unary("sqrt", b.binary("multiply", b.binary("subtract", x, 1), 0.5))
    return b.binary("multiply", _asinh(b, half), 2)


def _sign(b: Builder, x: Step) -> Step:
    return x if x.dtype == torch.bool else b.where(b.unary("isnan", x), 0, b.unary("sign", x))


def _flat_at_1(b: Builder, y: Step) -> Step:
    """PyTorch's slope is 0 where a result rounds to 1 or -1. The server's is exact.

    A loss such as `log(1 - y + 1e-15)` would make a huge gradient of that.
    """
    return b.where(b.binary("equal", b.unary("abs", y), 1), b.unary("stop_gradient", y), y)


def _sigmoid(b: Builder, x: Step) -> Step:
    """PyTorch's slope has the rounded `1 - y`, which a loss divides by. A gate needs less care."""
    y = b.unary("sigmoid", x)
    if b.users == {torch.ops.aten.mul.Tensor}:
        return _flat_at_1(b, y)
    rest, exact = b.binary("subtract", 1, y), b.unary("sigmoid", b.unary("negative", x))
    ratio = b.where(b.binary("equal", rest, 0), 0, b.binary("divide", rest, exact))
    scaled_y = b.binary("multiply", y, b.unary("stop_gradient", ratio))
    return b.add("saved", {"x": scaled_y, "value": b.unary("stop_gradient", y)})


def _roots_around_1(b: Builder, x: Step) -> list[Step]:
    return [b.unary("sqrt", b.binary(op, 1, x)) for op in ("subtract", "add")]


def _asin(b: Builder, x: Step) -> Step:
    """By the half angle, so that the gradient at the ends is infinite and not NaN."""
    cosine = b.binary("multiply", *_roots_around_1(b, x))
    return b.binary("multiply", _atan2(b, x, b.binary("add", cosine, 1)), 2)


def _atan2(b: Builder, y: Any, x: Any) -> Any:
    """Each round adds the tangent of the angle that is left, and so cubes the error."""

    def sign_of(v: Step) -> Step:
        is_negative = b.binary("less", b.binary("add", v, b.binary("divide", 1, v)), 0)
        return b.where(is_negative, b.full((), -1, torch.float64), 1)

    y, x = b.cast(y, torch.float64), b.cast(x, torch.float64)
    height, width = b.unary("abs", y), b.unary("abs", x)
    steep = b.binary("greater", height, width)
    slope = b.binary("divide", b.where(steep, x, y), b.where(steep, y, x))
    # Two zeros or two infinities have no quotient, but they have an angle.
    undefined = b.binary("logical_and", b.unary("isnan", slope), b.binary("equal", height, width))
    limit = b.where(b.binary("equal", x, 0), 0, b.binary("multiply", sign_of(y), sign_of(x)))
    slope = b.where(undefined, limit, slope)
    angle = b.binary("multiply", b.unary("stop_gradient", slope), math.pi / 4)
    for _ in range(3):
        tangent = b.binary("divide", b.unary("sin", angle), b.unary("cos", angle))
        below = b.binary("add", b.binary("multiply", slope, tangent), 1)
        left = b.binary("divide", b.binary("subtract", slope, tangent), below)
        angle = b.binary("add", angle, left)
    half_turn = b.binary("multiply", sign_of(y), math.pi)
    flat = b.where(b.binary("less", sign_of(x), 0), b.binary("add", angle, half_turn), angle)
    upright = b.binary("subtract", b.binary("multiply", half_turn, 0.5), angle)
    return b.cast(b.where(steep, upright, flat))


row("atan2")(_atan2)


def _hardsigmoid(b: Builder, x: Step) -> Step:
    """Unlike `clip`, `hardtanh` passes no gradient at its bounds."""
    return b.binary("divide", b.binary("add", _hardtanh(b, x, -3, 3), 3), 6)


def _ceil(b: Builder, x: Step) -> Step:
    return b.unary("negative", b.unary("floor", b.unary("negative", x)))


def _trunc(b: Builder, x: Step) -> Step:
    return b.where(b.binary("less", x, 0), _ceil(b, x), b.unary("floor", x))


def _round(b: Builder, x: Step) -> Step:
    """A half goes to the even neighbour."""
    floor = b.unary("floor", x)
    rest, odd = (
        b.binary("subtract", x, floor),
        b.binary("equal", b.binary("remainder", floor, 2), 1),
    )
    up = b.where(odd, b.binary("greater_equal", rest, 0.5), b.binary("greater", rest, 0.5))
    return b.binary("add", floor, b.cast(up, x.dtype))


def scaled(b: Builder, x: Any, factor: Any) -> Any:
    if factor == 1:
        return x
    if isinstance(x, int | float) and isinstance(factor, int | float):
        return x * factor
    return b.binary("multiply", x, b.cast(factor))


@row("add.Tensor add.Scalar")
def _add(b: Builder, x: Any, y: Any, alpha: Any = 1) -> Step:
    return _binary("add", b, x, scaled(b, b.cast(y), alpha))


@row("sub.Tensor sub.Scalar")
def _sub(b: Builder, x: Any, y: Any, alpha: Any = 1) -> Step:
    return _binary("subtract", b, x, scaled(b, b.cast(y), alpha))


@row("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode")
def _div(b: Builder, x: Any, y: Any, rounding_mode: str | None = None) -> Step:
    if rounding_mode == "floor":
        return _binary("floor_divide", b, x, y)
    if rounding_mode == "trunc" and not b.dtype.is_floating_point:
        return b.binary("floor_divide", b.binary("subtract", b.cast(x), _fmod(b, x, y)), b.cast(y))
    if rounding_mode == "trunc":
        return _trunc(b, _binary("divide", b, x, y))
    both = isinstance(x, Value) and isinstance(y, Value) and x.dtype == y.dtype == b.dtype
    whole = both and (segment_softmax(b, x, y) or segment_mean(b, x, y))
    return whole or _binary("divide", b, x, y)


@row("fmod.Tensor fmod.Scalar")
def _fmod(b: Builder, x: Any, y: Any) -> Step:
    x, y = b.cast(x), b.cast(y)
    divisor = b.unary("abs", y) if isinstance(y, Step) else abs(y)
    negated = b.unary("negative", b.binary("remainder", b.unary("negative", x), divisor))
    return b.where(b.binary("less", x, 0), negated, b.binary("remainder", x, divisor))


@row("where.self")
def _where(b: Builder, condition: Value, x: Value, y: Value) -> Step:
    return b.where(condition, b.cast(x), b.cast(y))


@row("clamp clamp.Tensor")
def _clamp(b: Builder, x: Value, min: Any = None, max: Any = None) -> Step:
    out: Step = b.cast(x)
    if not any(isinstance(bound, Value | Step) for bound in (min, max)):
        return b.unary("clip", out, min=min, max=max)
    # At a bound the whole gradient goes to x, which `maximum` would split.
    for bound, beyond in ((b.cast(min), "less"), (b.cast(max), "greater")):
        if bound is not None:
            replaced = b.binary(beyond, out, bound)
            if isinstance(bound, Step):
                replaced = b.binary("logical_or", replaced, b.unary("isnan", bound))
            out = b.where(replaced, bound, out)
    return out


@row("hardtanh")
def _hardtanh(b: Builder, x: Any, min_val: float = -1, max_val: float = 1) -> Step:
    below = b.where(b.binary("greater_equal", x, max_val), max_val, x)
    return b.where(b.binary("less_equal", x, min_val), min_val, below)


@row("leaky_relu")
def _leaky_relu(b: Builder, x: Value, negative_slope: float = 0.01) -> Step:
    return b.unary("leaky_relu", x, slope=negative_slope)


@row("gelu")
def _gelu(b: Builder, x: Value, approximate: str = "none") -> Step:
    return b.unary("gelu", x, approximate=approximate)


@row("elu")
def _elu(b: Builder, x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    if alpha == input_scale == 1:
        return scaled(b, b.unary("elu", x), scale)
    below = scaled(b, b.unary("expm1", scaled(b, x, input_scale)), alpha)
    return scaled(b, b.where(b.binary("greater", x, 0), x, below), scale)


@row("softplus")
def _softplus(b: Builder, x: Value, beta: float = 1, threshold: float = 20) -> Step:
    inner = scaled(b, x, beta)
    curved = scaled(b, b.unary("softplus", inner), 1 / beta)
    return b.where(b.binary("greater", inner, threshold), x, curved)


@row("log_sigmoid")
def _log_sigmoid(b: Builder, x: Value) -> Step:
    return b.unary("negative", b.unary("softplus", b.unary("negative", x)))


@row("isnan")
def _isnan(b: Builder, x: Value) -> Step:
    return b.unary("isnan", x)


@row("isinf")
def _isinf(b: Builder, x: Value) -> Step:
    return b.binary("equal", b.unary("isfinite", x), b.unary("isnan", x))


@row("_to_copy")
def _to_copy(b: Builder, x: Value) -> Any:
    return x if x.dtype == b.dtype else b.cast(x)


@row("clone alias lift_fresh_copy")
def _same(b: Builder, x: Value) -> Value:
    return x


@row("detach")
def _detach(b: Builder, x: Value) -> Any:
    return b.unary("stop_gradient", x) if x.dtype.is_floating_point else x


ROWS["gradwire.with_values.default"] = lambda b, x, values: b.add(
    "saved", {"x": x, "value": values}
)


def python_operator(op: str, b: Builder, *operands: Any) -> Step:
    """Of sizes, and of what `item()` gives."""
    floats = [x for x in operands if isinstance(x, float) or _has_floats(x)]
    if floats or op in ("divide", "sqrt"):
        operands = tuple(b.cast(each, torch.float64) for each in operands)
    return b.unary(op, *operands) if len(operands) == 1 else b.binary(op, *operands)


def _python_round(b: Builder, x: Step, digits: int | None = None) -> Any:
    if digits is not None:
        raise Unsupported("to a number of digits")
    return b.cast(_round(b, x), torch.int64)


def _has_floats(x: Any) -> bool:
    return isinstance(x, Step) and x.dtype.is_floating_point


for _name, _op in (_COMPARISONS | {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "pow": "pow",
    "floordiv": "floor_divide", "mod": "remainder", "neg": "negative", "and_": "logical_and",
    "or_": "logical_or", "sym_not": "logical_not", "sym_max": "maximum", "sym_min": "minimum",
    "_sym_sqrt": "sqrt", "sym_sqrt": "sqrt",
}).items():  # fmt: skip
    ROWS[_name] = partial(python_operator, _op)
ROWS["sym_float"] = lambda b, x: b.cast(x, torch.float64)
ROWS["trunc"] = ROWS["sym_int"] = lambda b, x: b.cast(x, torch.int64)
ROWS["floor"] = lambda b, x: b.cast(b.unary("floor", x), torch.int64)
ROWS["ceil"] = lambda b, x: b.cast(_ceil(b, x), torch.int64)
ROWS["round"] = _python_round
ROWS["sym_ite"] = Builder.where


@row("sym_size.int")
def _size(b: Builder, x: Value, dim: int) -> Step:
    return b.unary("size", x, axis=x.axis(dim))


@row("sym_numel")
def _numel(b: Builder, x: Value) -> Step:
    return b.unary("size", x)


@row("_local_scalar_dense")
def _item(b: Builder, x: Value) -> Any:
    number = b.reshape(x, ()) if x.rank else x.step
    if x.dtype.is_floating_point:
        return b.cast(b.unary("stop_gradient", number), torch.float64)
    return number if x.dtype == torch.bool else b.cast(number, torch.int64)


@row("_assert_scalar _assert_async.msg")
def _assert(b: Builder, condition: Any, message: str) -> None:
    if isinstance(condition, Value):
        b.conditions[b.unary("all", condition)] = f"PyTorch asserts: {message[:100]}"
    elif isinstance(condition, Step):
        is_a_size = getattr(condition.inputs.get("a"), "op", "") == "size"
        if not (is_a_size and condition.op == "greater_equal" and condition.inputs["b"] == 0):
            b.conditions[condition] = "a size that the data decides must fit, or be more than 1"


@row("_assert_tensor_metadata sym_constrain_range_for_size")
def _already_checked(b: Builder, *args: Any, **kwargs: Any) -> None:
    """Export has checked dtypes, and the server refuses a negative size."""
