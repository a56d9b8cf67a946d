"""Graphs, their nodes, and the values that flow between those."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from app.errors import Code, Problem
from app.graph.sizes import Dims, Size, Sizes, broadcast_shapes
from app.kernels.functions import FUNCTIONS
from app.kernels.interface import Backend
from app.kernels.maps import CONSTANT, CONVERT, POSITION, word_of
from app.tensors import BOOLEAN, FLOAT32, Array, DType, at_least_float32, name_of

# Each order of derivative can multiply the nodes, so the limit on steps does not bound them.
MAX_NODES = 600_000

Operand: TypeAlias = "Value | float | Size"
_Operator = Callable[["Value", Operand], "Value"]
Gradients: TypeAlias = "Sequence[Value | None]"


class Kind(Enum):
    """How `Primitive.run` gives its results. It takes the back end, the operands and the params."""

    # It takes an array for each result after the operands, or None for one that is not wanted.
    FILLS = auto()
    # It returns an array or a tuple of them, which may share memory with an operand.
    RETURNS = auto()
    # It returns a size.
    MEASURES = auto()


@dataclass(frozen=True, eq=False)
class Primitive:
    name: str
    # None for those that are replaced before anything runs.
    run: Callable[..., Any] | None = None
    # The vector-Jacobian product: from the node and its results' gradients, each operand's.
    # It must be linear in those gradients, as forward mode is found by transposing it.
    vjp: Callable[..., Gradients] | None = None
    kind: Kind = Kind.FILLS


class Node:
    __slots__ = ("number", "operands", "origin", "params", "primitive", "results")

    def __init__(
        self, number: int, primitive: Primitive, operands: tuple["Value | None", ...],
        params: Mapping[str, Any], origin: Any,
    ) -> None:  # fmt: skip
        """`origin` is the step that it belongs to. Every operand has a lower `number`."""
        self.number, self.primitive, self.operands = number, primitive, operands
        self.params, self.origin = params, origin
        self.results: tuple[Value, ...] = ()

    @property
    def inputs(self) -> list["Value"]:
        return [each for each in self.operands if each is not None]

    def operand(self, place: int) -> "Value":
        """One that is not optional."""
        value = self.operands[place]
        assert value is not None
        return value


@dataclass(frozen=True)
class RuntimeScalar:
    """A number that each call gives anew: `convert` of the call's argument of this name."""

    argument: str
    convert: Callable[..., float] | None = None
    extra: tuple[Hashable, ...] = ()

    def of(self, arguments: Mapping[str, Any]) -> float:
        given: float = arguments[self.argument]
        return given if self.convert is None else self.convert(given, *self.extra)


def _scalar(backend: Backend, number: float, dtype: DType) -> Array:
    return backend.upload(np.array(number).astype(dtype))


INPUT = Primitive("input")
# A row of `FUNCTIONS`, a constant, a position or a conversion. Fusion makes maps of these.
ELEMENTWISE = Primitive("elementwise")
SCALAR = Primitive("scalar", _scalar, kind=Kind.RETURNS)
# A conversion to a half type that later element-wise work may undo: see `Value.narrowed`.
NARROW = "narrow"


