"""Finds the nodes that can run in a loop over rows, and the regions of them that are worth it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, TypeVar

from app.graph.core import ELEMENTWISE, RESHAPE, Node, Primitive, Value
from app.graph.indexing import GATHER, SCATTER, Along
from app.graph.layout import CONCAT, PAD, SLICE, TRANSPOSE
from app.graph.products import PRODUCT
from app.graph.segments import CHECKED_IDS
from app.graph.sizes import Dim, count_of
from app.graph.totals import TOTAL
from app.kernels.loops import BY_GROUP
from app.kernels.maps import CONSTANT, CONVERT, POSITION
from app.tensors import LABELS, is_float, name_of

Item = TypeVar("Item")

# A loop's code grows with its width.
_MOST_WIDTH = 2048
# A matrix with more entries leaves the fastest caches, and is better multiplied in blocks.
_MOST_ENTRIES = 1 << 16
_MOST_ROWS = (1 << 31) - 64
# Of a region that only sums features: fewer nodes than this gain less than a compilation costs.
_LEAST_NODES = 4

# A scatter by `max` or `min` whose second result counts the rows that tie. It runs only in a loop.
EXTREMES = Primitive("extremes")


class Partition(Generic[Item]):
    """Union-find."""

    def __init__(self, items: Iterable[Item]) -> None:
        self._leaders = {item: item for item in items}

    def leader(self, item: Item) -> Item:
        leaders = self._leaders
        while leaders[item] is not item:
            leaders[item] = leaders[leaders[item]]
            item = leaders[item]
        return item

    def join(self, a: Item, b: Item) -> None:
        self._leaders[self.leader(a)] = self.leader(b)

    def parts(self) -> list[list[Item]]:
        """Each in the order that the items came in."""
        parts = defaultdict(list)
        for item in self._leaders:
            parts[self.leader(item)].append(item)
        return list(parts.values())


def has_rows(value: Value) -> bool:
    return (
        value.rank > 0
        and 1 < value.shape[0] < _MOST_ROWS
        and 0 < count_of(value.shape[1:]) <= _MOST_WIDTH
        and name_of(value.dtype) not in LABELS
    )


def _picks_rows(along: Along, size: Dim) -> bool:
    return along.axis == 0 and along.by_slices and 0 < size < _MOST_ROWS


def scatters_rows(node: Node) -> bool:
    """For a scatter or its gradient, whatever its reducer and its base."""
    return _picks_rows(node.params["along"], node.params["size"]) and has_rows(node.operand(0))


def can_scatter(node: Node) -> bool:
    reduces = node.params["reducer"].reduce in BY_GROUP and is_float(node.operand(0).dtype)
    return reduces and scatters_rows(node)


def row_operands(node: Node) -> Sequence[int] | None:
    """The places of the operands that go row by row. None if the node cannot be in a loop."""
    primitive = node.primitive
    if primitive in (SCATTER, EXTREMES):
        return (0,) if node.operands[2] is None and can_scatter(node) else None
    if primitive is TOTAL:
        return (0,) if is_float(node.operand(0).dtype) and has_rows(node.operand(0)) else None
    if primitive is PRODUCT:
        a, b = node.inputs
        if node.params["flip_a"]:
            fits = not node.params["flip_b"] and count_of(node.results[0].shape) <= _MOST_ENTRIES
            return (0, 1) if a.rank == 2 and fits and has_rows(a) and has_rows(b) else None
        fits = a.rank == 2 and count_of(b.shape) <= _MOST_ENTRIES
        return (0,) if fits and has_rows(a) and has_rows(node.results[0]) else None
    if primitive not in _KEEPING_ROWS or not has_rows(out := node.results[0]):
        return None
    if primitive is GATHER:
        return () if _picks_rows(node.params["along"], node.operand(0).shape[0]) else None
    if primitive is ELEMENTWISE:
        return [n for n, x in enumerate(node.inputs) if x.rank == out.rank and x.shape[0] != 1]
    if node.params.get("axis") == 0 or node.params.get("order", (0,))[0] != 0:
        return None
    keeps = all(has_rows(x) and x.shape[0] == out.shape[0] for x in node.inputs)
    return range(len(node.inputs)) if keeps else None


_KEEPING_ROWS = (ELEMENTWISE, RESHAPE, GATHER, CONCAT, SLICE, PAD, TRANSPOSE)


def reduces_rows(node: Node) -> bool:
    """Of a node in a loop: whether its result is ready only when the loop has ended."""
    if node.primitive is TOTAL:
        return 0 in node.params["axes"]
    return node.primitive in (SCATTER, EXTREMES) or bool(node.params.get("flip_a"))


def is_free(value: Value) -> bool:
    """Whether it is cheaper for every element-wise reader to compute it than to load it."""
    if value.function != CONVERT:
        return value.function in (CONSTANT, POSITION, "copy")
    source = value.node.operand(0)
    return source.dtype.itemsize < value.dtype.itemsize or not (value.rank or source.function)


def is_free_in_rows(value: Value) -> bool:
    """For a value that goes row by row."""
    return is_free(value) or (value.node.primitive is RESHAPE and bool(row_operands(value.node)))


def index_key(node: Node) -> tuple[Value, Dim, bool]:
    """Equal for the gathers and scatters that go by the same positions."""
    index = node.operand(1)
    while index.node.primitive in (CHECKED_IDS, RESHAPE):
        index = index.node.operand(0)
    size = node.operand(0).shape[0] if node.primitive is GATHER else node.params["size"]
    return index, size, node.params["along"].padded


def sources_in_rows(node: Node, in_rows: bool = True) -> Iterator[tuple[Value, bool]]:
    """What a node in a loop reads, past all that is free, and whether that goes row by row."""
    places = (row_operands(node) or ()) if in_rows else ()
    for place, operand in enumerate(node.operands):
        if operand is None:
            continue
        if (
            is_free_in_rows(operand)
            if place in places
            else node.primitive is ELEMENTWISE and is_free(operand)
        ):
            yield from sources_in_rows(operand.node, place in places)
        else:
            yield operand, place in places


def edge_counts(nodes: Iterable[Node]) -> set[Dim]:
    """The numbers of rows that are edges: several indices go by them, and no table has as many."""
    indices, tables = defaultdict(set), set()
    for node in nodes:
        if node.primitive in (GATHER, SCATTER, EXTREMES) and row_operands(node) is not None:
            index, size, _ = index_key(node)
            indices[rows_of(node)].add(index)
            tables.add(size)
    return {count for count, found in indices.items() if len(found) > 1} - tables


def rows_of(node: Node) -> Dim:
    """How many rows a node in a loop goes through."""
    return (node.operand(0) if reduces_rows(node) else node.results[0]).shape[0]


def regions(nodes: Sequence[Node]) -> dict[Node, list[tuple[Value, bool]]]:
    """The nodes that are to run in loops, each with its `sources_in_rows`."""
    if not any(node.primitive in (GATHER, SCATTER, EXTREMES, TOTAL) for node in nodes):
        return {}
    edges = edge_counts(nodes)
    able = {
        node: list(sources_in_rows(node))
        for node in nodes
        if row_operands(node) is not None
        and (reduces_rows(node) or not is_free_in_rows(node.results[0]))
        and (node.primitive is not PRODUCT or rows_of(node) in edges)
    }
    connected = Partition(able)
    for node, sources in able.items():
        for source, in_rows in sources:
            if in_rows and source.node in able and not reduces_rows(source.node):
                connected.join(node, source.node)
    return {
        node: able[node]
        for part in connected.parts()
        if _is_worth_it(part, bool(edges))
        for node in part
    }


def _is_worth_it(part: list[Node], has_edges: bool) -> bool:
    first, primitives = part[0], {node.primitive for node in part}
    if len(part) == 1:
        counts_rows = first.primitive is SCATTER and first.operand(0).function == "copy"
        return first.primitive is EXTREMES or (counts_rows and first.operand(0).rank == 1)
    if not primitives.isdisjoint((GATHER, SCATTER, EXTREMES)):
        return True
    if not any(node.primitive is TOTAL for node in part):
        return False
    # Without a graph only the last axis is taken for a width, as one in the middle is a length.
    flat = all(node.results[0].rank <= 2 for node in part)
    sums_features = any(node.primitive is TOTAL and not reduces_rows(node) for node in part)
    on_nodes = has_edges and any(node.results[0].rank > 2 for node in part)
    return on_nodes or (flat and sums_features and len(part) >= _LEAST_NODES)
