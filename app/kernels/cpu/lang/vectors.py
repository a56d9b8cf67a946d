"""Arithmetic on vectors. A scalar beside a vector takes the vector's type and fills its lanes.

No operation is reordered or approximated, so results follow from the source text alone.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, type_callable

from app.kernels.cpu.lang.types import (
    I32,
    LANES,
    VecType,
    bits_of,
    builtin,
    call_llvm,
    constant,
    converted,
    shaped,
    shuffle,
    suffix,
)

# In annotations: a vector, or in generic helpers also a scalar.
Vec = Any


def _leading(*kinds: Any) -> Any:
    """The type that mixed operands are brought to: the first vector's, else the first one's."""
    return next((kind for kind in kinds if isinstance(kind, VecType)), kinds[0])


def _is_float(kind: Any) -> bool:
    return "float" in kind.name


def _operands(context: Any, builder: Any, kinds: Any, values: Any, target: Any) -> list[Any]:
    return [
        converted(context, builder, value, kind, target)
        for kind, value in zip(kinds, values, strict=True)
    ]


def _define_operator(symbol: Any, emit: Callable[..., Any], compares: bool = False) -> None:
    @type_callable(symbol)
    def _type(context: Any) -> Any:
        def typer(left: Any, right: Any) -> Any:
            kind = _leading(left, right)
            if not isinstance(kind, VecType):
                return None
            return VecType("bool", kind.lanes) if compares else kind

        return typer

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = _leading(*signature.args)
        left, right = _operands(context, builder, signature.args, args, kind)
        return emit(builder, _is_float(kind), left, right)

    lower_builtin(symbol, VecType, VecType)(lower)
    for scalar in (types.Number, types.Boolean):
        lower_builtin(symbol, VecType, scalar)(lower)
        lower_builtin(symbol, scalar, VecType)(lower)


def _arithmetic(on_floats: str, on_integers: str) -> Callable[..., Any]:
    def emit(builder: Any, floats: bool, left: Any, right: Any) -> Any:
        return getattr(builder, on_floats if floats else on_integers)(left, right)

    return emit


def _comparison(sign: str) -> Callable[..., Any]:
    def emit(builder: Any, floats: bool, left: Any, right: Any) -> Any:
        if not floats:
            return builder.icmp_signed(sign, left, right)
        compare = builder.fcmp_unordered if sign == "!=" else builder.fcmp_ordered
        return compare(sign, left, right)

    return emit


for _name, _on_floats, _on_integers in (
    ("add", "fadd", "add"),
    ("iadd", "fadd", "add"),
    ("sub", "fsub", "sub"),
    ("mul", "fmul", "mul"),
    ("truediv", "fdiv", "sdiv"),
    ("and_", "", "and_"),
    ("or_", "", "or_"),
    ("xor", "", "xor"),
    ("lshift", "", "shl"),
    ("rshift", "", "ashr"),
):
    _define_operator(getattr(operator, _name), _arithmetic(_on_floats, _on_integers))
for _name, _sign in (("lt", "<"), ("le", "<="), ("gt", ">"), ("eq", "=="), ("ne", "!=")):
    _define_operator(getattr(operator, _name), _comparison(_sign), compares=True)


@builtin
def select(typing: Any, condition: Any, chosen: Any, otherwise: Any) -> Any:
    """`chosen if condition else otherwise`, lane by lane and with no branch."""
    vectors = [kind for kind in (chosen, otherwise) if isinstance(kind, VecType)]
    result = vectors[0] if vectors else typing.unify_types(chosen, otherwise)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = _operands(context, builder, signature.args[1:], args[1:], result)
        return builder.select(args[0], *values)

    return result(condition, chosen, otherwise), lower


@builtin
def like(typing: Any, model: Any, value: Any) -> Any:
    """`value` converted to the type of `model`."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return converted(context, builder, args[1], value, model)

    return model(model, value), lower


@builtin
def widen(typing: Any, vector: Any) -> Any:
    """Floats as float64; integers are wide already."""
    result = VecType("float64", vector.lanes) if _is_float(vector) else vector

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return converted(context, builder, args[0], vector, result)

    return result(vector), lower


@builtin
def multiply_add(typing: Any, first: Any, second: Any, addend: Any) -> Any:
    """`first * second + addend`, in one instruction where the machine has it."""
    result = _leading(first, second, addend)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = _operands(context, builder, signature.args, args, result)
        kind = values[0].type
        return call_llvm(builder, f"llvm.fmuladd.{suffix(kind)}", kind, *values)

    return result(first, second, addend), lower


@builtin
def reinterpret(typing: Any, vector: Any) -> Any:
    """The same bits: floats as integers, and integers as floats."""
    result = VecType(
        f"{'int' if _is_float(vector) else 'float'}{bits_of(vector.element)}", vector.lanes
    )

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(result))

    return result(vector), lower


@builtin
def mirror(typing: Any, value: Any, active: Any) -> Any:
    """If `active`, reverse the order of values exactly, so that a maximum serves as a minimum."""
    width = bits_of(value.element if isinstance(value, VecType) else value.name)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = shaped(ir.IntType(width), args[0])
        flips = constant(kind, -(1 << width - 1) if _is_float(value) else -1)
        mask = builder.select(args[1], flips, constant(kind, 0))
        return builder.bitcast(builder.xor(builder.bitcast(args[0], kind), mask), args[0].type)

    return value(value, types.boolean), lower


@builtin
def below(typing: Any, position: Any, size: Any) -> Any:
    """`0 <= position < size`, in one comparison."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.icmp_unsigned("<", *args)

    return types.boolean(types.int64, types.int64), lower


def _across(vector: VecType, combine: Callable[..., Any]) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = args[0]
        while (half := value.type.count // 2) > 0:
            low, high = (list(range(start, start + half)) for start in (0, half))
            value = combine(
                builder, *(shuffle(builder, value, value, part) for part in (low, high))
            )
        return builder.extract_element(value, I32(0))

    return vector.scalar(vector), lower


@builtin
def narrow(typing: Any, number: Any) -> Any:
    """A float in all lanes of a narrow float64 vector, for formulas that only vectors have."""
    result = VecType("float64", LANES)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return converted(context, builder, args[0], number, result)

    return result(number), lower


@builtin
def any_lane(typing: Any, mask: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(args[0], ir.IntType(mask.lanes))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(mask), lower


@builtin
def first_lane(typing: Any, vector: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_element(args[0], I32(0))

    return vector.scalar(vector), lower


@builtin
def sum_across(typing: Any, vector: Any) -> Any:
    """The sum of a float vector's lanes."""
    return _across(vector, lambda builder, a, b: builder.fadd(a, b))


@builtin
def max_across(typing: Any, vector: Any) -> Any:
    """The greatest of a float vector's lanes, none of them NaN."""
    return _across(
        vector, lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b)
    )
