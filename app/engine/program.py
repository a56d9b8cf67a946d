"""A program, read from its JSON. An op that is called alone is a program of one step."""

import copyreg
import hashlib
import json
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from app.cache import WeighedCache
from app.engine.defaults import Defaults
from app.errors import Code, Problem, excerpt
from app.ops import find_op
from app.ops.grad import GRAD
from app.ops.parameters import element, parsed
from app.ops.record import Op, Parameter, Params

_NOT_FINITE = ("NaN", "Infinity", "-Infinity")


class Slot(NamedTuple):
    """A step's result, or with no step an input of the call."""

    step: str
    name: str

    def __str__(self) -> str:
        return self.step if self.name == "out" and self.step else ".".join(filter(None, self))


class Argument(NamedTuple):
    """Stands for a number or a parameter that each call gives, under this name."""

    name: str


Source = Slot | Argument | float


class Step(NamedTuple):
    name: str
    op: Op
    inputs: Mapping[str, Source]
    # All of the op's. Each is a value or an `Argument`.
    params: Params
    alone: bool = False
    # Where its author wrote it, such as a file and a line.
    at: str | None = None
    # What "@n" stands for, by the parameter and, in a list, the place.
    sizes: Mapping[tuple[str, int], Slot] = {}

    @property
    def reads(self) -> list[Slot]:
        return [*(x for x in self.inputs.values() if isinstance(x, Slot)), *self.sizes.values()]


class _Template(NamedTuple):
    """How an argument is made from the call's variables. With no parameter, it is a number."""

    step: str
    parameter: Parameter | None
    given: Any


def op_of_step(name: str) -> Op:
    return GRAD if name == GRAD.name else find_op(name)


# A plan names steps in its errors, and may be sent to another process.
copyreg.pickle(Op, lambda op: (op_of_step, (op.name,)))


def variables_in(given: Any) -> list[str]:
    """Of one input or parameter of a step."""
    items = given if isinstance(given, list | tuple) else [given]
    return [item[1:] for item in items if isinstance(item, str) and item.startswith("$")]


class ProgramHeader:
    """A program without its steps: enough to bind a call, and to find a plan made for it."""

    def __init__(self, program: "Program") -> None:
        self.text: str = program.text
        self.digest: bytes = program.digest
        self.inputs: tuple[str, ...] = program.inputs
        self.variables: dict[str, str] = program.variables
        self.arguments: dict[str, Parameter | None] = program.arguments
        self.defaults: Defaults = program.defaults
        self.step_count: int = program.step_count
        self.output_count: int = program.output_count
        self._templates: dict[Hashable, tuple[str, _Template]] = program._templates
        binding = [template.step for _, template in self._templates.values()]
        self._places: dict[str, str | None] = {step: program._places[step] for step in binding}

    def bind(self, name: str, variables: Mapping[str, str]) -> dict[str, Any]:
        """The arguments of a call. `name` is the program's, for errors."""
        variables = {**self.defaults.variables, **variables}
        for variable in self.variables:
            if variable not in variables:
                detail = f"{name} needs the query parameter {variable}, for its ${variable}"
                raise Problem(Code.INVALID_PARAMETER, detail, variable)
        arguments = {}
        for argument, (step, parameter, given) in self._templates.values():
            with self.naming(step):
                if parameter is None:
                    arguments[argument] = _number(given[1:], variables[given[1:]])
                else:
                    arguments[argument] = _filled(parameter, given, variables)
        return arguments

    @contextmanager
    def naming(self, step: str) -> Iterator[None]:
        try:
            yield
        except Problem as problem:
            # The program is at fault here, and not the address that it was sent to.
            code = Code.INVALID_PROGRAM if problem.code is Code.UNKNOWN_OP else problem.code
            detail = f"step {step}: {problem}{_written_at(self._places[step])}"
            raise Problem(code, detail, problem.field or step) from None


