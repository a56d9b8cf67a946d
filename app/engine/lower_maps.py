"""Describes a fused set of element-wise nodes as a map, which a back end can render."""

from app.engine.rowwise import is_free
from app.engine.simplify import replacement
from app.graph.core import NARROW, Node, Primitive, Value
from app.graph.sizes import Dims, count_of
from app.kernels.interface import Backend
from app.kernels.maps import CONSTANT, CONVERT, LOAD, POSITION, Map, Term
from app.tensors import Array, Shape, name_of


def _run(
    backend: Backend, *arrays: Array, kernel: Map, sizes: Shape, constants: tuple[int, ...]
) -> None:
    if 0 not in sizes:
        inputs = len(arrays) - len(kernel.outputs)
        backend.map(kernel, sizes, constants, arrays[:inputs], arrays[inputs:])


MAP = Primitive("map", _run)


def map_of(nodes: list[Node], stored: list[Node]) -> Node:
    """The nodes are in order, and have one shape."""
    body, outputs = ([node.results[0] for node in each] for each in (nodes, stored))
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
