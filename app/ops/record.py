"""The record that defines an op. Routes, checks, OpenAPI and the op list all follow from it."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple

from app.errors import Code, Problem
from app.graph.core import Graph, RuntimeScalar, Value
from app.tensors import BOOL, NUMBERS, DType, TensorSpec, stem_of

GRAD_OUT = "grad_out"

Params = Mapping[str, Any]
Specs = Mapping[str, TensorSpec]


def gradient_of(name: str) -> str:
    return f"grad_{name}"


def tangent_of(name: str) -> str:
    return f"tangent_{name}"


class Role(Enum):
    # The values of one call share a dtype, and the floating ones have gradients.
    VALUE = auto()
    # Positions, ids, shapes and conditions.
    INDEX = auto()
    # A gradient or a tangent that flows in. It is converted to the dtype that it meets.
    COTANGENT = auto()


@dataclass(frozen=True)
class Input:
    name: str
    doc: str
    dtypes: tuple[str, ...]
    role: Role = Role.VALUE
    required: bool = True
    # Its dtype is the call's even where it is a single number.
    leads: bool = False

    @property
    def is_integral(self) -> bool:
        """Whether whole numbers in JSON are integers here, and not floats."""
        return self.role is Role.INDEX or "float64" not in self.dtypes

    # Of an extra: the required input that it may stand in for.
    replaces: str | None = None


@dataclass(frozen=True)
class Parameter:
    """`kind` list is a comma-separated list of integers. A default of None means "not given"."""

    name: str
    doc: str
    kind: Literal["integer", "number", "boolean", "choice", "list", "text"]
    default: Any = None
    choices: tuple[str, ...] = ()
    # Other spellings of choices, as (alias, choice).
    aliases: tuple[tuple[str, str], ...] = ()
    # Of an integer, or of the items of a list.
    minimum: int = -(1 << 63)
    # Of a number.
    bounds: tuple[float, float] | None = None
    # The number stands for an element: an integer stays exact, and it need not be finite.
    is_element: bool = False
    required: bool = False
    # It changes no shape, so one plan serves all its values. `define` gets it as a `Setting`.
    at_runtime: bool = False
    # It counts elements, so one plan serves most of its values. `define` may get it as a `Size`.
    # In a program, "@n" gives it, or one of its items, the value of the step or input `n`.
    is_size: bool = False


class Setting(NamedTuple):
    """A runtime parameter: a constant of the program, or else an argument of each call.

    `define` gets None for one that is not given and has no default.
    """

    graph: Graph
    known: float | None
    argument: str = ""
    # Whether it is a bool, an int or a float.
    kind: type = float

    def value(
        self, dtype: DType, convert: Callable[..., float] | None = None, *extra: Hashable
    ) -> Value:
        """It, or `convert(it, *extra)`, as a 0-d value. `convert` may raise a `Problem`."""
        if self.known is None:
            return self.graph.number(RuntimeScalar(self.argument, convert, extra), dtype)
        return self.graph.number(convert(self.known, *extra) if convert else self.known, dtype)


class Results(NamedTuple):
    values: dict[str, Value]
    # The inputs and results whose first axis is that of `out` by the rule, not by chance. An Arrow
    # reply is a table if all its tensors have such rows.
    rows_of_out: tuple[str, ...] = ()


def with_rows(out: Value, *names: str) -> Results:
    return Results({"out": out}, names)


class Example(NamedTuple):
    """A JSON call and its reply. The tests run each one."""

    params: dict[str, Any]
    body: dict[str, Any]
    reply: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    summary: str
    inputs: tuple[Input, ...]
    parameters: tuple[Parameter, ...]
    # Takes the inputs and parameters by name, checks them against each other, and gives the result
    # in terms of primitives. All derivatives follow from that. Values have one dtype by then,
    # except that beside a half type a single number is float32.
    # An op with no inputs gets the `graph`.
    define: Callable[..., Value | Results]
    example: Example
    # Tensors that may come with the inputs, but have no place in their order.
    extras: tuple[Input, ...] = ()
    # All that it can give, gradients of its inputs aside.
    results: tuple[str, ...] = ("out",)
    # Whether `grad_out` asks for its gradients. If not, that is the name of one of its inputs.
    differentiable: bool = True
    aliases: tuple[str, ...] = ()
    # Its inputs broadcast. Half types reach `define` as float32, and its result is narrowed again.
    elementwise: bool = False
    # Lays `grad_out` out like `out`, where the extras give it a layout of its own. It takes the
    # results, and then all tensors by name. None leaves it as it is.
    align: Callable[..., Value | None] | None = None
    # An input of which a call has any number, as `x.0`, `x.1` and so on. `define` gets each by its
    # own name, after the other inputs and in order.
    numbered: Input | None = None
    # The dtype of `out`, where that never depends on the call.
    result_dtype: str | None = None
    # It only tests values. So `define` gets half types as they are, a single number beside floats
    # is rounded to their dtype, and one beside integers keeps its own.
    compares: bool = False

    def for_inputs(self, names: Iterable[str]) -> "Op":
        """With those of these names that are its numbered inputs as inputs like any other."""
        if self.numbered is None:
            return self
        stem = self.numbered.name
        given = {name for name in names if stem_of(name) == stem}
        for name in (f"{stem}.{number}" for number in range(len(given))):
            if name not in given:
                detail = f"{name} is missing: {self.name} needs {stem}.0, {stem}.1 and so on"
                raise Problem(Code.MISSING_TENSOR, f"{detail}, with no gap", name)
        return _with_numbered(self, len(given))

    @cached_property
    def tensors(self) -> dict[str, Input]:
        """All that a request may hold, by name. Two of the numbered inputs stand for all."""
        if self.numbered is not None:
            # A released op's tensors keep their places.
            own = replace(self, numbered=None).tensors
            return own | _with_numbered(self, 2).tensors
        doc = "The gradient of a loss with respect to `out`, or one number. Asks for gradients."
        grad_out = Input(GRAD_OUT, doc, (*NUMBERS, BOOL), Role.COTANGENT, required=False)
        given = (*self.inputs, *[grad_out] * self.differentiable)
        doc = "A direction in which `{}` changes, or one number. Asks for the results' tangents."
        tangents = [
            Input(tangent_of(each.name), doc.format(each.name), NUMBERS, Role.COTANGENT, False)
            for each in given
            if each.role is not Role.INDEX and "float32" in each.dtypes
        ]
        return {each.name: each for each in (*given, *self.extras, *tangents)}

    @cached_property
    def tangents(self) -> tuple[str, ...]:
        """The names among `tensors` that ask for forward mode."""
        return tuple(tangent_of(name) for name in self.tensors if tangent_of(name) in self.tensors)

    @cached_property
    def required(self) -> dict[str, list[str]]:
        """The inputs that a call must have, each with all the names that will do for it."""
        return {
            each.name: [each.name, *(x.name for x in self.extras if x.replaces == each.name)]
            for each in self.inputs
            if each.required
        }

    @property
    def needs(self) -> str:
        return ", ".join(map(" or ".join, self.required.values()))

    def missing_from(self, given: Collection[str]) -> str | None:
        lacking = (n for n, names in self.required.items() if not any(x in given for x in names))
        return next(lacking, None)

    @cached_property
    def defaults(self) -> dict[str, Any]:
        return {each.name: each.default for each in self.parameters}


@lru_cache(maxsize=256)
def _with_numbered(op: Op, count: int) -> Op:
    each = op.numbered
    assert each is not None
    inputs = [
        replace(each, name=f"{each.name}.{number}", required=each.required and number == 0)
        for number in range(max(count, 1))
    ]
    return replace(op, inputs=(*op.inputs, *inputs), numbered=None)
