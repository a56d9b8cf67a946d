"""Writes out the primitives that would need a stored tensor of edges by features.

It runs after differentiation, on the scatters and softmaxes whose rows come from a gather. What it
puts in their place are gathers, plain scatters and element-wise nodes, which all fuse into loops.
"""

import math
from collections.abc import Sequence

from app.engine.rowwise import (
    EXTREMES,
    can_scatter,
    edge_counts,
    reduces_rows,
    row_operands,
    scatters_rows,
)
from app.graph.core import ELEMENTWISE, Graph, Node, Value
from app.graph.indexing import GATHER, SCATTER, SCATTER_GRADIENT, SUM, Reducer, gather, scatter
from app.graph.products import PRODUCT, product
from app.graph.segments import CHECKED_IDS, SEGMENT_COUNT
from app.graph.sizes import Dim, count_of
from app.graph.softmax import SOFTMAX, SOFTMAX_GRADIENT
from app.kernels.maps import CONVERT
from app.tensors import FLOAT64, at_least_float32, is_float

# A softmax over rows up to this wide is stored, and left to its tuned kernel.
_MOST_HEADS = 16


class Expansion:
    def __init__(self, graph: Graph, nodes: Sequence[Node]) -> None:
        self._edges = edge_counts(nodes)
        self._gathered: dict[Value, bool] = {}
        # The ids that are known to name segments, as scatters take them, and their count.
        self._segments: dict[Value | None, tuple[Value, Dim]] = {
            node.operand(0): (node.results[0], node.params["count"])
            for node in nodes
            if node.primitive is CHECKED_IDS
        }
        for node, count in graph.measures.items():
            if node.primitive is SEGMENT_COUNT:
                self._segments[node.operand(0)] = node.operand(0), count

    def _is_gathered(self, value: Value) -> bool:
        """Whether it comes from gathered rows, by steps that a loop can take."""
        pending = [value]
        while pending:
            if (current := pending[-1]) in self._gathered:
                pending.pop()
                continue
            node = current.node
            places = None if reduces_rows(node) else row_operands(node)
            if places and node.primitive is PRODUCT and current.shape[0] not in self._edges:
                places = None
            sources = [node.operand(place) for place in places or ()]
            if unknown := [each for each in sources if each not in self._gathered]:
                pending += unknown
                continue
            is_gather = places is not None and node.primitive is GATHER
            self._gathered[current] = is_gather or any(map(self._gathered.get, sources))
        return self._gathered[value]

    def of(self, node: Node) -> Sequence[Value] | None:
        """What replaces its results, if anything."""
        if node.primitive in (SCATTER, SCATTER_GRADIENT):
            if _is_short_product(node) and self._is_gathered(node.operand(0)):
                return _product(node)
            if not (can_scatter(node) and self._is_gathered(node.operand(0))):
                return None
            if node.primitive is SCATTER_GRADIENT:
                return _Reduction(node).gradients(node.operand(3))
            reordered = self._product_last(node)
            return [_Reduction(node).value() if reordered is None else reordered]
        if node.primitive in (SOFTMAX, SOFTMAX_GRADIENT):
            x, segments = node.operand(0), self._segments.get(node.operands[1])
            if (
                segments
                and not node.params["variant"].log
                and count_of(x.shape[1:]) > _MOST_HEADS
                and self._is_gathered(x)
            ):
                expand = _softmax if node.primitive is SOFTMAX else _softmax_gradient
                return [expand(node, *segments).narrowed(x.dtype)]
        return None

    def _product_last(self, node: Node) -> Value | None:
        """A matrix can multiply each group's sum, in place of each of its rows."""
        src, sign = node.operand(0), 1
        if src.function == "negative":
            src, sign = src.node.operand(0), -1
        inner, params = src.node, node.params
        if (
            inner.primitive is not PRODUCT
            or params["reducer"].reduce != "sum"
            or node.operands[2] is not None
        ):
            return None
        a, b = inner.inputs
        if params["size"] >= a.shape[0] or a.shape[1] > 2 * src.shape[1]:
            return None
        summed = scatter(a, node.operand(1), params["size"], params["along"])
        return product(summed if sign > 0 else -summed, b, False, inner.params["flip_b"])


def _is_nan(x: Value) -> Value:
    return ~x.equals(x)


def _as_stored(x: Value) -> Value:
    """Unlike `widened`, this keeps the rounding to a half type, which decides what ties."""
    wide = at_least_float32(x.dtype)
    return x if wide == x.dtype else x.graph.add(ELEMENTWISE, (x,), wide, x.shape, function=CONVERT)


