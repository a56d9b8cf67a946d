"""Element-wise ops of several tensors, which broadcast as in NumPy."""

from app.errors import Code, Problem
from app.graph.core import Kind, Primitive, Value
from app.graph.indices import first_where
from app.kernels.interface import Backend
from app.ops.record import Example, Input, Op, Parameter, Role, Setting
from app.tensors import BOOL, BOOLEAN, FLOAT64, INTEGERS, NUMBERS, Array, is_float, name_of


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


def _pair(first: str, second: str) -> tuple[Input, Input]:
    return Input("a", first, NUMBERS), Input("b", second, NUMBERS)


OPS = (
    Op(
        "add",
        "`a + alpha * b`, with broadcasting.",
        inputs=_pair("The first term.", "The second term."),
        parameters=(
            Parameter("alpha", "The factor of `b`: -1 subtracts.", "number", 1.0, late=True),
        ),
        define=_add,
        elementwise=True,
        example=Example(
            {"alpha": -2},
            {"a": [[1, 2], [3, 4]], "b": [1, 0], "grad_out": 1},
            {"out": [[-1, 2], [1, 4]], "grad_a": [[1, 1], [1, 1]], "grad_b": [-4, -4]},
        ),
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
    Op(
        "pow",
        "`a` to the power `b`, with broadcasting. Integers wrap, and take no negative power.",
        inputs=_pair("The base.", "The exponent."),
        parameters=(),
        define=_pow,
        elementwise=True,
        example=Example({}, {"a": [2, -3], "b": 3}, {"out": [8, -27]}),
    ),
    Op(
        "where",
        "`a` where `condition` holds and `b` elsewhere, with broadcasting.",
        inputs=(
            Input(
                "condition", "Bool, or integers where 0 is false.", (BOOL, *INTEGERS), Role.INDEX
            ),
            *_pair("The values where it holds.", "The values elsewhere."),
        ),
        parameters=(),
        define=lambda condition, a, b: condition.astype(BOOLEAN).select(a, b, "where"),
        elementwise=True,
        example=Example({}, {"condition": [1, 0], "a": [5, 6], "b": -1}, {"out": [5, -1]}),
    ),
)
