"""What a caller asks the engine for. A graph is hashable, so that plans can be cached."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from app.errors import Problem
from app.ops.record import Params
from app.tensors import Array

_OF_DTYPE = {"i": "0", "u": str(1 << 63), "f": "0.0"}


class Slot(NamedTuple):
    """A tensor in a graph: a step's result, or with no step an input of the call."""

    step: str
    name: str

    def __str__(self) -> str:
        return self.step if self.name == "out" and self.step else ".".join(filter(None, self))


@dataclass(frozen=True, slots=True)
class Number:
    """A constant, as text: unlike numbers, 0 and -0.0 then differ."""

    text: str
    # If set, `text` only gives the dtype, and the value is this variable's.
    variable: str | None = None

    def stand_in(self, variable: str) -> "Number":
        return Number(_OF_DTYPE[self.as_array().dtype.kind], variable)

    def as_array(self) -> Array:
        whole = self.text.removeprefix("-").isdecimal() and -(1 << 63) <= int(self.text) < 1 << 64
        return np.array(int(self.text) if whole else float(self.text))


Source = Slot | Number


class Node(NamedTuple):
    name: str
    op: str
    inputs: tuple[tuple[str, Source], ...]
    params: tuple[tuple[str, Any], ...]


class Graph(NamedTuple):
    """Each node comes after those that it reads."""

    inputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[tuple[str, Slot], ...]


class Late(NamedTuple):
    """The variables that change no shape, such as a seed. They are kept out of the graph, so that
    a training loop is planned once."""

    numbers: Mapping[str, Number]
    # By step.
    params: Mapping[str, Params]


class Call(NamedTuple):
    """An op with its parameters, or a graph."""

    target: str | Graph
    params: Params
    # The results to return. None: all.
    outputs: tuple[str, ...] | None = None
    # Results or inputs that are made whatever `outputs` says, and are not returned.
    kept: tuple[str, ...] = ()
    late: Late | None = None


# For each input of an op, and under None for all else: the node that answers for it.
Blame = Mapping[str | None, Node]


@contextmanager
def blaming(blame: Blame) -> Iterator[None]:
    """Makes an op's refusal name its step, and its field the graph's own name for the tensor."""
    try:
        yield
    except Problem as problem:
        node = blame.get(problem.field) or blame.get(None)
        if node is None:
            raise
        source = dict(node.inputs).get(problem.field or "")
        field = str(source) if isinstance(source, Slot) else node.name
        raise Problem(problem.code, f"step {node.name} ({node.op}): {problem}", field) from None
