"""Drops what nothing needs, and puts the tuned kernels in place that do two nodes' work at once.

From here on a graph is a list of nodes, each after those that it reads. A node that replaces others
takes over their results, so `Value.node` still tells how a value was first defined.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

from app.graph.core import INPUT, MARK, RESHAPE, STOP_GRADIENT, Graph, Node, Primitive, Value
from app.graph.indexing import (
    GATHER,
    SCATTER,
    SCATTER_GRADIENT,
    SCATTER_WITH_GRADIENT,
    SUM_WITH_GRADIENT,
)
from app.graph.products import HALF_PRODUCT, PRODUCT
from app.graph.softmax import SOFTMAX, SOFTMAX_GRADIENT, SOFTMAX_WITH_GRADIENT
from app.graph.totals import TOTAL
from app.kernels.maps import CONVERT
from app.tensors import FLOAT32, is_float

# How far back to look for whether a gradient is at hand before the forward pass.
_NODES_SEARCHED = 32


def ancestry(roots: Iterable[Node], seen: set[Node]) -> list[Node]:
    """The roots and the nodes that they need, in order. Those in `seen` are left out, and added."""
    found, pending = [], list(roots)
    while pending:
        if (node := pending.pop()) not in seen and node.primitive is not INPUT:
            seen.add(node)
            found.append(node)
            pending += [each.node for each in node.inputs]
    return sorted(found, key=lambda node: node.number)


class Rewriting:
    """Goes through the nodes in order, and builds anew those whose operands have changed.

    The nodes that only guide differentiation go. So do those for whose results `rule` has others.
    """

    def __init__(
        self, graph: Graph, nodes: Iterable[Node], rule: Callable[[Node], Sequence[Value] | None]
    ) -> None:
        self._values: dict[Value | None, Value] = {}
        self._nodes: dict[Node, Node] = {}
        origin = graph.origin
        for old in nodes:
            node, graph.origin = old, old.origin
            if not self._values.keys().isdisjoint(node.operands):
                operands = tuple(self._values.get(each, each) for each in node.operands)
                results = tuple((each.dtype, each.shape) for each in node.results)
                node = self._nodes[old] = graph.node(node.primitive, operands, results, node.params)
            made = node.inputs[:1] if node.primitive in (MARK, STOP_GRADIENT) else rule(node)
            pairs = zip(old.results, made or node.results, strict=True)
            self._values.update(pair for pair in pairs if pair[0] is not pair[1])
        graph.origin = origin

    def value(self, old: Value) -> Value:
        return self._values.get(old, old)

    def node(self, old: Node) -> Node:
        return self._nodes.get(old, old)


def replacement(
    like: Node, primitive: Primitive, operands: Iterable[Value | None],
    results: Iterable[Value], params: Mapping[str, Any],
) -> Node:  # fmt: skip
    node = Node(like.number, primitive, tuple(operands), params, like.origin)
    node.results = tuple(results)
    return node


def steps_in(node: Node, stored: Container[Value | None]) -> tuple[str, ...]:
    """The origins of all that a node has replaced: what lies between its results and memory."""
    found, pending = {node}, [value.node for value in node.results]
    while pending:
        if (inner := pending.pop()) not in found:
            found.add(inner)
            # Steps share their constants, which have the origin of the first.
            pending += [x.node for x in inner.inputs if x not in stored and x.node.inputs]
    origins = (each.origin for each in sorted(found, key=lambda each: each.number))
    return tuple(dict.fromkeys(origin.name for origin in origins if origin is not None))


def in_order(nodes: Sequence[Node]) -> list[Node]:
    """Each after those that it reads, and otherwise as they are listed."""
    maker = {value: place for place, node in enumerate(nodes) for value in node.results}
    readers: dict[int, list[int]] = defaultdict(list)
    waiting = [0] * len(nodes)
    for place, node in enumerate(nodes):
        for read in {maker[each] for each in node.inputs if each in maker}:
            readers[read].append(place)
            waiting[place] += 1
    ready, ordered = [place for place, count in enumerate(waiting) if not count], []
    while ready:
        ordered.append(nodes[place := heapq.heappop(ready)])
        for reader in readers[place]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    assert len(ordered) == len(nodes), "fusion made a cycle"
    return ordered


def with_tuned_kernels(nodes: list[Node]) -> list[Node]:
    replaced: dict[Node, Node | None] = {node: node for node in nodes}
    scatters = {(*n.operands, *n.params.values()): n for n in nodes if n.primitive is SCATTER}
    readers = (n for n in nodes if n.primitive is not RESHAPE) if len(scatters) == 1 else ()
    read = {_unshaped(x).node for n in readers for x in n.inputs}
    for node in nodes:
        forward, joint = None, None
        if node.primitive is SOFTMAX_GRADIENT:
            forward, joint = node.operand(0).node, SOFTMAX_WITH_GRADIENT
            if (forward.primitive, forward.operands[1:], forward.params) != (
                SOFTMAX, node.operands[1:2], node.params
            ):  # fmt: skip
                continue
        elif node.primitive is SCATTER_GRADIENT:
            forward = scatters.get((*node.operands[:3], *node.params.values()))
            joint = SCATTER_WITH_GRADIENT
        elif node.primitive is GATHER and len(scatters) == 1 and node not in read:
            forward, joint = _sum_mirrored_by(node, *scatters.values()), SUM_WITH_GRADIENT
        if forward and joint and replaced.get(forward) is forward and _is_at_hand(node, forward):
            seed = node.operand(0) if node.primitive is GATHER else node.inputs[-1]
            operands, results = (*forward.operands, seed), forward.results + node.results
            replaced[forward] = replacement(forward, joint, operands, results, forward.params)
            replaced[node] = None
    return in_order([node for node in replaced.values() if node is not None])


def _unshaped(x: Value) -> Value:
    while x.node.primitive is RESHAPE:
        x = x.node.operand(0)
    return x


def _sum_mirrored_by(gather: Node, node: Node) -> Node | None:
    """A lone sum of an input, if this gathers its gradient from another. Neither could fuse."""
    seed, rows = gather.operand(0), gather.results[0]
    if _unshaped(seed).node.primitive is not INPUT:
        return None
    src, out = node.operand(0), node.results[0]
    mirrors = (
        node.operands[1:] == (gather.operand(1), None)
        and (node.params["reducer"].reduce, node.params["along"]) == ("sum", gather.params["along"])
        and _unshaped(src).node.primitive is INPUT
        and is_float(src.dtype)
        and (seed.dtype, seed.shape, rows.shape) == (out.dtype, out.shape, src.shape)
    )
    return node if mirrors else None


def with_factors(nodes: list[Node], in_loops: Container[Node]) -> list[Node]:
    """A sum of products takes the factors, and so the products need not be stored."""
    return [
        replacement(node, TOTAL, factors, node.results, node.params)
        if node.primitive is TOTAL
        and node not in in_loops
        and (factors := _stored_factors(node.operand(0)))
        else node
        for node in nodes
    ]


def with_half_products(nodes: list[Node], in_loops: Container[Node]) -> list[Node]:
    """A product of two widened tensors of one half type takes them as they are stored."""

    def narrow(node: Node) -> Node:
        a, b = map(_before_widening, node.inputs)
        if a is None or b is None or a.dtype != b.dtype:
            return node
        shapes = {"shape_a": node.operand(0).shape, "shape_b": node.operand(1).shape}
        return replacement(node, HALF_PRODUCT, (a, b), node.results, {**node.params, **shapes})

    return [narrow(n) if n.primitive is PRODUCT and n not in in_loops else n for n in nodes]


def _before_widening(x: Value) -> Value | None:
    x = _unshaped(x)
    if x.function != CONVERT or x.dtype != FLOAT32:
        return None
    source = x.node.operand(0)
    return source if is_float(source.dtype) and source.dtype.itemsize == 2 else None


def _stored_factors(terms: Value) -> list[Value]:
    """Of a product whose factors lie in memory anyway, so that it need not."""
    factors = terms.node.inputs if terms.function == "multiply" and is_float(terms.dtype) else []
    return factors if all(x.function is None and x.shape == terms.shape for x in factors) else []


def _is_at_hand(backward: Node, forward: Node) -> bool:
    """Whether the incoming gradient can be had before the forward node runs."""
    pending = [backward.inputs[-1].node]
    for _ in range(_NODES_SEARCHED):
        if not pending:
            return True
        if (node := pending.pop()).number >= forward.number:
            # These may be joined too, and two joined nodes must not wait for each other.
            if node.primitive in (SOFTMAX, SOFTMAX_GRADIENT, SCATTER, SCATTER_GRADIENT):
                return False
            pending += [each.node for each in node.inputs]
    return False