class Graph:
    """It never holds the same node twice, so asking again for one costs nothing."""

    def __init__(self, measure: Callable[["Node", int], int | None]) -> None:
        """`measure` gives the value of the n-th size that the data decides, if it can be had."""
        self.sizes = Sizes()
        self.nodes: list[Node] = []
        # The nodes that measure, in order.
        self.measures: dict[Node, Size] = {}
        # The step that new nodes belong to.
        self.origin: Any = None
        # Each with the first step that uses it.
        self.runtime_scalars: dict[RuntimeScalar, Any] = {}
        # Checks that must run, even if no result needs them.
        self.effects: list[Value] = []
        # For debugging, in order: a step, one of its results and None; or a step, a gradient that
        # it passes back, and the value that this is a gradient of.
        self.trail: list[tuple[Any, Value, Value | None]] | None = None
        self._measure = measure
        self._known: dict[Hashable, Node] = {}

    def node(
        self, primitive: Primitive, operands: tuple["Value | None", ...],
        results: tuple[tuple[DType, Dims], ...], params: Mapping[str, Any],
    ) -> Node:  # fmt: skip
        key = (primitive, operands, results, *params.items())
        node = self._known.get(key)
        if node is None:
            if len(self.nodes) == MAX_NODES:
                detail = f"with its derivatives, the program has more than {MAX_NODES} operations"
                raise Problem(Code.PROGRAM_TOO_LARGE, detail)
            node = Node(len(self.nodes), primitive, operands, params, self.origin)
            node.results = tuple([Value(self, node, *result) for result in results])
            self._known[key] = node
            self.nodes.append(node)
        return node

    def add(
        self, primitive: Primitive, operands: tuple["Value | None", ...],
        dtype: DType, shape: Dims, /, **params: Any,
    ) -> "Value":  # fmt: skip
        """A node with one result."""
        return self.node(primitive, operands, ((dtype, shape),), params).results[0]

    @contextmanager
    def belonging_to(self, origin: Any) -> Iterator[None]:
        """The nodes that are added meanwhile are that step's, and so are their errors."""
        outer, self.origin = self.origin, origin
        yield
        self.origin = outer

    def measure(self, primitive: Primitive, *operands: "Value", **params: Any) -> Size:
        node = self.node(primitive, operands, (), params)
        if node not in self.measures:
            number = len(self.measures)
            self.measures[node] = self.sizes.measured(number, self._measure(node, number))
        return self.measures[node]

    def number(self, number: float | Size | RuntimeScalar, dtype: DType) -> "Value":
        """A 0-d value, of any dtype but a half type."""
        if isinstance(number, RuntimeScalar):
            self.runtime_scalars.setdefault(number, self.origin)
        if isinstance(number, Size | RuntimeScalar):
            return self.add(SCALAR, (), dtype, (), number=number, dtype=dtype)
        word = word_of(number, name_of(dtype))
        return self.add(ELEMENTWISE, (), dtype, (), function=CONSTANT, word=word)

    def full(self, shape: Dims, number: float | Size, dtype: DType) -> "Value":
        return self.number(number, at_least_float32(dtype)).broadcast_to(shape).narrowed(dtype)

    def positions(self, shape: Dims, dtype: DType) -> "Value":
        """Each element's place in row-major order, as int64 or uint64."""
        return self.add(ELEMENTWISE, (), dtype, shape, function=POSITION)


def _operators(function: str) -> tuple[_Operator, _Operator]:
    def forward(self: "Value", other: Operand) -> "Value":
        return self.apply(function, other)

    def reflected(self: "Value", other: Operand) -> "Value":
        return self.like(other).apply(function, self)

    return forward, reflected


