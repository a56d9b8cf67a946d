"""The pointer and vector types, as Numba and LLVM see them."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, intrinsic, models, register_model, unbox

# A kernel's vectors have one of these widths. The wide one is several registers, whose work
# interleaves and so hides the latency of long formulas, but it is wasted on short rows.
LANES = 8
WIDE_LANES = 32
# A cache line of float32, for kernels that gather rows.
LINE_LANES = 16

I32 = ir.IntType(32)
I64 = ir.IntType(64)

Lowering = Callable[[Any, Any, Any, Any], Any]


def builtin(typer: Callable[..., Any]) -> Callable[..., Any]:
    """Make `typer`, which maps argument types to (signature, lowering), callable in kernels."""
    defined: Callable[..., Any] = intrinsic(typer)
    return defined


def real_of(element: str) -> str:
    """The type that stored elements are computed in."""
    if element in ("float16", "bfloat16"):
        return "float32"
    return "int64" if element == "int32" else element


def wide_of(element: str) -> str:
    """The type that stored elements are summed in."""
    return "float64" if "float" in element else "int64"


def stored_as(element: str) -> ir.Type:
    if element == "float32":
        return ir.FloatType()
    if element == "float64":
        return ir.DoubleType()
    if element == "bool":
        return ir.IntType(1)
    return ir.IntType(bits_of(element))


def bits_of(element: str) -> int:
    return int("".join(filter(str.isdigit, element)))


class PointerType(types.Type):
    def __init__(self, element: str, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"pointer_{element}x{lanes}")

    @property
    def scalar(self) -> Any:
        return getattr(types, real_of(self.element))

    @property
    def vector(self) -> "VecType":
        return VecType(real_of(self.element), self.lanes)


class VecType(types.Type):
    def __init__(self, element: str, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"vector_{element}x{lanes}")

    @property
    def scalar(self) -> Any:
        return types.boolean if self.element == "bool" else getattr(types, self.element)


@register_model(PointerType)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: PointerType) -> None:
        super().__init__(manager, kind, stored_as(kind.element).as_pointer())


@register_model(VecType)
class _VecModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VecType) -> None:
        super().__init__(manager, kind, ir.VectorType(stored_as(kind.element), kind.lanes))


@unbox(PointerType)
def _pointer_from_array(kind: PointerType, array: Any, c: Any) -> Any:
    """Null for None. An array's first field is its data, which is slow to ask for in Python."""
    pointer = c.context.get_value_type(kind)
    result = cgutils.alloca_once_value(c.builder, ir.Constant(pointer, None))
    with c.builder.if_then(c.builder.icmp_unsigned("!=", array, c.pyapi.borrow_none())):
        field = cgutils.pointer_add(c.builder, array, object.__basicsize__, pointer.as_pointer())
        c.builder.store(c.builder.load(field), result)
    return NativeValue(c.builder.load(result))


def shaped(element: ir.Type, model: Any) -> ir.Type:
    """`element` as a vector if the value `model` is one, else as it is."""
    is_vector = isinstance(model.type, ir.VectorType)
    return ir.VectorType(element, model.type.count) if is_vector else element


def constant(kind: ir.Type, value: float) -> ir.Constant:
    return ir.Constant(kind, [value] * kind.count if isinstance(kind, ir.VectorType) else value)


def shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def splat(builder: Any, scalar: Any, lanes: int) -> Any:
    blank = ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined)
    return shuffle(builder, builder.insert_element(blank, scalar, I32(0)), blank, [0] * lanes)


def converted(context: Any, builder: Any, value: Any, source: Any, target: Any) -> Any:
    """A scalar or vector as the Numba type `target`. A scalar fills all lanes."""
    if source == target:
        return value
    if not isinstance(target, VecType):
        return context.cast(builder, value, source, target)
    if not isinstance(source, VecType):
        return splat(builder, context.cast(builder, value, source, target.scalar), target.lanes)
    change = {
        ("float32", "float64"): builder.fpext,
        ("float64", "float32"): builder.fptrunc,
        ("int64", "float64"): builder.sitofp,
    }[source.element, target.element]
    return change(value, context.get_value_type(target))


def call_llvm(builder: Any, name: str, returns: ir.Type, *args: Any) -> Any:
    kind = ir.FunctionType(returns, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def suffix(vector: ir.VectorType) -> str:
    """How LLVM spells a vector type in the name of an intrinsic."""
    return f"v{vector.count}{vector.element.intrinsic_name}"
