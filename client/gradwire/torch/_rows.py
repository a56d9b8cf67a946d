"""The table with a row for each of PyTorch's operators, and what the rows are written with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import torch

from gradwire.torch._steps import Graph, Step

# A size as a step's parameter.
Size: TypeAlias = int | Step
Row = TypeVar("Row", bound=Callable[..., Any])

# By the operator's name, such as `aten.add.Tensor`. A row takes a `Builder` and the operator's
# arguments, and gives a step or a value for each of its results.
ROWS: dict[str, Callable[..., Any]] = {}


def row(operators: str) -> Callable[[Row], Row]:
    """Takes names within ATen, such as "add.Tensor relu". Each overload must be listed."""

    def enter(function: Row) -> Row:
        for name in operators.split():
            ROWS[f"aten.{name}" if "." in name else f"aten.{name}.default"] = function
        return function

    return enter


class Unsupported(Exception):
    """A row cannot translate these arguments. The text goes after the operator's name."""


@dataclass(frozen=True)
class Value:
    """One of PyTorch's tensors. A size in `shape` is an integer or a SymPy expression."""

    step: Step
    shape: tuple[Any, ...]
    # If it only repeats a vector: that vector, and the axis along which it lies.
    spread: tuple[Step, int] | None = None

    @property
    def dtype(self) -> torch.dtype:
        return self.step.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    def axis(self, dim: int) -> int:
        return dim % max(self.rank, 1)

    def vector_along(self, axis: int) -> Step | None:
        if self.rank == 1:
            return self.step
        return self.spread[0] if self.spread and self.spread[1] == axis else None


def shape_of(example: torch.Tensor) -> tuple[Any, ...]:
    return tuple(map(expression_of, example.shape))


def expression_of(size: Any) -> Any:
    expression = size if isinstance(size, int) else size.node.expr
    return int(expression) if getattr(expression, "is_Integer", False) else expression


class Builder(Graph):
    def __init__(self) -> None:
        super().__init__()
        # The result of the operator that is being translated, as a tensor without data.
        self.example: Any = None
        # The operators that read that result.
        self.users: set[Any] = set()
        # What must be true for the results to be right, each in words too.
        self.conditions: dict[Step, str] = {}
        # The first step that gives each symbolic size.
        self.sizes: dict[Any, Step] = {}

    @property
    def dtype(self) -> torch.dtype:
        """Of the operator's first result."""
        return (self.example[0] if isinstance(self.example, tuple | list) else self.example).dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        return shape_of(self.example)

    def size(self, x: Value, axis: int) -> Size:
        size = x.shape[axis]
        if isinstance(size, int):
            return size
        if size not in self.sizes:
            self.sizes[size] = self.unary("size", x, axis=x.axis(axis))
        return self.sizes[size]

    def dims(self, x: Value) -> list[Size]:
        return [self.size(x, axis) for axis in range(x.rank)]

    def product(self, sizes: Sequence[Size]) -> Size:
        total: Size = 1
        for size in sizes:
            if isinstance(total, int) and isinstance(size, int):
                total *= size
            else:
                total = size if total == 1 else self.binary("multiply", total, size)
        return total

    def cast(self, x: Any, dtype: torch.dtype | None = None) -> Any:
        """By default to the result's dtype. A number stays as it is."""
        dtype = dtype or self.dtype
        if not isinstance(x, Value | Step):
            return x
        step = x.step if isinstance(x, Value) else x
        return step if step.dtype == dtype else self.unary("cast", step, dtype=dtype)

    def full(self, shape: Sequence[Size], value: Any, dtype: torch.dtype | None = None) -> Step:
        dtype = dtype or self.dtype
        if isinstance(value, Value | Step):
            return self.unary("broadcast_to", self.cast(value, dtype), shape=list(shape))
        if not dtype.is_floating_point:
            value = bool(value) if dtype == torch.bool else int(value)
        return self.add("full", {}, shape=list(shape), value=value, dtype=dtype)

    def reshape(self, x: Value | Step, shape: Sequence[Size]) -> Step:
        step = x.step if isinstance(x, Value) else x
        if step.op == "reshape":
            step = step.inputs["x"]
        return step if step.rank == 1 == len(shape) else self.unary("reshape", step, shape=shape)

    def arange(self, stop: Size) -> Step:
        return self.add("arange", {}, stop=stop, dtype=torch.int64)

    def take(self, x: Any, index: Any, axis: int = 0) -> Step:
        return self.add("take", {"x": x, "index": index}, axis=axis)

    def not_negative(self, index: Any) -> Any:
        """The server counts a negative index from the end, where PyTorch often refuses it."""
        holds = self.unary("all", self.binary("greater_equal", index, 0))
        self.conditions[holds] = "no index or count may be negative"
        return index

    def segments(self, x: Any, ids: Any, count: Size, reduce: str = "sum") -> Step:
        inputs = {"x": x, "segment_ids": ids}
        return self.add("segment_reduce", inputs, reduce=reduce, num_segments=count)


def is_full_of(step: Any, number: float) -> bool:
    return isinstance(step, Step) and step.op == "full" and step.params["value"] == number
