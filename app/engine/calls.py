"""What a caller asks the engine for, and the graph that gives it."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from app.engine.decompose import Decomposer, derivative_like
from app.engine.differentiate import Stop, jvp, vjp
from app.engine.nans import check_for_nans
from app.engine.program import Program, ProgramHeader, Slot, Step, step_alone
from app.errors import Code, Problem, excerpt
from app.graph.core import INPUT, Graph, Value
from app.ops import find_op
from app.ops.checks import stretched_like
from app.ops.record import GRAD_OUT, Op, Params, Role, Specs, gradient_of, tangent_of
from app.tensors import LABELS, DType, is_float, name_of


class Call(NamedTuple):
    """An op with its parameters, or a program with what `Program.bind` gives."""

    target: str | ProgramHeader
    arguments: Params
    # The results to return. None: all.
    outputs: tuple[str, ...] | None = None
    # Results or inputs that are made whatever `outputs` says, and are not returned.
    kept: tuple[str, ...] = ()
    debug: Literal["nan", "profile"] | None = None


class _Symbol(NamedTuple):
    number: int


class Signature:
    """A call less its sizes and numbers: all that its graph depends on, and so its plan's key.

    Sizes of 0 and 1 stay as they are, as they change what broadcasts. Equal sizes share a symbol.
    """

    def __init__(self, call: Call, specs: Specs) -> None:
        self.call = call
        symbols: dict[int, _Symbol] = {}

        def abstract(size: Any) -> Any:
            if isinstance(size, tuple):
                return tuple([abstract(each) for each in size])
            if type(size) is not int or size < 2:
                return size
            return symbols.get(size) or symbols.setdefault(size, _Symbol(len(symbols)))

        # A model has many weights, but few shapes.
        shapes = {shape: abstract(shape) for shape in {s.shape: None for s in specs.values()}}
        self.tensors = [(name, spec.dtype, shapes[spec.shape]) for name, spec in specs.items()]
        target, self.arguments = call.target, dict[str, Any]()
        alone = isinstance(target, str)
        if isinstance(target, str):
            parameters: Any = {each.name: each for each in find_op(target).parameters}
            self.values = {**find_op(target).defaults, **call.arguments}
        else:
            parameters, self.values = target.arguments, dict(call.arguments)
        for name, parameter in parameters.items():
            value = self.values[name]
            if parameter is None:
                value = np.array(value).dtype
            elif parameter.at_runtime and value is not None:
                value = value if alone and value == parameter.default else type(value)
            self.arguments[name] = abstract(value) if parameter and parameter.is_size else value
        self.sizes = list(symbols)
        self.key: Hashable = (
            target if isinstance(target, str) else target.digest,
            call.outputs, call.kept, call.debug, *self.tensors,
            # 1.0 would pass for 1.
            *(repr(each) if type(each) is float else each for each in self.arguments.values()),
        )  # fmt: skip


class Built(NamedTuple):
    # What is returned, in the reply's order, and then what is kept.
    results: dict[str, Value]
    # The results whose first axis is that of `out` by the op's rule.
    same_rows: Collection[str]


def build(graph: Graph, signature: Signature, stop: Stop, differentiates: bool) -> Built:
    """Unless it `differentiates`, derivatives only have the right dtypes and shapes."""

    def concrete(size: Any) -> Any:
        if isinstance(size, _Symbol):
            return graph.sizes.given(size.number, signature.sizes[size.number])
        return tuple(map(concrete, size)) if isinstance(size, tuple) else size

    given = {
        name: graph.add(INPUT, (), dtype, concrete(shape), name=name)
        for name, dtype, shape in signature.tensors
    }
    if isinstance(signature.call.target, Program):
        given = signature.call.target.defaults.completed(graph, given)
    arguments = {name: concrete(value) for name, value in signature.arguments.items()}
    decomposer = Decomposer(graph, given, arguments, stop, differentiates)
    call = signature.call
    graph.trail = [] if call.debug and differentiates else None
    if isinstance(call.target, str):
        roles, same_rows = _of_op(find_op(call.target), call, given, decomposer)
    else:
        assert isinstance(call.target, Program)
        roles, same_rows = _of_program(call.target, call, given, decomposer), ()

    values = {**given, **roles.outputs}
    leaves = list(roles.leaves.values())
    gradients = vjp(roles.seeds, leaves, stop) if differentiates else [None] * len(leaves)
    values.update(zip(roles.leaves, map(derivative_like, leaves, gradients), strict=True))

    tangents = {}
    for name, of in roles.tangents.items():
        _check_has_tangent(name, of, given[of].dtype)
        tangents[given[of]] = stretched_like(
            given[name], given[of].shape, given[of].dtype, name, of
        )
    primals = [values[name] for name in roles.moving.values()]
    found = jvp(tangents, primals, stop) if differentiates and primals else [None] * len(primals)
    values.update(zip(roles.moving, map(derivative_like, primals, found), strict=True))
    results = {name: values[name] for name in roles.wanted}
    if call.debug == "nan" and differentiates:
        check_for_nans(graph, given, results, stop)
    return Built(results, same_rows)


class _Roles(NamedTuple):
    """What the names of one call mean."""

    wanted: list[str]
    outputs: dict[str, Value]
    seeds: list[tuple[Value, Value]]
    # By the name of its gradient.
    leaves: dict[str, Value]
    # The name of each tangent that is given, or wanted, and the name of its tensor.
    tangents: dict[str, str]
    moving: dict[str, str]


def _tangents_in(given: Collection[str], own: Collection[str]) -> dict[str, str]:
    names = {tangent_of(name): name for name in given}
    tangents = {name: names[name] for name in given if name in names and name not in own}
    for name in given:
        if name.startswith(prefix := tangent_of("")) and name not in own and name not in tangents:
            detail = f"{name} is given, but {name.removeprefix(prefix)} is missing"
            raise Problem(Code.MISSING_TENSOR, detail, name.removeprefix(prefix))
    return tangents


def _check_has_tangent(name: str, of: str, dtype: DType) -> None:
    if not is_float(dtype):
        detail = f"{name} is given, but {of} is {name_of(dtype)}, and only floats have tangents"
        raise Problem(Code.INVALID_DTYPE, detail, name)


def _of_op(
    op: Op, call: Call, given: Mapping[str, Value], decomposer: Decomposer
) -> tuple[_Roles, Collection[str]]:
    step = step_alone(op, tuple(given))
    op = step.op
    decomposer.run([step])
    outputs, rows = decomposer.results
    differentiable = op.differentiable and is_float(decomposer.dtype)
    leaves = {
        gradient_of(each.name): given[each.name]
        for each in op.inputs
        if differentiable and each.role is Role.VALUE and each.name in given
        and is_float(given[each.name].dtype)
    }  # fmt: skip
    seeds = []
    if op.differentiable:
        out, aligned = outputs[op.results[0]], op.align and op.align(decomposer.results, **given)
        if (seed := given.get(GRAD_OUT) if aligned is None else aligned) is not None:
            seeds.append((out, stretched_like(seed, out.shape, out.dtype)))
    tangents = _tangents_in(given, ())
    primals = outputs | leaves if seeds else outputs
    moving = {tangent_of(n): n for n, value in primals.items() if is_float(value.dtype)}
    needs = dict.fromkeys(leaves, GRAD_OUT) | dict.fromkeys(moving, "a tangent")
    wanted = _wanted(call, [*primals, *(moving if tangents else ())], given, needs)
    moving = {name: of for name, of in moving.items() if name in wanted}
    leaves = {n: leaf for n, leaf in leaves.items() if n in wanted or n in moving.values()}
    rows = ("out", *rows, *map(gradient_of, rows))
    return _Roles(wanted, outputs, seeds, leaves, tangents, moving), (*rows, *map(tangent_of, rows))


def _of_program(
    program: Program, call: Call, given: Mapping[str, Value], decomposer: Decomposer
) -> _Roles:
    own, outputs = set(program.inputs), program.outputs
    seeded = {gradient_of(name): name for name in outputs if gradient_of(name) in given}
    leaves = {
        gradient_of(name): given[name]
        for name in program.inputs
        if name in given and is_float(given[name].dtype)
    }
    tangents = _tangents_in(given, own)
    primals = [*outputs, *(leaves if seeded else ())]
    moving = {tangent_of(name): name for name in primals if tangent_of(name) not in outputs}
    needs = dict.fromkeys(leaves, gradient_of(next(iter(outputs))))
    needs |= dict.fromkeys(moving, "a tangent")
    available = dict.fromkeys([*primals, *(moving if tangents else ())])
    named = (name for name in (*(call.outputs or ()), *call.kept) if name not in available)
    steps_named = {name: slot for name in named if (slot := program.result_of_step(name))}
    outputs = outputs | steps_named
    wanted = _wanted(call, available | dict.fromkeys(steps_named), given, needs)
    moving = {name: moving[name] for name in wanted if name in moving and tangents}
    needed = {*wanted, *moving.values()}
    leaves = {name: leaf for name, leaf in leaves.items() if name in needed and seeded}
    needed.update(seeded.values() if leaves else ())

    ends = {name: slot for name, slot in outputs.items() if name in needed}
    steps = _upstream_of(ends.values(), program.steps)
    _check_given(program, given, ends.values(), steps, everything=call.outputs is None)
    decomposer.run(steps)
    values = {name: decomposer.value_of(slot) for name, slot in ends.items()}
    seeds = []
    for name, of in seeded.items() if leaves else ():
        value = values[of]
        seeds.append((value, stretched_like(given[name], value.shape, value.dtype, name, of)))

    for name, of in list(moving.items()):
        if of in values and not is_float(values[of].dtype):
            if name in (*(call.outputs or ()), *call.kept):
                detail = f"{of} is {name_of(values[of].dtype)}, so there is no {name}"
                raise Problem(
                    Code.INVALID_PARAMETER, detail, "keep" if name in call.kept else "outputs"
                )
            del moving[name]
            wanted.remove(name)
    return _Roles(wanted, values, seeds, leaves, tangents, moving)


def _wanted(
    call: Call, available: Collection[str], inputs: Mapping[str, Value], needs: Mapping[str, str]
) -> list[str]:
    """`needs` has, for each derivative, what asks for it."""
    for parameter, names in (("outputs", call.outputs or ()), ("keep", call.kept)):
        for name in names:
            if name in available or (parameter == "keep" and name in inputs):
                continue
            reason = "is not a result of this call"
            if name in needs:
                reason = f"needs {needs[name]} in the body"
            of = name.removeprefix(tangent_of("")).removeprefix(gradient_of(""))
            if of != name and of in inputs and not is_float(dtype := inputs[of].dtype):
                reason = f"does not exist: {of} is {name_of(dtype)}, and only floats have gradients"
            detail = f"{parameter} names {excerpt(name)}, which {reason}"
            detail += f"; its results are {', '.join(available)}"
            detail += "" if isinstance(call.target, str) else ", and any step may be named"
            raise Problem(Code.INVALID_PARAMETER, detail, parameter)
    listed, kept = available if call.outputs is None else call.outputs, set(call.kept)
    return list(dict.fromkeys([*(name for name in listed if name not in kept), *call.kept]))


def _upstream_of(ends: Iterable[Slot], steps: tuple[Step, ...]) -> list[Step]:
    reached = {slot.step for slot in ends}
    for step in reversed(steps):
        if step.name in reached:
            reached.update(each.step for each in step.reads)
    return [step for step in steps if step.name in reached]


def _check_given(
    program: Program, given: Mapping[str, Value], ends: Iterable[Slot], steps: list[Step],
    everything: bool,
) -> None:  # fmt: skip
    """An input may be left out only where `outputs` has no use for it."""
    read = {*ends, *(source for step in steps for source in step.reads)}
    needed = [name for name in program.inputs if everything or Slot("", name) in read]
    for name in needed:
        if name not in given and (path := program.defaults.residents.get(name)):
            detail = f"{name} is by default the author's tensor {excerpt(path)}, which is missing"
            raise Problem(Code.TENSOR_NOT_FOUND, f"{detail}, lost or not shared with you", name)
        if name not in given:
            detail = f"{name} is missing: this call needs {', '.join(needed)}"
            detail += f", and got {', '.join(given) or 'nothing'}"
            raise Problem(Code.MISSING_TENSOR, detail, name)
    for name, value in given.items():
        if name_of(value.dtype) in LABELS and name not in program.inputs:
            detail = f"{name} holds {name_of(value.dtype)}s, but must be numbers"
            raise Problem(Code.INVALID_DTYPE, detail, name)
