"""`debug=nan`: further nodes that find the first step to make a NaN.

Only what a step hands on is looked at. Inside one, a branch that is not chosen may well be NaN.
"""

from collections.abc import Iterator, Mapping

from app.engine.differentiate import Stop
from app.engine.program import blamed
from app.errors import Code, Problem
from app.graph.core import INPUT, Graph, Kind, Primitive, Value
from app.graph.totals import total
from app.kernels.interface import Backend
from app.tensors import FLOAT32, Array, is_float


def check_for_nans(
    graph: Graph, inputs: Mapping[str, Value], results: Mapping[str, Value], stop: Stop
) -> None:
    """Makes the call fail if a value on the graph's trail, or a result, holds a NaN."""
    suspects: dict[Value, Problem] = {}
    for value, problem in _suspects(graph, inputs, results):
        if is_float(value.dtype):
            suspects.setdefault(value, problem)
    floats = {name: value for name, value in inputs.items() if is_float(value.dtype)}
    counts = []
    for value in (*suspects, *floats.values()):
        stop()
        wide = value.widened()
        counts.append(total((~wide.equals(wide)).astype(FLOAT32), range(value.rank)))
    if suspects:
        params = {"problems": tuple(suspects.values()), "inputs": tuple(floats)}
        graph.effects.append(graph.add(_CHECK, tuple(counts), FLOAT32, counts[0].shape, **params))


def _suspects(
    graph: Graph, inputs: Mapping[str, Value], results: Mapping[str, Value]
) -> Iterator[tuple[Value, Problem]]:
    """In the order in which they are computed."""
    assert graph.trail is not None
    placeholders = _of_placeholders(graph)
    between_steps = set(inputs.values())
    # Forward mode differentiates gradients that have placeholders for seeds.
    transposed = set[Value]()
    for step, value, of in list(graph.trail):
        if of is not None and of not in between_steps:
            continue
        between_steps.update((value, value.widened()))
        if value in placeholders:
            transposed.add(value)
        elif step is not None:
            what = "its result" if of is None else "its tangent" if of in transposed else None
            detail = f"{what or 'its gradient, in the backward pass,'} is the first to hold a NaN"
            if step.alone:
                detail = f"{step.name}: {detail}"
            yield value, blamed(Problem(Code.NOT_FINITE, detail), step)
    for name, value in results.items():
        yield value, Problem(Code.NOT_FINITE, f"{name} holds a NaN that no one step made", name)


def _of_placeholders(graph: Graph) -> set[Value | None]:
    """What can never be computed, as it needs an input that no call gives."""
    found = set[Value | None]()
    for node in graph.nodes:
        is_one = node.primitive is INPUT and not isinstance(node.params["name"], str)
        if is_one or not found.isdisjoint(node.operands):
            found.update(node.results)
    return found


def _check(
    backend: Backend, *counts: Array, problems: tuple[Problem, ...], inputs: tuple[str, ...]
) -> Array:
    for problem, count in zip(problems, counts, strict=False):
        if backend.fetch(count).item():
            of_inputs = zip(inputs, counts[len(problems) :], strict=True)
            given = [name for name, each in of_inputs if backend.fetch(each).item()]
            note = f"; a NaN came with the call, in {', '.join(given[:8])}" if given else ""
            raise Problem(problem.code, problem.detail + note, problem.field)
    return counts[0]


_CHECK = Primitive("check_for_nans", _check, kind=Kind.RETURNS)
