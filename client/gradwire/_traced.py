"""The values that a function sees while it is traced, and the ops over them."""

from collections.abc import Mapping
from types import EllipsisType
from typing import Any, NoReturn

from numpy.typing import DTypeLike

from gradwire._errors import TraceError
from gradwire._op_methods import Ops
from gradwire._op_table import OPS
from gradwire._op_types import Axes, Input, Options
from gradwire._query import plain, with_paired_axes
from gradwire._recording import ACTIVE, Recording


class Traced:
    """Stands for a tensor, or for a keyword-only parameter, whose value only a call will have."""

    # Makes `array * traced` ours to answer.
    __array_ufunc__ = None

    def __init__(self, recording: Recording, name: str) -> None:
        self._recording, self._name = recording, name

    def __add__(self, other: Input) -> "Traced":
        return TRACED_OPS.add(self, other)

    def __radd__(self, other: Input) -> "Traced":
        return TRACED_OPS.add(other, self)

    def __sub__(self, other: Input) -> "Traced":
        return TRACED_OPS.add(self, other, alpha=-1)

    def __rsub__(self, other: Input) -> "Traced":
        return TRACED_OPS.add(other, self, alpha=-1)

    def __mul__(self, other: Input) -> "Traced":
        return TRACED_OPS.multiply(self, other)

    def __rmul__(self, other: Input) -> "Traced":
        return TRACED_OPS.multiply(other, self)

    def __truediv__(self, other: Input) -> "Traced":
        return TRACED_OPS.divide(self, other)

    def __rtruediv__(self, other: Input) -> "Traced":
        return TRACED_OPS.divide(other, self)

    def __matmul__(self, other: Input) -> "Traced":
        return TRACED_OPS.matmul(self, other)

    def __rmatmul__(self, other: Input) -> "Traced":
        return TRACED_OPS.matmul(other, self)

    def __neg__(self) -> "Traced":
        return self * -1

    def __pos__(self) -> "Traced":
        return self

    def __pow__(self, exponent: Input) -> "Traced":
        return TRACED_OPS.pow(self, exponent)

    def __rpow__(self, base: Input) -> "Traced":
        return TRACED_OPS.pow(base, self)

    def __getitem__(self, index: Input) -> "Traced":
        if isinstance(index, tuple | slice | str | EllipsisType | None):
            raise TraceError(
                f"{self._name}[...] takes only integers, which pick rows: use reshape, gather or "
                "take, and for a dict of tensors use trace(fn, groups=...)"
            )
        return TRACED_OPS.take(self, index)

    @property
    def T(self) -> "Traced":
        return TRACED_OPS.transpose(self)

    def transpose(self, *axes: Any) -> "Traced":
        return TRACED_OPS.transpose(self, _sizes(axes) if axes else None)

    def reshape(self, *shape: Any) -> "Traced":
        return TRACED_OPS.reshape(self, _sizes(shape))

    def sum(self, axis: Axes | None = None, *, keepdims: bool = False) -> "Traced":
        return TRACED_OPS.sum(self, axis, keepdims=keepdims)

    def mean(self, axis: Axes | None = None, *, keepdims: bool = False) -> "Traced":
        return TRACED_OPS.mean(self, axis, keepdims=keepdims)

    def astype(self, dtype: DTypeLike) -> "Traced":
        return TRACED_OPS.cast(self, dtype)

    @property
    def shape(self) -> NoReturn:
        raise TraceError(
            f"{self._name} has no shape while it is traced, as one program serves all shapes: "
            "use -1 in reshape, or pass the size as a keyword-only parameter"
        )

    def _no_value(self, *_: Any, **__: Any) -> NoReturn:
        raise TraceError(
            f"{self._name} is traced and has no value yet, so Python cannot branch on it, compare "
            "it, loop over it or convert it: use ops.where with a mask, or decide outside the "
            "function (for a dict of tensors, use trace(fn, groups=...))"
        )

    __bool__ = __int__ = __float__ = __index__ = __len__ = __iter__ = __array__ = _no_value
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _no_value
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"<gradwire.Traced {self._name}>"

    @property
    def _is_variable(self) -> bool:
        return self._name.startswith("$")


