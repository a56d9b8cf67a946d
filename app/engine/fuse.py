"""Decides which nodes share a kernel, and which values are stored or computed again.

Every node gets a level, counted back from the results, and runs as late as its readers allow. Only
a step that can stay in registers keeps within a level. So the connected nodes of a level can be one
kernel, and no cycle can come of that. Such a kernel is a map, or in a region of rows a loop.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping

from app.engine.lower_loops import loop_of
from app.engine.lower_maps import map_of
from app.engine.rowwise import (
    EXTREMES,
    Partition,
    edge_counts,
    index_key,
    is_free,
    reduces_rows,
    rows_of,
)
from app.engine.simplify import in_order
from app.graph.core import ELEMENTWISE, Node, Value
from app.graph.indexing import SCATTER
from app.graph.products import PRODUCT
from app.graph.sizes import count_of, fixed

# These bound the time that one kernel takes to compile.
_MOST_NODES, _MOST_RECOMPUTED = 192, 96
# The readers of a value that a group looks at, to find another that it could join.
_NEIGHBOURS = 8
# Costs, as shares of loading a value: computing it, and each multiplication of a product.
_COMPUTING, _MULTIPLYING = 1 / 32, 1 / 32
# A wide value on the edges takes the most memory by far, so storing it counts as this many loads.
_STORING, _STORING_ON_EDGES, _WIDE = 2, 32, 16

# What a node reads, and for each whether it could come in a register.
_Sources = list[tuple[Value, bool]]
# For each value, in maps or in loops: the nodes that could hold it in a register.
_Holders = dict[tuple[Value, bool] | None, list[Node]]


def _sources_in_map(node: Node, shape: object) -> Iterator[tuple[Value, bool]]:
    for operand in node.inputs:
        if is_free(operand):
            yield from _sources_in_map(operand.node, shape)
        else:
            yield operand, operand.shape == shape


def fuse(
    nodes: list[Node], needed: Collection[Value], in_loops: Mapping[Node, _Sources]
) -> list[Node]:
    """`needed` are the values that must lie in memory afterwards."""
    return _Fusion(nodes, needed, in_loops).nodes()


class _Fusion:
    def __init__(
        self, nodes: list[Node], needed: Collection[Value], in_loops: Mapping[Node, _Sources]
    ) -> None:
        self._place = {node: number for number, node in enumerate(nodes)}
        self._in_loops, self._edges = in_loops, edge_counts(in_loops)
        self._stored = set(needed)
        self._sources: dict[Node, _Sources] = {}
        self._levels: dict[Node, int] = {}
        self._fused: list[tuple[int, Node]] = []

    def nodes(self) -> list[Node]:
        for group in self._groups():
            for end in range(len(group), 0, -_MOST_NODES):
                self._emit(group[max(end - _MOST_NODES, 0) : end])
        return in_order([node for _, node in sorted(self._fused, key=lambda pair: pair[0])])

    def _flows(self, source: Value, reader: Node) -> bool:
        """Whether a source of the right shape is made by a node that can share the kernel."""
        if source.node not in self._place:
            return False
        if reader in self._in_loops:
            return source.node in self._in_loops and not reduces_rows(source.node)
        return source.function is not None and source.node not in self._in_loops

    def _groups(self) -> list[list[Node]]:
        """The last to run come first. All other nodes that are needed stay as they are."""
        demands = dict.fromkeys(self._stored, 0)
        holders: _Holders = defaultdict(list)
        for node in reversed(self._place):
            level = max((demands[each] for each in node.results if each in demands), default=None)
            if level is None and node.results:
                continue
            level = self._levels[node] = level or 0
            if node in self._in_loops:
                sources = self._sources[node] = self._in_loops[node]
            elif node.primitive is ELEMENTWISE:
                sources = self._sources[node] = list(_sources_in_map(node, node.results[0].shape))
                if not node.results[0].rank:
                    # A launch costs far more than a number does, so those of a level share one.
                    holders[None].append(node)
            else:
                sources = [(each, False) for each in node.inputs]
                self._fused.append((self._place[node], node))
            for source, fits in sources:
                flows = fits and self._flows(source, node)
                demands[source] = max(demands.get(source, 0), level + (not flows))
                if fits:
                    holders[source, node in self._in_loops].append(node)
                if not flows:
                    self._stored.add(source)

        self._pull_forward(self._connected(holders), holders)
        return self._connected(holders)

    def _connected(self, holders: _Holders) -> list[list[Node]]:
        groups = Partition(reversed(self._sources))
        for key, listed in holders.items():
            makers = [key[0].node] if key and self._flows(key[0], listed[0]) else []
            first: dict[int, Node] = {}
            for node in (*makers, *listed):
                groups.join(node, first.setdefault(self._levels[node], node))
        return sorted(groups.parts(), key=lambda group: self._levels[group[0]])

    def _pull_forward(self, groups: list[list[Node]], holders: _Holders) -> None:
        """A group joins an earlier one that has the same values in registers, if it can."""
        levels = self._levels
        makers = {value: node for node in levels for value in node.results}
        for group in reversed(groups):
            inside, earliest, others = set(group), math.inf, set[int]()
            for node in group:
                for source, fits in self._sources[node]:
                    maker = makers.get(source)
                    if maker is not None and maker not in inside:
                        flows = fits and self._flows(source, node)
                        earliest = min(earliest, levels[maker] - (not flows))
                    if fits:
                        others.update(
                            levels[each]
                            for each in holders[source, node in self._in_loops][:_NEIGHBOURS]
                        )
            levels.update(
                dict.fromkeys(
                    group, max(level for level in (levels[group[0]], *others) if level <= earliest)
                )
            )

    def _emit(self, members: list[Node]) -> None:
        """A loop goes through the groups of one index, so each further index takes another."""
        by_index: dict[Hashable, list[Node]] = defaultdict(list)
        for node in members:
            if node.primitive in (SCATTER, EXTREMES) and self._is_wanted(node):
                by_index[index_key(node)].append(node)
        apart = list(by_index.values())[1:]
        for scatters in reversed(apart):
            self._kernel(scatters)
        left_out = {node for scatters in apart for node in scatters}
        self._kernel([node for node in members if node not in left_out])

    def _is_wanted(self, node: Node) -> bool:
        return not self._stored.isdisjoint(node.results)

    def _kernel(self, members: list[Node]) -> None:
        outputs = list(filter(self._is_wanted, members))
        if not outputs:
            return
        body, loads = self._reach(outputs, set(members))
        body, _ = self._reach(outputs, body | self._recomputed(outputs[0], loads))
        ordered = sorted(body, key=self._place.__getitem__)
        node = outputs[0]
        if self._is_a_map(ordered):
            node = map_of(ordered, outputs)
        elif not self._is_plain(ordered):
            node = loop_of(ordered, outputs, self._stored)
        self._stored.update(node.inputs)
        self._fused.append((self._place[outputs[-1]], node))

    def _is_a_map(self, body: list[Node]) -> bool:
        shape = body[0].results[0].shape
        return body[0] not in self._in_loops or all(
            node.primitive is ELEMENTWISE
            and node.results[0].shape == shape
            and [x for x, _ in _sources_in_map(node, shape)] == [x for x, _ in self._sources[node]]
            for node in body
        )

    def _is_plain(self, body: list[Node]) -> bool:
        """One primitive on stored operands is better off with its tuned kernel.

        But a scatter shares the sort of the loops around it.
        """
        node = body[0]
        direct = [source for source, _ in self._sources[node]] == node.inputs
        return len(body) == 1 and direct and node.primitive not in (SCATTER, EXTREMES)

    def _reach(self, outputs: list[Node], inside: set[Node]) -> tuple[set[Node], set[Value]]:
        """The nodes `inside` that the outputs need, and what those load that fits a register."""
        found, loads, pending = set[Node](), set[Value](), list(outputs)
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                for source, fits in self._sources[node]:
                    if fits and source.node in inside and self._flows(source, node):
                        pending.append(source.node)
                    elif fits:
                        loads.add(source)
        return found, loads

    def _recomputed(self, reader: Node, loads: set[Value]) -> set[Node]:
        """The nodes of earlier kernels that cost less to run again than to store."""

        def is_passing(value: Value) -> bool:
            return value not in self._stored and self._flows(value, reader)

        nearest = sorted(filter(is_passing, loads), key=lambda value: self._place[value.node])
        seen = set(nearest)
        for value in nearest:
            for source, fits in self._sources[value.node]:
                if (
                    fits
                    and len(seen) < _MOST_RECOMPUTED
                    and source not in seen
                    and is_passing(source)
                ):
                    seen.add(source)
                    nearest.append(source)

        def cost(item: Node | Value) -> float:
            value = item if isinstance(item, Value) else item.results[0]
            width = fixed(count_of(value.shape[1:])) if reader in self._in_loops else 1
            if isinstance(item, Node):
                depth = fixed(item.operand(0).shape[1]) if item.primitive is PRODUCT else 0
                reads = not any(fits for _, fits in self._sources[item])
                return width * (reads + _COMPUTING + depth * _MULTIPLYING)
            if not is_passing(value):
                return 0 if value in loads else width
            on_edges = width >= _WIDE and rows_of(value.node) in self._edges
            return width * (_STORING_ON_EDGES if on_edges else _STORING)

        # For each value, the cheapest way to have it: the nodes to run and the values to load.
        ways: dict[Value, frozenset[Node | Value]] = {}
        for value in sorted(nearest, key=lambda value: self._place[value.node]):
            parts = (ways.get(x, {x}) for x, fits in self._sources[value.node] if fits)
            again = frozenset[Node | Value]([value.node]).union(*parts)
            ways[value] = again if sum(map(cost, again)) <= cost(value) else frozenset([value])
        return {x for value in loads for x in ways.get(value, ()) if isinstance(x, Node)}
