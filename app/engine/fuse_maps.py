"""Fuses element-wise nodes into maps, so that a chain of them is one pass over memory.

Every node gets a level, counted back from the results, and runs as late as its readers allow. Only
a step between two element-wise nodes of one shape stays within a level. So the connected nodes of a
level can be one kernel, and no cycle can come of that.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator

from app.engine.simplify import in_order, replacement
from app.graph.core import ELEMENTWISE, NARROW, Node, Primitive, Value
from app.graph.sizes import Dims, count_of
from app.kernels.interface import Backend
from app.kernels.maps import CONSTANT, CONVERT, LOAD, POSITION, Map, Term
from app.tensors import Array, Shape, name_of

# These bound the time that one kernel takes to compile.
_MOST_NODES, _MOST_RECOMPUTED = 192, 96


def _run(
    backend: Backend, *arrays: Array, kernel: Map, sizes: Shape, constants: tuple[int, ...]
) -> None:
    if 0 not in sizes:
        inputs = len(arrays) - len(kernel.outputs)
        backend.map(kernel, sizes, constants, arrays[:inputs], arrays[inputs:])


MAP = Primitive("map", _run)


def is_free(value: Value) -> bool:
    """Whether it is cheaper for every reader to compute it than to load it."""
    if value.function != CONVERT:
        return value.function in (CONSTANT, POSITION, "copy")
    source = value.node.operand(0)
    return source.dtype.itemsize < value.dtype.itemsize or not (value.rank or source.function)


def _sources(value: Value) -> Iterator[Value]:
    """What an element-wise value is computed from, past all that is free."""
    for operand in value.node.inputs:
        if is_free(operand):
            yield from _sources(operand)
        else:
            yield operand


def fuse_maps(nodes: list[Node], needed: Collection[Value]) -> list[Node]:
    """`needed` are the values that must lie in memory afterwards."""
    stored = set(needed)
    others, groups = _grouped(nodes, stored)
    computed = {value for group in groups for value in group}
    place = {node: number for number, node in enumerate(nodes)}
    fused = [(place[node], node) for node in others]
    for group in groups:
        for end in range(len(group), 0, -_MOST_NODES):
            members = group[max(end - _MOST_NODES, 0) : end]
            if outputs := [value for value in members if value in stored]:
                body = _body(outputs, set(members), computed, stored)
                node = _map_of(sorted(body, key=lambda value: place[value.node]), outputs)
                stored.update(node.inputs)
                fused.append((place[outputs[-1].node], node))
    return in_order([node for _, node in sorted(fused, key=lambda pair: pair[0])])


def _grouped(nodes: list[Node], stored: set[Value]) -> tuple[list[Node], list[list[Value]]]:
    """The other nodes that are needed, and the groups, the last to run first. Adds to `stored`."""
    levels = dict.fromkeys(stored, 0)
    others, members = [], []
    # For each value: the element-wise values of its own shape that read it.
    readers: dict[Value | None, list[Value]] = defaultdict(list)
    for node in reversed(nodes):
        level = max((levels[each] for each in node.results if each in levels), default=None)
        if level is None and node.results:
            continue
        level = level or 0
        if node.primitive is not ELEMENTWISE:
            others.append(node)
            stored.update(node.inputs)
            for source in node.inputs:
                levels[source] = max(levels.get(source, 0), level + 1)
            continue
        members.append(value := node.results[0])
        if not value.rank:
            # A launch costs far more than a number does, so all numbers of a level share one.
            readers[None].append(value)
        for source in _sources(value):
            alike = source.shape == value.shape
            if alike:
                readers[source].append(value)
            else:
                stored.add(source)
            joins = alike and source.function is not None
            levels[source] = max(levels.get(source, 0), level + (not joins))

    leaders = {value: value for value in members}

    def leader(value: Value) -> Value:
        while leaders[value] is not value:
            leaders[value] = leaders[leaders[value]]
            value = leaders[value]
        return value

    for shared, listed in readers.items():
        first: dict[int, Value] = {}
        for value in [shared, *listed] if shared in leaders else listed:
            assert value is not None
            leaders[leader(value)] = leader(first.setdefault(levels[value], value))
    groups: dict[Value, list[Value]] = defaultdict(list)
    for value in reversed(members):
        groups[leader(value)].append(value)
    return others, sorted(groups.values(), key=lambda group: levels[group[0]])


def _reach(
    start: Iterable[Value], inside: Callable[[Value], bool], most: float = float("inf")
) -> tuple[set[Value], set[Value]]:
    """These values and their sources, as far as those are `inside`; and the first that are not."""
    found, border, pending = set[Value](), set[Value](), list(start)
    while pending and len(found) <= most:
        if (value := pending.pop()) not in found:
            found.add(value)
            for source in _sources(value):
                (pending.append if inside(source) else border.add)(source)
    return found, border


def _body(
    outputs: list[Value], members: set[Value], computed: set[Value], stored: set[Value]
) -> set[Value]:
    """With what an earlier map would store for this one alone, if that saves loads."""
    body, loads = _reach(outputs, members.__contains__)

    def is_passing(value: Value) -> bool:
        return value in computed and value not in stored

    saved = [value for value in loads if is_passing(value)]
    again, instead = _reach(saved, is_passing, _MOST_RECOMPUTED)
    more = [value for value in instead - loads if value.shape == outputs[0].shape]
    return body | again if len(again) <= _MOST_RECOMPUTED and len(more) <= len(saved) else body


def _map_of(body: list[Value], outputs: list[Value]) -> Node:
    shape, inside = outputs[0].shape, set(body)
    numbers: dict[Value, int] = {}
    terms: list[Term] = []
    inputs, constants = [], []

    def term_of(value: Value) -> int:
        if value in numbers:
            return numbers[value]
        function, dtype = value.function, name_of(value.dtype)
        padded = (1,) * (len(shape) - value.rank) + value.shape
        if function is None or not (value in inside or is_free(value)):
            inputs.append(value)
            term = Term(LOAD, dtype, varies=tuple(size != 1 for size in padded))
        elif function == "copy":
            return term_of(value.node.operand(0))
        elif function == POSITION:
            term = Term(POSITION, dtype, varies=tuple(size != 1 for size in padded))
        else:
            if function == CONSTANT:
                constants.append(value.node.params["word"])
            operands = tuple(map(term_of, value.node.inputs))
            term = Term(CONVERT if function == NARROW else function, dtype, operands)
        numbers[value] = len(terms)
        terms.append(term)
        return numbers[value]

    for value in body:
        term_of(value)
    results = tuple(map(term_of, outputs))
    leaves = [term.varies for term in terms if term.function in (LOAD, POSITION)]
    runs = _runs_of_axes(shape, leaves)
    for number, term in enumerate(terms):
        if term.function in (LOAD, POSITION):
            terms[number] = term._replace(varies=tuple(bool(r) and term.varies[r[0]] for r in runs))
    params = {
        "kernel": Map(len(runs), tuple(terms), results),
        "sizes": tuple(count_of(shape[axis] for axis in run) for run in runs),
        "constants": tuple(constants),
    }
    return replacement(outputs[-1].node, MAP, inputs, outputs, params)


def _runs_of_axes(shape: Dims, leaves: list[tuple[bool, ...]]) -> list[list[int]]:
    """Neighbouring axes count as one if every operand treats them alike. There is at least one."""
    runs: list[list[int]] = []
    for axis in (axis for axis, size in enumerate(shape) if size != 1):
        if runs and all(varies[axis] == varies[runs[-1][0]] for varies in leaves):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs or [[]]
