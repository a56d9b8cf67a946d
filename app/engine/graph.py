"""What a caller asks the engine for. All of it is hashable, so that plans can be cached."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from app.errors import Problem
from app.ops.record import Params
from app.tensors import Array


class Slot(NamedTuple):
    """A tensor in a graph: a step's result, or with no step an input of the call."""

    step: str
    name: str

    def __str__(self) -> str:
        return self.step if self.name == "out" and self.step else ".".join(filter(None, self))


class Number(NamedTuple):
    """A constant, as text: unlike numbers, 0 and -0.0 then differ."""

    text: str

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


class Call(NamedTuple):
    """An op with its parameters, or a graph."""

    target: str | Graph
    params: Params
    # The results to return. None: all.
    outputs: tuple[str, ...] | None = None
    # Results or inputs that are made whatever `outputs` says, and are not returned.
    kept: tuple[str, ...] = ()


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
