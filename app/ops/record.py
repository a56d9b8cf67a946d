"""The record that defines an op. Routes, checks, OpenAPI and the op list all follow from it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol

from app.kernels.interface import Backend
from app.tensors import BOOL, NUMBERS, Array, DType, Shape, TensorSpec

GRAD_OUT = "grad_out"

Params = Mapping[str, Any]
Specs = Mapping[str, TensorSpec]


def gradient_of(name: str) -> str:
    return f"grad_{name}"


class Role(Enum):
    # The values of one call share a dtype, and the floating ones have gradients.
    VALUE = auto()
    # Positions, ids, shapes and conditions.
    INDEX = auto()
    # A gradient that flows in. It is converted to the dtype that it meets.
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


@dataclass(frozen=True)
class Parameter:
    """`kind` list is a comma-separated list of integers. A default of None means "not given"."""

    name: str
    doc: str
    kind: Literal["integer", "number", "boolean", "choice", "list"]
    default: Any = None
    choices: tuple[str, ...] = ()
    # Other spellings of choices, as (alias, choice).
    aliases: tuple[tuple[str, str], ...] = ()
    # Of an integer, or of the items of a list.
    minimum: int = -(1 << 63)
    # Of a number, which is always finite.
    bounds: tuple[float, float] | None = None
    required: bool = False
    # No shape rule reads it, so one plan serves all its values.
    late: bool = False


class Inference(NamedTuple):
    """What a shape rule finds, gradients aside."""

    results: dict[str, TensorSpec]
    # The inputs and results whose first axis is that of `out` by the rule, not by chance.
    rows_of_out: tuple[str, ...] = ()


class Example(NamedTuple):
    """A JSON call and its reply. The tests run each one."""

    params: dict[str, Any]
    body: dict[str, Any]
    reply: dict[str, Any]


class Step(Protocol):
    """What an op computes with. It fills the wanted results, in as few passes as it can."""

    @property
    def name(self) -> str:
        """The step's name in its program. For an op called alone, the op's."""

    @property
    def backend(self) -> Backend: ...

    @property
    def params(self) -> Params: ...

    @property
    def inputs(self) -> Mapping[str, Array]:
        """In a pass for gradients alone, one that `Op.reads` omits has only a shape and dtype."""

    @property
    def saved(self) -> Array | None:
        """`out` from an earlier pass, if `Op.reads` names it. If None, no such input is omitted."""

    def wants(self, name: str) -> bool: ...

    def result(self, name: str, dtype: DType | None = None, open_size: int = 0) -> Array | None:
        """Where to write a result, or None if it is not wanted.

        `dtype` is the one to compute it in, and `open_size` the size that the data decided.
        """

    def forward(self, name: str, array: Array) -> None:
        """In place of `result`: it is this array, which is copied or converted only if need be."""

    def grad_out(self, shape: Shape, dtype: DType) -> Array | None:
        """`grad_out`, checked against this shape and stretched to it; None if nothing needs it."""


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    summary: str
    inputs: tuple[Input, ...]
    parameters: tuple[Parameter, ...]
    # Checks shapes and parameters against each other. Dtypes have been checked and made one.
    infer: Callable[[Specs, Params], Inference]
    # The value, the gradients, or both in one pass.
    compute: Callable[[Step], None]
    example: Example
    # Tensors that may come with the inputs, but have no place in their order.
    extras: tuple[Input, ...] = ()
    # All that it can give, gradients of its inputs aside.
    results: tuple[str, ...] = ("out",)
    differentiable: bool = True
    aliases: tuple[str, ...] = ()
    # Roughly one core's seconds for each result, if arithmetic and not memory bounds the op.
    arithmetic: Callable[[Specs, Params], float] | None = None
    # Given an input's name: the inputs, or `out`, whose values its gradient needs. A program frees
    # the others early. None stands for all inputs.
    reads: Callable[[str, Params], tuple[str, ...]] | None = None

    @cached_property
    def tensors(self) -> dict[str, Input]:
        """All that a request may hold, by name."""
        doc = "The gradient of a loss with respect to `out`, or one number. Asks for gradients."
        grad_out = Input(GRAD_OUT, doc, (*NUMBERS, BOOL), Role.COTANGENT, required=False)
        optional = (grad_out,) if self.differentiable else ()
        return {each.name: each for each in (*self.inputs, *optional, *self.extras)}

    @cached_property
    def defaults(self) -> dict[str, Any]:
        return {each.name: each.default for each in self.parameters}
