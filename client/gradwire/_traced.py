"""The values that a function sees while it is traced, and the ops over them."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, overload

import numpy as np
from numpy.typing import DTypeLike

from gradwire._errors import TraceError
from gradwire._op_methods import Ops
from gradwire._op_table import OPS
from gradwire._op_types import Axes, Input
from gradwire._spellings import respelled
from gradwire._steps import Named, active, add_step
from gradwire._subscripts import subscript

_Operator = Callable[["Traced", Input], "Traced"]
# NumPy's other functions have their op's name.
_UFUNCS = {"power": "pow", "absolute": "abs", "invert": "bitwise_invert"}


def _operators(op: str) -> tuple[_Operator, _Operator]:
    def forward(self: "Traced", other: Input) -> "Traced":
        # Python means to branch on a comparison with one of these.
        if other is None or isinstance(other, str):
            self._no_value()
        return record(op, {"a": self, "b": other}, {})["out"]

    def reflected(self: "Traced", other: Input) -> "Traced":
        return record(op, {"a": other, "b": self}, {})["out"]

    return forward, reflected


def _in_place(forward: _Operator) -> _Operator:
    def assigning(self: "Traced", other: Input) -> "Traced":
        result = forward(self, other)
        self._recording.overwrite(self._name)
        return result

    return assigning


class Traced(Named):
    """Stands for a tensor, or for a keyword-only parameter, whose value only a call will have."""

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__ = _operators("floor_divide")
    __mod__, __rmod__ = _operators("remainder")
    __pow__, __rpow__ = _operators("pow")
    __matmul__, __rmatmul__ = _operators("matmul")
    __and__, __rand__ = _operators("bitwise_and")
    __or__, __ror__ = _operators("bitwise_or")
    __xor__, __rxor__ = _operators("bitwise_xor")
    __iadd__, __isub__, __imul__ = _in_place(__add__), _in_place(__sub__), _in_place(__mul__)
    __itruediv__, __ifloordiv__ = _in_place(__truediv__), _in_place(__floordiv__)
    __imod__, __ipow__, __imatmul__ = _in_place(__mod__), _in_place(__pow__), _in_place(__matmul__)
    __iand__, __ior__, __ixor__ = _in_place(__and__), _in_place(__or__), _in_place(__xor__)
    __lt__ = _operators("less")[0]
    __le__ = _operators("less_equal")[0]
    __gt__ = _operators("greater")[0]
    __ge__ = _operators("greater_equal")[0]
    __eq__ = _operators("equal")[0]  # type: ignore[assignment]
    __ne__ = _operators("not_equal")[0]  # type: ignore[assignment]

    def __hash__(self) -> int:
        # A set or a dict would find no variable, and Python would branch on that.
        return self._no_value() if self._is_variable else id(self)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> "Traced":
        """Answers `array * traced` and `np.exp(traced)`."""
        if ufunc is np.sqrt and not options and self._name in self._recording.numbers:
            # A size is an integer, which the op would refuse.
            return self**0.5
        return ufunc_step(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        try:
            # A few, such as `np.transpose`, only call a method.
            return function.__wrapped__(*args, **kwargs)
        except (TypeError, TraceError) as error:
            raise TraceError(
                f"np.{function.__name__} cannot be traced: use a function of gradwire.ops, such "
                "as ops.where, ops.concat or ops.sum"
            ) from error

    def __neg__(self) -> "Traced":
        return TRACED_OPS.negative(self)

    def __pos__(self) -> "Traced":
        return self

    def __abs__(self) -> "Traced":
        return TRACED_OPS.abs(self)

    def __invert__(self) -> "Traced":
        return TRACED_OPS.bitwise_invert(self)

    def __getitem__(self, key: Any) -> "Traced":
        return item_of(self, key)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise TraceError(f"{self._name} cannot be changed in place: use ops.where or ops.scatter")

    @property
    def T(self) -> "Traced":
        return TRACED_OPS.transpose(self)

    def transpose(self, *axes: Any) -> "Traced":
        return TRACED_OPS.transpose(self, _sizes(axes) if axes else None)

    def reshape(self, *shape: Any) -> "Traced":
        return TRACED_OPS.reshape(self, _sizes(shape))

    def flatten(self) -> "Traced":
        return self.reshape(-1)

    ravel = flatten

    def astype(self, dtype: DTypeLike) -> "Traced":
        return TRACED_OPS.cast(self, dtype)

    def clip(self, min: "Input | None" = None, max: "Input | None" = None) -> "Traced":
        if all(isinstance(bound, int | float | None) for bound in (min, max)):
            return record("clip", {"x": self}, {"min": min, "max": max})["out"]
        # Unlike `maximum`, this passes the whole gradient at a bound, as `clip` does.
        raised = self if min is None else _within(self, self < min, min)
        return raised if max is None else _within(raised, raised > max, max)

    def sum(self, axis: Axes | None = None, *, keepdims: bool = False) -> "Traced":
        return TRACED_OPS.sum(self, axis, keepdims=keepdims)

    def mean(self, axis: Axes | None = None, *, keepdims: bool = False) -> "Traced":
        return TRACED_OPS.mean(self, axis, keepdims=keepdims)

    def max(self, axis: Axes | None = None, *, keepdims: bool = False) -> "Traced":
        return TRACED_OPS.max(self, axis, keepdims=keepdims)

    def min(self, axis: Axes | None = None, *, keepdims: bool = False) -> "Traced":
        return TRACED_OPS.min(self, axis, keepdims=keepdims)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> "Traced":
        return TRACED_OPS.argmax(self, axis, keepdims=keepdims)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> "Traced":
        return TRACED_OPS.argmin(self, axis, keepdims=keepdims)

    def any(self, axis: Axes | None = None, *, keepdims: bool = False) -> "Traced":
        return TRACED_OPS.any(self, axis, keepdims=keepdims)

    def all(self, axis: Axes | None = None, *, keepdims: bool = False) -> "Traced":
        return TRACED_OPS.all(self, axis, keepdims=keepdims)

    def var(self, axis: Axes | None = None, *, ddof: float = 0, keepdims: bool = False) -> "Traced":
        return TRACED_OPS.var(self, axis, correction=ddof, keepdims=keepdims)

    def std(self, axis: Axes | None = None, *, ddof: float = 0, keepdims: bool = False) -> "Traced":
        return TRACED_OPS.std(self, axis, correction=ddof, keepdims=keepdims)

    def cumsum(self, axis: int | None = None) -> "Traced":
        return TRACED_OPS.cumsum(self, axis=axis)

    @property
    def shape(self) -> "Shape":
        return Shape(self)

    @property
    def size(self) -> "Traced":
        return TRACED_OPS.size(self)

    def _not_known(self) -> NoReturn:
        raise TraceError(
            f"{self._name} has no rank, length or dtype while it is traced, as one program serves "
            "all of them: name each size that you need, as in x.shape[0] or x.shape[-1]"
        )

    ndim = dtype = property(_not_known)

    def _no_value(self, *_: Any, **__: Any) -> NoReturn:
        raise TraceError(
            f"{self._name} is traced and has no value yet, so Python cannot branch on it, loop "
            "over it or convert it: use ops.where with a mask, & | ~ for and, or and not, and "
            "x.shape[0] for len(x), or decide outside the function (for a dict of tensors, use "
            "trace(fn, groups=...), and for SciPy's @, ops.sparse_matmul)"
        )

    __bool__ = __int__ = __float__ = __index__ = __len__ = __iter__ = __array__ = _no_value

    def __str__(self) -> str:
        if self._is_variable:
            self._recording.spelled.add(self._name[1:])
        return repr(self)

    def __repr__(self) -> str:
        return f"<gradwire.Traced {self._name}>"


class Shape:
    """The sizes of a traced tensor. How many there are is not known."""

    def __init__(self, of: Traced) -> None:
        self._of = of

    @overload
    def __getitem__(self, axis: int) -> Traced: ...
    @overload
    def __getitem__(self, axis: slice) -> tuple[Traced, ...]: ...
    def __getitem__(self, axis: int | slice) -> Traced | tuple[Traced, ...]:
        if not isinstance(axis, slice):
            return TRACED_OPS.size(self._of, axis=operator.index(axis))
        start, stop, step = axis.start or 0, axis.stop, axis.step or 1
        # Both ends must count from one side, as in [:2] or [-2:].
        if step < 0 or (start < 0) != (stop is None or stop < 0):
            self._not_known()
        return tuple(self[each] for each in range(start, stop or 0, step))

    def _not_known(self, *_: Any, **__: Any) -> NoReturn:
        self._of._not_known()

    __len__ = __iter__ = __array__ = tolist = __eq__ = __ne__ = __add__ = __radd__ = _not_known


def item_of(x: Input, key: Any) -> Traced:
    """`x[key]`, as a step."""
    indices, params = subscript(key, lambda each: isinstance(each, Traced))
    return record("getitem", {"x": x, **indices}, params)["out"]


def ufunc_step(ufunc: Any, method: str, inputs: Sequence[Any], options: Any) -> Traced:
    op = _UFUNCS.get(ufunc.__name__, ufunc.__name__)
    if ufunc is np.square:
        op, inputs = "multiply", [*inputs] * 2
    if op not in OPS:
        raise TraceError(f"np.{ufunc.__name__} has no op: write it with those of gradwire.ops")
    if method != "__call__" or options:
        raise TraceError(
            f"this use of np.{ufunc.__name__} cannot be traced: use gradwire.ops, "
            "and change no array in place"
        )
    return record(op, dict(zip("ab" if len(inputs) > 1 else "x", inputs, strict=True)), {})["out"]


def _within(x: Traced, is_past: Traced, bound: Input) -> Traced:
    return TRACED_OPS.where(is_past | TRACED_OPS.isnan(bound), bound, x)


def _sizes(given: tuple[Any, ...]) -> Any:
    """`reshape(2, 3)` is `reshape((2, 3))`, and one variable may hold the whole list."""
    return given[0] if len(given) == 1 else given


def record(op: str, inputs: Mapping[str, Any], params: Mapping[str, Any]) -> dict[str, Traced]:
    """Adds a step to the active recording, and gives its results."""
    recording = active(op)
    results = add_step(recording, op, inputs, params)
    return {result: Traced(recording, name) for result, name in results.items()}


class _TracedOps(Ops[Traced]):
    def _apply(self, op: str, inputs: Mapping[str, Any], /, **params: Any) -> Traced:
        return next(iter(record(op, *respelled(op, inputs, params)).values()))


TRACED_OPS = _TracedOps()