def _sizes(given: tuple[Any, ...]) -> Any:
    """`reshape(2, 3)` is `reshape((2, 3))`, and one variable may hold the whole list."""
    return given[0] if len(given) == 1 else given


def source_of(recording: Recording, field: str, value: Any) -> str | float:
    if not isinstance(value, Traced):
        return recording.constant(field, value)
    if value._recording is not recording:
        raise TraceError(f"{value._name} is left over from another trace")
    return value._name


def _parameter(recording: Recording, name: str, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_parameter(recording, name, item) for item in value]
    if getattr(value, "requires_grad", False):
        raise TraceError(f"{name} is an op's parameter, which gets no gradient; detach it")
    if not isinstance(value, Traced):
        return plain(value)
    if not value._is_variable:
        raise TraceError(
            f"{name} is an op's parameter, so it takes a constant or a keyword-only parameter of "
            f"the function as it is, and not the tensor {value._name}"
            + ("; each dropout has a mask of its own from one seed" if name == "seed" else "")
        )
    return source_of(recording, name, value)


def active(op: str) -> Recording:
    recording = ACTIVE.get()
    if recording is None:
        instead = f"client.{op}" if op in OPS else "Program.value_and_grad"
        raise TraceError(
            f"there is no trace for this {op}: gradwire.ops and traced values work only inside "
            f"a function given to client.trace; elsewhere use {instead}"
        )
    return recording


def record(op: str, inputs: Mapping[str, Any], params: Mapping[str, Any]) -> dict[str, Traced]:
    """Adds a step to the active recording, and gives its results."""
    recording = active(op)
    if op not in OPS:
        raise TraceError(f"{op} is no op, and a traced function can call only ops and functions")
    for option in (*Options.__optional_keys__, "outputs", "dry_run"):
        if params.get(option) is not None:
            raise TraceError(f"{option} is for the call of the whole program, and not for a step")
    sources = {n: source_of(recording, n, v) for n, v in inputs.items() if v is not None}
    for name in (sources.keys() & OPS[op].indices) - {"condition"}:
        if isinstance(sources[name], bool):
            raise TraceError(f"{name} takes integers, and not {sources[name]}; to mask, use where")
    params = with_paired_axes(op, params)
    given = {n: _parameter(recording, n, v) for n, v in params.items() if v is not None}
    if sources.get("a") in recording.numbers and recording.is_tensor(sources.get("b", 0)):
        sources = _led_by_b(recording, op, sources, given)
    step = recording.add_step(op, sources, given)
    first, *others = OPS[op].results
    if not given.get("compact"):
        others = [name for name in others if name not in ("out_ids", "out_counts")]
    return {first: Traced(recording, step)} | {n: Traced(recording, f"{step}.{n}") for n in others}


def _led_by_b(
    recording: Recording, op: str, sources: dict[str, str | float], params: Mapping[str, Any]
) -> dict[str, str | float]:
    """Of two 0-d tensors the first gives the dtype, and a computed number would give float64."""
    number, tensor = sources["a"], sources["b"]
    if op == "multiply" or (op == "add" and params.get("alpha", 1) == 1):
        return {"a": tensor, "b": number}
    if op not in ("add", "divide", "pow", "where"):
        return sources
    # The number, in the tensor's dtype.
    converted = recording.add_step("where", {"condition": 0, "a": tensor, "b": number}, {})
    return sources | {"a": converted}


class _TracedOps(Ops[Traced]):
    def _apply(self, op: str, inputs: Mapping[str, Any], /, **params: Any) -> Traced:
        return next(iter(record(op, inputs, params).values()))


TRACED_OPS = _TracedOps()
