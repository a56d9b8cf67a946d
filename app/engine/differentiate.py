"""Derivatives as further nodes of the same graph, so that they can be differentiated in turn.

Each primitive has one rule, for reverse mode. Forward mode is that rule transposed. The derivatives
of half values are float32 throughout, and whoever returns one narrows it.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce

from app.graph.core import ELEMENTWISE, INPUT, MARK, NARROW, RESHAPE, Gradients, Node, Value
from app.graph.layout import CONCAT, TRANSPOSE
from app.graph.totals import TOTAL, summed_to
from app.kernels.functions import FUNCTIONS
from app.kernels.maps import CONVERT
from app.tensors import FLOAT32, FLOAT64, at_least_float32, is_float

Stop = Callable[[], None]

# Each element that these read reaches one element of the result, and their rules only move values.
_MOVING = (RESHAPE, TRANSPOSE, CONCAT)


def ancestors(values: Iterable[Value], first: int = 0) -> list[Node]:
    """The nodes that these values need, in order. Those before number `first` are left out."""
    found: set[Node] = set()
    pending = [value.node for value in values]
    while pending:
        node = pending.pop()
        if node.number >= first and node not in found:
            found.add(node)
            pending += [each.node for each in node.operands if each is not None]
    return sorted(found, key=operator.attrgetter("number"))


def vjp(
    seeds: Sequence[tuple[Value, Value]], leaves: Sequence[Value], stop: Stop
) -> list[Value | None]:
    """The gradient of each leaf, or None for 0. A seed is a value and its gradient."""
    if not (seeds and leaves):
        return [None] * len(leaves)
    nodes = ancestors([value for value, _ in seeds], min(leaf.node.number for leaf in leaves))
    varying, wanted = _downstream_of(leaves, nodes), set(leaves)
    terms: dict[Value, list[Value]] = defaultdict(list)
    for value, gradient in seeds:
        terms[value].append(gradient.widened())

    graph, found = leaves[0].graph, dict[Value, Value | None]()
    origin = graph.origin
    for node in reversed(nodes):
        if not any(each in varying and each in terms for each in node.results):
            continue
        stop()
        graph.origin = node.origin
        incoming = [_sum(terms.pop(each)) if each in terms else None for each in node.results]
        found.update((y, g) for y, g in zip(node.results, incoming, strict=True) if y in wanted)
        if not varying.isdisjoint(node.operands):
            for operand, term in zip(node.operands, _rule(node, incoming, varying), strict=False):
                if term is not None and operand is not None and operand in varying:
                    terms[operand].append(term.widened())
                    if graph.trail is not None:
                        graph.trail.append((node.origin, terms[operand][-1], operand))
    graph.origin = origin
    return [found.get(leaf) for leaf in leaves]


def jvp(
    tangents: Mapping[Value, Value], outputs: Sequence[Value], stop: Stop
) -> list[Value | None]:
    """The tangent of each output, or None for 0.

    Gradients are linear in their seeds. So the gradient of those, for a seed, is the Jacobian
    times the tangents, and it does not read the seed, which can therefore be a placeholder.
    """
    seeds = [
        each.graph.add(INPUT, (), at_least_float32(each.dtype), each.shape, name=object())
        for each in outputs
    ]
    gradients = vjp(list(zip(outputs, seeds, strict=True)), list(tangents), stop)
    pairs = zip(gradients, tangents.values(), strict=True)
    return vjp([(g, tangent) for g, tangent in pairs if g is not None], seeds, stop)


def _downstream_of(leaves: Iterable[Value], nodes: Iterable[Node]) -> set[Value | None]:
    varying: set[Value | None] = set(leaves)
    for node in nodes:
        passes = node.primitive.vjp is not None or node.primitive is ELEMENTWISE
        if passes and not varying.isdisjoint(node.operands):
            varying.update(each for each in node.results if is_float(each.dtype))
    return varying


def _rule(node: Node, incoming: Gradients, varying: set[Value | None]) -> Gradients:
    if node.primitive is ELEMENTWISE:
        assert incoming[0] is not None
        return [
            _through_function(node, place, incoming[0]) if operand in varying else None
            for place, operand in enumerate(node.operands)
        ]
    assert node.primitive.vjp is not None
    pairs = zip(incoming, node.results, strict=True)
    terms = node.primitive.vjp(node, *(g if g is None else g.narrowed(y.dtype) for g, y in pairs))
    if node.primitive not in (*_MOVING, TOTAL) or incoming[0] is None:
        return terms
    if (taken := _mask_of(incoming[0])[0]) is None:
        return terms
    # The positions that a `where` took move as the gradient does.
    masks: Gradients = [taken]
    if node.primitive is not TOTAL:
        masks = node.primitive.vjp(node, taken.broadcast_to(node.results[0].shape))
    return [
        term if term is None or mask is None or not _has_a_slope(x) else term.widened().masked(mask)
        for x, term, mask in zip(node.inputs, terms, masks, strict=False)
    ]


def _mask_of(gradient: Value) -> tuple[Value | None, Value]:
    """The positions that a `where` took, if this gradient came through one, and its value there."""
    if gradient.function != "masked":
        return None, gradient
    return gradient.node.operand(0), gradient.node.operand(1)


def _through_function(node: Node, place: int, gradient: Value) -> Value | None:
    """A position that a `where` did not take stays 0, even if the slope there is NaN."""
    (taken, g), operand, function = _mask_of(gradient), node.operand(place), node.params["function"]
    if function in (CONVERT, NARROW):
        term: Value | None = g.astype(at_least_float32(operand.dtype))
    else:
        rules = FUNCTIONS[function].derivatives
        rule = rules[place] if place < len(rules) else None
        term = None if rule is None else rule(g, node.results[0], *node.operands)
    if term is None:
        return None
    term = term if taken is None else term.masked(taken)
    summed, (taken, _) = summed_to(term, operand.shape), _mask_of(term)
    if taken is None or summed is term or not _has_a_slope(operand):
        return summed
    return summed.masked(
        summed_to(taken.astype(FLOAT32).broadcast_to(term.shape), operand.shape) > 0
    )


def _has_a_slope(value: Value) -> bool:
    """Whether a mask may still be of use to its gradient. If not, computing one is a waste."""
    while value.function in (CONVERT, NARROW, "copy") or value.node.primitive is RESHAPE:
        value = value.node.operand(0)
    return value.node.primitive in (ELEMENTWISE, MARK, TOTAL, *_MOVING)


def _sum(terms: list[Value]) -> Value:
    """Two terms round only once as they are. More are added in float64."""
    if len(terms) == 1:
        return terms[0]
    dtype = terms[0].dtype
    wide = terms if len(terms) == 2 else [term.astype(FLOAT64) for term in terms]
    total: Value = reduce(operator.add, wide).astype(dtype)
    masks = [mask for mask, _ in map(_mask_of, terms) if mask is not None]
    if len(masks) < len(terms):
        return total
    return total.masked(reduce(operator.or_, dict.fromkeys(masks)))