class _Reduction:
    """A scatter, as a plain reduction of its rows that is then combined with its base."""

    def __init__(self, node: Node) -> None:
        self._src, self._index, self._base = node.operand(0), node.operand(1), node.operands[2]
        self._along, self._size = node.params["along"], node.params["size"]
        self._reducer: Reducer = node.params["reducer"]

    def _scatter(self, src: Value, reducer: Reducer = SUM) -> Value:
        return scatter(src, self._index, self._size, self._along, reducer)

    def _to_rows(self, table: Value) -> Value:
        return gather(table, self._index, self._along)

    def _counts(self) -> Value:
        ones = self._src.graph.full(self._src.shape[:1], 1, FLOAT64)
        return self._scatter(ones).reshape((self._size, *[1] * (self._src.rank - 1)))

    def base_counts(self) -> Value:
        """Where the base takes part."""
        untouched = self._counts().equals(0)
        return untouched.like(True) if self._reducer.include_self else untouched

    def _divisor(self) -> Value:
        if self._base is None:
            return self._counts()
        return self._counts() + self.base_counts().astype(FLOAT64)

    def _extremes(self) -> tuple[Value, Value, Value | None]:
        """The value, the number of ties, and where the base is one of them."""
        src, reduce = self._src, self._reducer.reduce
        shape, wide = (self._size, *src.shape[1:]), at_least_float32(src.dtype)
        params = {"along": self._along, "reducer": Reducer(reduce), "size": self._size}
        results = (wide, shape), (wide, shape)
        best, ties = src.graph.node(EXTREMES, (src, self._index, None), results, params).results
        if self._base is None:
            return best, ties, None
        base, counts = _as_stored(self._base), self.base_counts()
        beats = (base > best if reduce == "max" else base < best) | (_is_nan(base) & ~_is_nan(best))
        alone = counts & (beats | self._counts().equals(0))
        best = alone.select(base, best)
        among = counts & (base.equals(best) | _is_nan(base))
        return best, alone.select(0, ties) + among.astype(wide), among

    def value(self) -> Value:
        dtype, reduce = self._src.dtype, self._reducer.reduce
        if reduce in ("max", "min"):
            return self._extremes()[0].narrowed(dtype)
        if self._base is None:
            return self._scatter(self._src, self._reducer)
        total = self._scatter(self._src.astype(FLOAT64))
        total += self.base_counts().select(self._base.astype(FLOAT64), 0)
        return (total / self._divisor() if reduce == "mean" else total).narrowed(dtype)

    def gradients(self, incoming: Value) -> list[Value]:
        """Of the rows and of the base."""
        share, reduce = incoming.widened(), self._reducer.reduce
        if reduce in ("max", "min"):
            best, ties, of_base = self._extremes()
            share = share / ties if self._reducer.split_ties else share
            src = _as_stored(self._src)
            of_src = (src.equals(self._to_rows(best)) | _is_nan(src)).select(
                self._to_rows(share), 0
            )
        else:
            share = share / self._divisor().astype(share.dtype) if reduce == "mean" else share
            of_src, of_base = self._to_rows(share), self.base_counts()
        found = of_src, share if of_base is None else of_base.select(share, 0)
        return [each.narrowed(self._src.dtype) for each in found]


def _is_short_product(node: Node) -> bool:
    """Logarithms in float64 give all the digits of a product of a shorter type."""
    src, is_product = node.operand(0), node.params["reducer"].reduce == "prod"
    return is_product and is_float(src.dtype) and src.dtype != FLOAT64 and scatters_rows(node)


def _product(node: Node) -> list[Value]:
    """Its value or its gradients, from sums alone. So no partial product overflows."""
    src, index, base = node.operand(0), node.operand(1), node.operands[2]
    along, size = node.params["along"], node.params["size"]

    def parts(factors: Value) -> list[Value]:
        """What adds up: the logarithm, a minus sign, and whether it is 0, infinite or NaN."""
        x = _as_stored(factors)
        special = [x.equals(0), abs(x).equals(math.inf), _is_nan(x)]
        regular = (special[0] | special[1] | special[2]).select(1, abs(x)).astype(FLOAT64)
        flags = [(x < 0) | (1 / x < 0), *special]
        return [regular.apply("log"), *(flag.astype(FLOAT64) for flag in flags)]

    def joined(log: Value, signs: Value, zeros: Value, infinities: Value, nans: Value) -> Value:
        size = (infinities > 0).select(math.inf, (zeros > 0).select(0, log.apply("exp")))
        size = ((nans > 0) | ((zeros > 0) & (infinities > 0))).select(math.nan, size)
        return (signs * 0.5).apply("floor").equals(signs * 0.5).select(size, -size)

    own = parts(src)
    sums = [scatter(each, index, size, along) for each in own]
    counts = _Reduction(node).base_counts()
    if base is not None:
        of_base = [counts.select(each, 0) for each in parts(base)]
        sums = [a + b for a, b in zip(sums, of_base, strict=True)]
    if node.primitive is SCATTER:
        value = joined(*sums)
        return [(value if base is not None else counts.select(0, value)).narrowed(src.dtype)]
    g = node.operand(3).astype(FLOAT64)
    others = joined(*(gather(a, index, along) - b for a, b in zip(sums, own, strict=True)))
    gradients = [others * gather(g, index, along), g]
    if base is not None:
        others = joined(*(a - b for a, b in zip(sums, of_base, strict=True)))
        gradients[1] = counts.select(others * g, 0)
    return [each.narrowed(src.dtype) for each in gradients]


def _over_segment(x: Value, ids: Value, count: Dim) -> Value:
    return gather(scatter(x, ids, count), ids)


def _softmax(node: Node, ids: Value, count: Dim) -> Value:
    x = _as_stored(node.operand(0))
    top = gather(scatter(x, ids, count, reducer=Reducer("max")), ids)
    # What the subtraction rounds away would cost a float32 result 1e-6 at a distance of 20.
    distance = x - top
    back = distance - x
    lost = (x - (distance - back)) - (top + back)
    terms = distance.apply("exp")
    terms = (terms > 0).select(terms + terms * lost, terms)
    out = terms / _over_segment(terms, ids, count)
    return top.equals(-math.inf).select(0, out) if node.params["variant"].zero_masked else out


def _softmax_gradient(node: Node, ids: Value, count: Dim) -> Value:
    """A probability of 0 wins over an infinite or NaN factor."""
    out, g = node.operand(0).widened(), node.operand(2).widened()
    mean = _over_segment(out.equals(0).select(0, out * g), ids, count)
    return out.equals(0).select(0, out * (g - mean))
