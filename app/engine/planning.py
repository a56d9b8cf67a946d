"""All that can be known of a call before its data is read."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from app.engine.cache import WeighedCache
from app.engine.fusion import fused
from app.engine.graph import Call, Graph, Late, Node, Slot, blaming
from app.engine.instructions import Instruction, copying
from app.engine.reverse import Sweep
from app.engine.rules import rule_of
from app.errors import Code, Problem, excerpt
from app.ops import find_op
from app.ops.checks import check_grad_out
from app.ops.record import GRAD_OUT, Op, Specs, gradient_of
from app.tensors import STRING, TensorSpec, is_float, name_of


class Plan(NamedTuple):
    instructions: list[Instruction]
    # After each instruction, the tensors that nothing reads any more.
    dead: list[list[Slot]]
    # Of the inputs and of the steps' results.
    specs: dict[Slot, TensorSpec]
    # What is returned, in the reply's order, and then what is kept.
    results: dict[str, TensorSpec]
    # The result that each of these tensors is computed straight into.
    destinations: dict[Slot, str]
    returned: dict[str, TensorSpec]
    # Whether the op's rule gives all that is returned one first axis.
    shares_rows: bool
    late: Late | None = None


class _Draft(NamedTuple):
    instructions: list[Instruction]
    specs: dict[Slot, TensorSpec]
    results: dict[str, tuple[Slot, TensorSpec]]
    same_rows: Collection[str] = ()


# Some 30 MB at most.
_PLANS: WeighedCache[Plan] = WeighedCache(30_000)


def plan(call: Call, specs: Specs) -> Plan:
    """For tensors whose names the op or the graph knows. Callers must not change the plan."""
    key = (call.target, *call.params.items(), call.outputs, call.kept, *specs.items())
    shared = _PLANS.get(key)
    if shared is None:
        if isinstance(call.target, Graph):
            shared = _finished(call, _of_graph(call.target, call, specs))
        else:
            shared = _finished(call, _of_op(find_op(call.target), call, specs))
        _PLANS.put(key, shared, weight=len(shared.instructions) + len(shared.specs))
    return shared if call.late is None else shared._replace(late=call.late)


def _of_op(op: Op, call: Call, specs: Specs) -> _Draft:
    params = {**op.defaults, **call.params}
    rule = rule_of(op, params, specs)
    has_own_pattern = any(extra.name in specs for extra in op.extras)
    if op.differentiable and GRAD_OUT in specs and not has_own_pattern:
        check_grad_out(specs[GRAD_OUT].shape, rule.forward["out"])
    available = rule.forward | rule.gradients if GRAD_OUT in specs else rule.forward
    wanted = _wanted(call, available, specs, dict.fromkeys(rule.gradients, GRAD_OUT))
    inputs = {name: Slot("", name) for name in specs}
    made = {name: Slot(op.name, name) for name in wanted if name in available}
    every = {**specs, **available}
    return _Draft(
        [Instruction(op.name, op, params, inputs, made, rule)] if made else [],
        {slot: specs[name] for name, slot in inputs.items()}
        | {slot: available[name] for name, slot in made.items()},
        {name: ((inputs | made)[name], every[name]) for name in wanted},
        {"out", *rule.rows_of_out, *map(gradient_of, rule.rows_of_out)},
    )


def _of_graph(graph: Graph, call: Call, given: Specs) -> _Draft:
    outputs = dict(graph.outputs)
    seeded = {gradient_of(name): s for name, s in outputs.items() if gradient_of(name) in given}
    leaves = {
        gradient_of(name): Slot("", name)
        for name in graph.inputs
        if name in given and is_float(given[name].dtype)
    }
    available = outputs | leaves if seeded else outputs
    first_seed = gradient_of(graph.outputs[0][0])
    wanted = _wanted(call, available, given, dict.fromkeys(leaves, first_seed))
    leaves = {name: slot for name, slot in leaves.items() if name in wanted and seeded}
    values = {name: outputs.get(name, Slot("", name)) for name in wanted if name not in leaves}
    ends = [*values.values(), *(seeded.values() if leaves else ())]
    nodes = _upstream_of(ends, graph.nodes)
    _check_given(graph, given, ends, nodes, everything=call.outputs is None)

    specs = {Slot("", name): spec for name, spec in given.items()}
    steps, unsure = _inferred(nodes, specs)
    _check_made(ends, specs)
    sweep = Sweep(fused(steps, specs, ends), specs, unsure, leaves.values())
    for slot in values.values():
        sweep.need(slot)
    for name, slot in seeded.items() if leaves else ():
        check_grad_out(given[name].shape, specs[slot], name)
        sweep.seed(slot, Slot("", name))
    sweep.run()
    results = {name: (slot, specs[slot]) for name, slot in values.items()}
    results |= {name: (sweep.gradient(leaf), specs[leaf]) for name, leaf in leaves.items()}
    return _Draft(sweep.instructions, specs, {name: results[name] for name in wanted})


def _wanted(
    call: Call, available: Collection[str], inputs: Specs, needs: Mapping[str, str]
) -> list[str]:
    """`needs` has, for each gradient, a tensor whose presence asks for it."""
    for parameter, names in (("outputs", call.outputs or ()), ("keep", call.kept)):
        for name in names:
            if name in available or (parameter == "keep" and name in inputs):
                continue
            reason = "is not a result of this call"
            if name in needs:
                reason = f"needs {needs[name]} in the body"
            detail = f"{parameter} names {excerpt(name)}, which {reason}"
            detail += f"; its results are {', '.join(available)}"
            raise Problem(Code.INVALID_PARAMETER, detail, parameter)
    listed = available if call.outputs is None else call.outputs
    return list(dict.fromkeys([*(name for name in listed if name not in call.kept), *call.kept]))


def _upstream_of(ends: Iterable[Slot], nodes: tuple[Node, ...]) -> list[Node]:
    reached = {slot.step for slot in ends}
    for node in reversed(nodes):
        if node.name in reached:
            reached.update(source.step for _, source in node.inputs if isinstance(source, Slot))
    return [node for node in nodes if node.name in reached]


def _check_given(
    graph: Graph, given: Specs, ends: list[Slot], nodes: list[Node], everything: bool
) -> None:
    """An input may be left out only where `outputs` has no use for it."""
    read = {*ends, *(source for node in nodes for _, source in node.inputs)}
    needed = [name for name in graph.inputs if everything or Slot("", name) in read]
    for name in needed:
        if name not in given:
            detail = f"{name} is missing: this call needs {', '.join(needed)}"
            detail += f", and got {', '.join(given) or 'nothing'}"
            raise Problem(Code.MISSING_TENSOR, detail, name)
    for name, spec in given.items():
        if name not in graph.inputs and name_of(spec.dtype) == STRING:
            raise Problem(Code.INVALID_DTYPE, f"{name} holds strings, but must be numbers", name)


def _inferred(
    nodes: list[Node], specs: dict[Slot, TensorSpec]
) -> tuple[list[Instruction], set[Slot]]:
    """Adds each result to `specs`. Also gives those whose shape is sure only once they are made."""
    steps: list[Instruction] = []
    unsure: set[Slot] = set()
    for node in nodes:
        op = find_op(node.op)
        params = {**op.defaults, **dict(node.params)}
        step = Instruction(node.name, op, params, dict(node.inputs), blame={None: node})
        with blaming(step.blame):
            _check_made(step.reads, specs)
            rule = step.rule_for(specs)
        results = {name: Slot(node.name, name) for name in rule.forward}
        specs.update({results[name]: spec for name, spec in rule.forward.items()})
        sure = unsure.isdisjoint(step.reads)
        unsure.update(slot for slot in results.values() if specs[slot].open_axes or not sure)
        steps.append(replace(step, results=results, rule=rule if sure else None))
    return steps, unsure


def _check_made(slots: Iterable[Slot], specs: Collection[Slot]) -> None:
    for slot in slots:
        if slot not in specs:
            detail = f"with its parameters, step {slot.step} gives no {slot.name}"
            raise Problem(Code.INVALID_PROGRAM, detail, slot.step)


def _finished(call: Call, draft: _Draft) -> Plan:
    instructions = list(draft.instructions)
    destinations: dict[Slot, str] = {}
    for name, (slot, _) in draft.results.items():
        if not slot.step or slot in destinations:
            source, slot = slot, Slot("a copy", name)
            instructions.append(copying(source, slot))
        destinations[slot] = name

    last_use = {
        slot: place
        for place, each in enumerate(instructions)
        for slot in (*each.results.values(), *each.reads)
    }
    dead: list[list[Slot]] = [[] for _ in instructions]
    for slot, place in last_use.items():
        dead[place].append(slot)

    results = {name: spec for name, (_, spec) in draft.results.items()}
    returned = {name: spec for name, spec in results.items() if name not in call.kept}
    shares_rows = all(spec.rank for spec in returned.values()) and (
        len(returned) == 1 or all(name in draft.same_rows for name in returned)
    )
    return Plan(instructions, dead, draft.specs, results, destinations, returned, shares_rows)
