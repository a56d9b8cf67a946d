"""From a graph to a flat list of launches, which serves any sizes that its guards allow."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from app.engine.differentiate import Stop
from app.engine.expand import Expansion
from app.engine.fuse import fuse
from app.engine.program import Step
from app.engine.rowwise import regions
from app.engine.simplify import (
    Rewriting,
    ancestry,
    steps_in,
    with_factors,
    with_half_products,
    with_tuned_kernels,
)
from app.graph.core import INPUT, RESHAPE, Graph, Node, Primitive, RuntimeScalar, Value
from app.graph.sizes import Dims, Size, Sizes
from app.tensors import DType

# The register that always holds None, for operands that are absent and results that are not wanted.
NOTHING = 0


class Output(NamedTuple):
    register: int
    dtype: DType
    # Its number among the schedule's shapes.
    shape: int
    # The result of the call that it is computed straight into.
    destination: str | None = None


class Launch(NamedTuple):
    primitive: Primitive
    inputs: tuple[int, ...]
    outputs: tuple[Output, ...]
    params: Mapping[str, Any]
    # The params that each call gives anew: a scalar, a size, or one of the schedule's shapes.
    symbolic: tuple[tuple[str, RuntimeScalar | Size | int], ...]
    # The registers that nothing reads afterwards.
    dead: list[int]
    origin: Step | None
    # The names of all steps that it has a part of. Only a graph with a trail lists them.
    steps: tuple[str, ...] = ()


class Schedule(NamedTuple):
    sizes: Sizes
    # Each as the slots of its sizes. Launches have few that differ, and a call evaluates each once.
    shapes: list[tuple[int, ...]]
    # The number of each one's shape.
    registers: list[int]
    inputs: dict[str, int]
    launches: list[Launch]
    results: dict[str, Output]


class Abilities(NamedTuple):
    """What a back end can do beyond the common primitives."""

    loops: bool
    half_products: bool
    prepared_runs: bool


def schedule(
    graph: Graph, results: Mapping[str, Value], measures: Sequence[Node],
    effects: Sequence[Value], stop: Stop, abilities: Abilities,
) -> Schedule:  # fmt: skip
    """The sizes that the data decides are measured first, in order, since any may fail a guard."""
    has_loops = abilities.loops
    nodes = ancestry([*measures, *(x.node for x in (*effects, *results.values()))], set())
    new = Rewriting(graph, nodes, Expansion(graph, nodes).of if has_loops else lambda node: None)
    results = {name: new.value(value) for name, value in results.items()}
    needed, seen = {*results.values(), *map(new.value, effects)}, set[Node]()
    # Rewriting can merge two measures, but sizes are numbered by their launches, so both must run.
    phases = [ancestry([measure], seen) or [measure] for measure in map(new.node, measures)]
    phases.append(ancestry((value.node for value in needed), seen))
    for number in reversed(range(len(phases))):
        stop()
        nodes = with_tuned_kernels(phases[number])
        in_loops = regions(nodes) if has_loops else {}
        stop()
        if abilities.half_products:
            nodes = with_half_products(nodes, in_loops)
        phases[number] = fuse(with_factors(nodes, in_loops), needed, in_loops)
        needed.update(value for node in phases[number] for value in node.inputs)

    # What is made before the last guard has held must not take room in the reply.
    late = {value for node in phases[-1] for value in node.results}
    destinations: dict[Value, str] = {}
    for name, value in results.items():
        source = value.node.operand(0) if value.node.primitive is RESHAPE else value
        if source in late:
            destinations.setdefault(source, name)
    return _in_registers(
        graph, [n for nodes in phases for n in nodes], results, needed, destinations
    )


def _is_symbolic(param: Any) -> bool:
    return isinstance(param, Size | RuntimeScalar) or (
        type(param) is tuple and any(map(_is_symbolic, param))
    )


def _in_registers(
    graph: Graph, nodes: list[Node], results: Mapping[str, Value],
    needed: set[Value], destinations: Mapping[Value, str],
) -> Schedule:  # fmt: skip
    registers: dict[Value | None, int] = {None: NOTHING}

    def register(value: Value | None) -> int:
        return registers.setdefault(value, len(registers))

    shapes: dict[tuple[int, ...], int] = {}

    def shape_of(shape: Dims) -> int:
        return shapes.setdefault(tuple(graph.sizes.of(size).slot for size in shape), len(shapes))

    launches = []
    last_use: dict[int, Launch] = {}
    for node in nodes:
        inputs = tuple(map(register, node.operands))
        # A generated kernel writes all its results.
        whole = "kernel" in node.params
        outputs = tuple(
            Output(
                register(x) if whole or x in needed else NOTHING,
                x.dtype,
                shape_of(x.shape),
                destinations.get(x),
            )
            for x in node.results
        )
        symbolic = tuple(
            (name, shape_of(param) if type(param) is tuple else param)
            for name, param in node.params.items()
            if _is_symbolic(param)
        )
        steps = () if graph.trail is None else steps_in(node, registers)
        launches.append(
            Launch(node.primitive, inputs, outputs, node.params, symbolic, [], node.origin, steps)
        )
        last_use.update(dict.fromkeys((*inputs, *(x.register for x in outputs)), launches[-1]))
    outputs_of_call = {
        name: Output(register(x), x.dtype, shape_of(x.shape)) for name, x in results.items()
    }
    lasting = {NOTHING, *(each.register for each in outputs_of_call.values())}
    for number, launch in last_use.items():
        if number not in lasting:
            launch.dead.append(number)
    given = {
        value.node.params["name"]: number
        for value, number in registers.items()
        if value is not None and value.node.primitive is INPUT
    }
    held = [shape_of(() if value is None else value.shape) for value in registers]
    return Schedule(graph.sizes, list(shapes), held, given, launches, outputs_of_call)