class Program(ProgramHeader):
    """Its steps are in an order in which each follows those that it reads."""

    def __init__(self, text: str) -> None:
        """The text has the members and types of a program. All else is checked here."""
        self.text, self.digest = text, hashlib.sha256(text.encode()).digest()
        document = json.loads(text)
        self.inputs = tuple(document["inputs"])
        # Each with the first step that uses it.
        self.variables = {}
        # The parameter that each argument is, if it is one.
        self.arguments = {}
        self._templates = {}
        self._inputs = set(self.inputs)
        self._ops: dict[str, Op] = {}
        self._places = {source["name"]: source.get("at") for source in document["steps"]}
        for source in document["steps"]:
            with self.naming(source["name"]):
                self._ops[source["name"]] = op_of_step(source["op"]).for_inputs(source["inputs"])
        self.steps = _sorted({source["name"]: self._step(source) for source in document["steps"]})
        self.outputs = {
            name: self._slot(target, f"the output {name}", name)
            for name, target in document["outputs"].items()
        }
        self.step_count, self.output_count = len(self.steps), len(self.outputs)
        # Those that some step takes as an index or a shape.
        self.integral_inputs = frozenset(
            source.name
            for step in self.steps
            for name, source in step.inputs.items()
            if isinstance(source, Slot) and not source.step and step.op.tensors[name].is_integral
        )
        given = document.get("defaults", {})
        self.defaults = Defaults(given, self._inputs, self.variables, self.integral_inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return program_of, (self.digest, self.text)

    def result_of_step(self, name: str) -> Slot | None:
        """What `step` or `step.result` stands for, if anything."""
        step, _, result = (name, "", "") if name in self._ops else name.rpartition(".")
        if step not in self._ops or name in self._inputs:
            return None
        results = self._ops[step].results
        return Slot(step, result or results[0]) if name == step or result in results else None

    def _step(self, source: Mapping[str, Any]) -> Step:
        name, op, given = source["name"], self._ops[source["name"]], source.get("params", {})
        with self.naming(name):
            _check_keys(op, source["inputs"], given)
            inputs = {key: self._source(name, key, each) for key, each in source["inputs"].items()}
            given, sizes = self._without_sizes(op, given)
            params = op.defaults | {
                each.name: self._parameter(name, each, given[each.name])
                for each in op.parameters
                if given.get(each.name) is not None
            }
        return Step(name, op, inputs, params, at=self._places[name], sizes=sizes)

    def _without_sizes(
        self, op: Op, given: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[tuple[str, int], Slot]]:
        """The parameters with 1 in place of each "@n", and what those stand for."""
        rest, sizes = dict(given), {}
        for name in (each.name for each in op.parameters if each.is_size and each.name in given):
            items = [*given[name]] if isinstance(given[name], list) else [given[name]]
            for place, item in enumerate(items):
                if isinstance(item, str) and item.startswith("@"):
                    sizes[name, place], items[place] = self._slot(item[1:], name, None), 1
            rest[name] = items if isinstance(given[name], list) else items[0]
        return rest, sizes

    def _argument(self, template: _Template) -> Argument:
        """Steps that use a variable in the same way share an argument."""
        for variable in variables_in(template.given):
            self.variables.setdefault(variable, template.step)
        key = (template.parameter, repr(template.given))
        name, _ = self._templates.setdefault(key, (str(len(self._templates)), template))
        self.arguments[name] = template.parameter
        return Argument(name)

    def _parameter(self, step: str, parameter: Parameter, given: Any) -> Any:
        if not (variables := variables_in(given)):
            return _filled(parameter, given, {})
        if isinstance(given, list):
            _filled(parameter, given, dict.fromkeys(variables, "1"))
        return self._argument(_Template(step, parameter, given))

    def _source(self, step: str, name: str, given: Any) -> Source:
        if isinstance(given, int | float):
            return _number(name, str(int(given) if isinstance(given, bool) else given))
        if not isinstance(given, str):
            detail = f"{name} is {excerpt(given)}, but must be a name, a number or a $variable"
            raise Problem(Code.INVALID_PROGRAM, detail)
        if given.startswith("$"):
            return self._argument(_Template(step, None, given))
        if given in _NOT_FINITE and given not in self._inputs and given not in self._ops:
            return float(given)
        return self._slot(given, name, None)

    def _slot(self, given: str, what: str, field: str | None) -> Slot:
        if given in self._inputs:
            return Slot("", given)
        if slot := self.result_of_step(given):
            return slot
        step, reason = given.rpartition(".")[0], "which is no input and no step"
        if step in self._ops:
            reason = f"but step {step} gives {', '.join(self._ops[step].results)}"
        raise Problem(Code.INVALID_PROGRAM, f"{what} is {excerpt(given)}, {reason}", field)


# By the length of their texts.
_UNPICKLED: WeighedCache[Program] = WeighedCache(1 << 25)


def program_of(digest: bytes, text: str) -> Program:
    if (program := _UNPICKLED.get(digest)) is None:
        _UNPICKLED.put(digest, program := Program(text), len(text))
    return program


@lru_cache(maxsize=4096)
def step_alone(op: Op, given: tuple[str, ...]) -> Step:
    """Each tensor is the input, and each parameter the argument, of the same name."""
    op = op.for_inputs(given)
    inputs = {name: Slot("", name) for name in step_inputs(op) if name in given}
    return Step(op.name, op, inputs, {name: Argument(name) for name in op.defaults}, alone=True)


def step_inputs(op: Op) -> list[str]:
    """An extra that replaces no input goes with `grad_out`, which few steps have."""
    extras = [each for each in op.extras if each.replaces or not op.differentiable]
    return [each.name for each in (*op.inputs, *extras)]


def _sorted(steps: Mapping[str, Step]) -> tuple[Step, ...]:
    """In the author's order, if that will do."""
    reads = {name: {each.step for each in step.reads} - {""} for name, step in steps.items()}
    places = {name: place for place, name in enumerate(reads)}
    if all(places[read] < places[name] for name in reads for read in reads[name]):
        return tuple(steps.values())
    try:
        order = TopologicalSorter({name: sorted(r) for name, r in reads.items()}).static_order()
        return tuple(steps[name] for name in order)
    except CycleError as error:
        cycle = error.args[1]
        detail = f"step {cycle[0]} is in a cycle: {' -> '.join(cycle[:20])}"
        raise Problem(Code.INVALID_PROGRAM, detail, cycle[0]) from None


def _filled(parameter: Parameter, given: Any, variables: Mapping[str, str]) -> Any:
    items = given if isinstance(given, list) else [given]
    filled = [
        variables[item[1:]] if variables_in(item) and item[0] == "$" else item for item in items
    ]
    value = filled if isinstance(given, list) else filled[0]
    try:
        return parsed(parameter, value)
    except ValueError as reason:
        variable = next(iter(variables_in(given)), None)
        what = parameter.name + (f", from ${variable}," if variable else "")
        detail = f"{what} is {excerpt(value)}, but {reason}"
        raise Problem(Code.INVALID_PARAMETER, detail, variable) from None


def _check_keys(op: Op, inputs: Mapping[str, Any], params: Mapping[str, Any]) -> None:
    for kind, given, known, code in (
        ("input", inputs, dict.fromkeys(step_inputs(op)), Code.UNKNOWN_TENSOR),
        ("parameter", params, op.defaults, Code.UNKNOWN_PARAMETER),
    ):
        if unknown := [name for name in given if name not in known]:
            listed = ", ".join(known) or "none"
            raise Problem(code, f"{op.name} has no {kind} {excerpt(unknown[0])}; it has {listed}")
    if missing := op.missing_from(inputs):
        raise Problem(Code.MISSING_TENSOR, f"{missing} is missing: {op.name} needs {op.needs}")
    for each in op.parameters:
        if each.required and params.get(each.name) is None:
            raise Problem(Code.INVALID_PARAMETER, f"{op.name} needs the parameter {each.name}")


def _number(name: str, text: str) -> float:
    try:
        number = element(text)
    except ValueError:
        detail = f"{name} is {excerpt(text)}, but must be a number"
        raise Problem(Code.INVALID_PARAMETER, detail, name) from None
    return number


def _written_at(place: str | None) -> str:
    return f" (at {place})" if place else ""


class _OfAStep(Problem):
    """One that names its step already."""


def blamed(problem: Problem, step: Step | None) -> Problem:
    """Makes an op's refusal name its step, and its field the program's name for the tensor."""
    if step is None or step.alone or isinstance(problem, _OfAStep):
        return problem
    source = step.inputs.get(problem.field or "")
    field = str(source) if isinstance(source, Slot) else step.name
    detail = f"step {step.name} ({step.op.name}): {problem}{_written_at(step.at)}"
    return _OfAStep(problem.code, detail, field)