class Value:
    """A tensor in a graph. Its operators broadcast, and take no half type: see `widened`."""

    __slots__ = ("dtype", "graph", "node", "shape")

    def __init__(self, graph: Graph, node: Node, dtype: DType, shape: Dims) -> None:
        self.graph, self.node, self.dtype, self.shape = graph, node, dtype, shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def function(self) -> str | None:
        """If it is element-wise."""
        return self.node.params["function"] if self.node.primitive is ELEMENTWISE else None

    @property
    def known(self) -> float | None:
        """If it is a constant."""
        if self.function != CONSTANT:
            return None
        words = np.array([self.node.params["word"]], np.int64)
        return words.view(self.dtype)[0].item()  # type: ignore[no-any-return]

    def like(self, other: Operand) -> "Value":
        """A number takes this value's dtype."""
        return other if isinstance(other, Value) else self.graph.number(other, self.dtype)

    def _elementwise(self, function: str, dtype: DType, *others: "Value") -> "Value":
        shape = reduce(broadcast_shapes, [each.shape for each in others], self.shape)
        return self.graph.add(ELEMENTWISE, (self, *others), dtype, shape, function=function)

    def apply(self, function: str, *others: Operand) -> "Value":
        """A row of `FUNCTIONS`, with this as its first operand."""
        operands = [self.like(each) for each in others]
        assert at_least_float32(self.dtype) == self.dtype, f"{function} of a half type"
        assert all(each.dtype == self.dtype for each in operands), f"{function} of mixed dtypes"
        dtype = BOOLEAN if FUNCTIONS[function].gives_bool else self.dtype
        return self._elementwise(function, dtype, *operands)

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")
    __lt__, __gt__ = _operators("less")
    __le__, __ge__ = _operators("less_equal")
    __and__ = _operators("and")[0]
    __or__ = _operators("or")[0]
    equals = _operators("equal")[0]

    def __neg__(self) -> "Value":
        return self.apply("negative")

    def __abs__(self) -> "Value":
        return self.apply("abs")

    def __invert__(self) -> "Value":
        return self.apply("not")

    def __bool__(self) -> bool:
        raise TypeError("a value of a graph has no truth: use select")

    def power(self, exponent: Operand) -> "Value":
        """The usual exponents need no logarithm, and are rounded once all the same."""
        known = (exponent := self.like(exponent)).known
        if known == 2:
            return self * self
        return self if known == 1 else self.apply("pow", exponent)

    def select(self, a: Operand, b: Operand, function: str = "select") -> "Value":
        """`a` where this holds, and `b` elsewhere. One of them is a `Value`."""
        like = a if isinstance(a, Value) else b
        assert isinstance(like, Value) and self.dtype == BOOLEAN
        return self._elementwise(function, like.dtype, like.like(a), like.like(b))

    def masked(self, taken: "Value") -> "Value":
        """0 where `taken` is false. As a gradient it stays 0 there, whatever multiplies it."""
        if self.function != "masked":
            return taken._elementwise("masked", self.dtype, self)
        earlier, inner = self.node.inputs
        return self if earlier is taken else inner.masked(earlier & taken)

    def broadcast_to(self, shape: Dims) -> "Value":
        if self.shape == shape:
            return self
        if self.dtype != at_least_float32(self.dtype):
            return self.widened().broadcast_to(shape).narrowed(self.dtype)
        source = self.node.operand(0) if self.function == "copy" else self
        return self.graph.add(ELEMENTWISE, (source,), self.dtype, shape, function="copy")

    def reshape(self, shape: Dims) -> "Value":
        source = self.node.operand(0) if self.node.primitive is RESHAPE else self
        if source.shape == shape:
            return source
        if source.function == "copy" and not source.node.operand(0).shape:
            return source.node.operand(0).broadcast_to(shape)
        return self.graph.add(RESHAPE, (source,), self.dtype, shape, shape=shape)

    def astype(self, dtype: DType) -> "Value":
        if dtype == self.dtype:
            return self
        source = self.widened()
        if source.function == CONVERT and source.dtype == FLOAT32:
            half = source.node.operand(0)
            if half.dtype == dtype != at_least_float32(dtype):
                return half
        return source if dtype == source.dtype else source._elementwise(CONVERT, dtype)

    def widened(self) -> "Value":
        """A half type as float32; anything else as it is."""
        if self.dtype == at_least_float32(self.dtype):
            return self
        source = self.node.operand(0) if self.node.primitive is RESHAPE else self
        if source.function == NARROW:
            return source.node.operand(0).reshape(self.shape)
        return self._elementwise(CONVERT, FLOAT32)

    def rounded(self) -> "Value":
        """As `widened`, but with the very values that the half type holds."""
        is_half = self.dtype != at_least_float32(self.dtype)
        return self._elementwise(CONVERT, FLOAT32) if is_half else self

    def narrowed(self, dtype: DType) -> "Value":
        """As `astype`, but `widened` takes back a rounding to a half type."""
        wide = self.astype(at_least_float32(dtype))
        if wide.dtype == dtype:
            return wide
        if wide.function == CONVERT and wide.node.operand(0).dtype == dtype:
            return wide.node.operand(0)
        return wide._elementwise(NARROW, dtype)


def _reshape(backend: Backend, x: Array, shape: tuple[int, ...]) -> Array:
    # Asking for the memory refuses an empty shape whose other sizes no array can have.
    return x.reshape(shape) if x.size else backend.empty(shape, x.dtype)


RESHAPE = Primitive(
    "reshape", _reshape, lambda node, g: [g.reshape(node.operand(0).shape)], Kind.RETURNS
)


def _mark_vjp(node: Node, g: Value) -> Gradients:
    if "rule" not in node.params:
        return [g]
    return [None, node.params["rule"](g, node.results[0])]


# These two pass their operand on. The first keeps it apart from equal values, so that it has a
# gradient of its own.
MARK = Primitive("mark", vjp=_mark_vjp)
STOP_GRADIENT = Primitive("stop_gradient")


def marked(x: Value) -> Value:
    return x.graph.add(MARK, (x,), x.dtype, x.shape, number=len(x.graph.nodes))


def with_gradient(y: Value, x: Value, rule: Callable[[Value, Value], Value]) -> Value:
    """`y`, as a function of `x` alone, whose gradient is `rule(gradient of y, y)`.

    It is for composites whose gradient has a shorter or safer formula than that of their parts.
    Higher derivatives are those of the rule.
    """
    return y.graph.add(MARK, (stop_gradient(y), x), y.dtype, y.shape, rule=rule)


def stop_gradient(x: Value) -> Value:
    return x.graph.add(STOP_GRADIENT, (x,), x.dtype, x.shape)
