"""A program as its author writes it, and its checks."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from graphlib import CycleError, TopologicalSorter
from typing import Any

from pydantic import Field, TypeAdapter, ValidationError

from app.engine import Call, Graph, Late, Node, Number, Slot
from app.errors import Code, Problem, excerpt
from app.ops import find_op
from app.ops.record import Op, Parameter, Params, Role
from app.schemas.names import check_name
from app.schemas.query import CallQuery, Strict, annotation_of, reason_of

MAX_PROGRAM_BYTES = 1 << 20
# Of steps, and of inputs and outputs each.
MAX_PROGRAM_STEPS = 1000

_NOT_FINITE = ("NaN", "Infinity", "-Infinity")


class StepSource(Strict):
    name: str = Field(description="Stands for the step's `out`; `name.out_ids` is another result.")
    op: str
    inputs: dict[str, Any] = Field(description="For each of the op's: a name, a number or `$name`.")
    params: dict[str, Any] = Field({}, description="`$name` takes a query parameter of the call.")


class ProgramSource(Strict):
    inputs: list[str]
    steps: list[StepSource] = Field(description="In any order.")
    outputs: dict[str, str] = Field(min_length=1, description="Each result, and what it is.")
    description: str | None = None


def parse_program(name: str, text: bytes) -> "Program":
    try:
        document = json.loads(
            text,
            parse_float=_finite_or_named,
            parse_constant=str,
            object_pairs_hook=_without_repeats,
        )
    except (ValueError, RecursionError) as error:
        raise Problem(Code.DAMAGED_BODY, f"the program is not valid JSON: {error}") from None
    try:
        return Program(name, ProgramSource.model_validate(document))
    except ValidationError as error:
        fault = error.errors()[0]
    place = [str(part)[:80] for part in fault["loc"]]
    if place[:1] == ["steps"] and len(place) > 2:
        place[:2] = [f"step {excerpt(document['steps'][int(place[1])].get('name', place[1]))}"]
    detail = f"{', '.join(place) or 'the program'}: {reason_of(fault['msg'])}"
    raise Problem(Code.INVALID_PROGRAM, detail.replace(" or instance of ProgramSource", ""))


def _finite_or_named(text: str) -> float | str:
    """JSON has no way to write back a number that has overflowed."""
    number = float(text)
    return number if math.isfinite(number) else "Infinity" if number > 0 else "-Infinity"


def variables_in(step: Mapping[str, Any]) -> Iterator[str]:
    """For a step of a program that has been checked."""
    for given in (*step["inputs"].values(), *step.get("params", {}).values()):
        for item in given if isinstance(given, list) else [given]:
            if isinstance(item, str) and item.startswith("$"):
                yield item[1:]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise Problem(Code.INVALID_PROGRAM, f"an object has {excerpt(name)} twice", name[:80])
    return members


class Program:
    """A checked program. With values for its variables it becomes a graph."""

    def __init__(self, name: str, source: ProgramSource) -> None:
        self.name, self.source = name, source
        self.text = json.dumps(source.model_dump(exclude_unset=True))
        self.variables: dict[str, None] = {}
        self._inputs = set(source.inputs)
        self._steps = {step.name: step for step in source.steps}
        self._check_names()
        # With a stand-in for each variable.
        self._nodes = {step.name: self._node(step, None) for step in source.steps}
        self._order = self._sorted()
        self._with_variables = [step for step in source.steps if any(variables_in(vars(step)))]
        self._outputs = tuple(
            (name, self._slot(target, f"the output {name}", name))
            for name, target in source.outputs.items()
        )

    @property
    def integral_inputs(self) -> frozenset[str]:
        """Those that some step takes as an index or a shape."""
        return frozenset(
            source.name
            for node in self._nodes.values()
            for name, source in node.inputs
            if isinstance(source, Slot)
            and not source.step
            and find_op(node.op).tensors[name].role is Role.INDEX
        )

    def bound(self, values: Mapping[str, str]) -> Call:
        for name in self.variables:
            if name not in values:
                detail = f"{self.name} needs the query parameter {name}, for its ${name}"
                raise Problem(Code.INVALID_PARAMETER, detail, name)
        nodes, numbers, params = dict(self._nodes), dict[str, Number](), dict[str, Params]()
        for step in self._with_variables:
            node = self._node(step, values)
            inputs, early = dict(node.inputs), dict(node.params)
            for name, source in node.inputs:
                if isinstance(source, Number) and (variable := self._variable(step.inputs[name])):
                    numbers[variable], inputs[name] = source, source.stand_in(variable)
            late = [each.name for each in find_op(node.op).parameters if each.late]
            params[step.name] = {name: early.pop(name) for name in late if name in early}
            nodes[step.name] = Node(step.name, node.op, (*inputs.items(),), (*early.items(),))
        ordered = tuple(nodes[name] for name in self._order)
        graph = Graph(tuple(self.source.inputs), ordered, self._outputs)
        return Call(graph, {}, late=Late(numbers, params))

    def _check_names(self) -> None:
        source = self.source
        steps = [step.name for step in source.steps]
        for what, names in (
            ("input", source.inputs),
            ("step", steps),
            ("output", [*source.outputs]),
        ):
            if len(names) > MAX_PROGRAM_STEPS:
                extra = names[MAX_PROGRAM_STEPS]
                detail = f"{what} {excerpt(extra)} is past the limit of {MAX_PROGRAM_STEPS} {what}s"
                raise Problem(Code.PROGRAM_TOO_LARGE, detail, extra[:80])
            for name in names:
                _check_own_name(name, f"a program's {what}")
        for name, count in Counter([*source.inputs, *steps]).items():
            if count > 1:
                detail = f"{name} names more than one input or step"
                raise Problem(Code.INVALID_PROGRAM, detail, name)

    def _sorted(self) -> list[str]:
        """The author's order, where each step follows those that it reads."""
        reads = {
            name: {source.step for _, source in node.inputs if isinstance(source, Slot)} - {""}
            for name, node in self._nodes.items()
        }
        places = {name: place for place, name in enumerate(reads)}
        if all(places[read] < places[name] for name in reads for read in reads[name]):
            return list(reads)
        try:
            return list(TopologicalSorter({n: sorted(r) for n, r in reads.items()}).static_order())
        except CycleError as error:
            cycle = error.args[1]
            detail = f"step {cycle[0]} is in a cycle: {' -> '.join(cycle[:20])}"
            raise Problem(Code.INVALID_PROGRAM, detail, cycle[0]) from None

    def _node(self, step: StepSource, values: Mapping[str, str] | None) -> Node:
        with _naming(step):
            op = find_op(step.op)
            _check_keys(op, step)
            inputs = {
                name: self._source(name, given, values) for name, given in step.inputs.items()
            }
            params = {
                each.name: self._parameter(each, step.params[each.name], values)
                for each in op.parameters
                if step.params.get(each.name) is not None
            }
        return Node(step.name, op.name, tuple(inputs.items()), tuple(params.items()))

    def _variable(self, given: Any) -> str | None:
        if not (isinstance(given, str) and given.startswith("$")):
            return None
        name = _check_own_name(given[1:], "a variable")
        if name in CallQuery.model_fields:
            detail = f"{given} cannot be a variable, as every call has a parameter {name}"
            raise Problem(Code.INVALID_NAME, detail, name)
        self.variables.setdefault(name)
        return name

    def _source(self, name: str, given: Any, values: Mapping[str, str] | None) -> Slot | Number:
        if variable := self._variable(given):
            return _number(variable, "0" if values is None else values[variable])
        if isinstance(given, int | float):
            return _number(name, str(int(given) if isinstance(given, bool) else given))
        if not isinstance(given, str):
            detail = f"{name} is {excerpt(given)}, but must be a name, a number or a $variable"
            raise Problem(Code.INVALID_PROGRAM, detail)
        if given in _NOT_FINITE and given not in self._inputs and given not in self._steps:
            return _number(name, given)
        return self._slot(given, name, None)

    def _slot(self, given: str, what: str, field: str | None) -> Slot:
        if given in self._inputs:
            return Slot("", given)
        name, _, result = (given, "", "") if given in self._steps else given.rpartition(".")
        if name not in self._steps:
            detail = f"{what} is {excerpt(given)}, which is no input and no step"
            raise Problem(Code.INVALID_PROGRAM, detail, field)
        with _naming(self._steps[name]):
            op = find_op(self._steps[name].op)
        results = op.results
        if given != name and result not in results:
            detail = f"{what} is {excerpt(given)}, but step {name} gives {', '.join(results)}"
            raise Problem(Code.INVALID_PROGRAM, detail, field)
        return Slot(name, result or results[0])

    def _parameter(self, parameter: Parameter, given: Any, values: Mapping[str, str] | None) -> Any:
        items = given if isinstance(given, list) else [given]
        variables = [self._variable(item) for item in items]
        if values is None and variables[:1] != [None] and not isinstance(given, list):
            return None
        filled = [
            item if name is None else 1 if values is None else values[name]
            for item, name in zip(items, variables, strict=True)
        ]
        value = filled if isinstance(given, list) else filled[0]
        if parameter.kind == "list" and type(value) is int:
            value = [value]
        try:
            return _adapter(parameter).validate_python(value)
        except ValidationError as error:
            reason = reason_of(error.errors()[0]["msg"])
        variable = next(filter(None, variables), None)
        what = parameter.name + (f", from ${variable}," if variable else "")
        raise Problem(Code.INVALID_PARAMETER, f"{what} is {excerpt(value)}, but {reason}", variable)


@cache
def _adapter(parameter: Parameter) -> TypeAdapter[Any]:
    return TypeAdapter(annotation_of(parameter))


@contextmanager
def _naming(step: StepSource) -> Iterator[None]:
    try:
        yield
    except Problem as problem:
        if problem.detail.startswith("step "):
            raise
        # The program is at fault here, and not the address that it was sent to.
        code = Code.INVALID_PROGRAM if problem.code is Code.UNKNOWN_OP else problem.code
        raise Problem(code, f"step {step.name}: {problem}", problem.field or step.name) from None


def _check_own_name(name: str, what: str) -> str:
    if check_name(name, what).startswith("grad_"):
        detail = f"{name} cannot name {what}, as names that start with grad_ are for gradients"
        raise Problem(Code.INVALID_NAME, detail, name)
    return name


def _check_keys(op: Op, step: StepSource) -> None:
    inputs = [each.name for each in op.inputs]
    optional = [] if op.differentiable else [each.name for each in op.extras]
    for kind, given, known, code in (
        ("input", step.inputs, inputs + optional, Code.UNKNOWN_TENSOR),
        ("parameter", step.params, list(op.defaults), Code.UNKNOWN_PARAMETER),
    ):
        if unknown := [name for name in given if name not in known]:
            listed = ", ".join(known) or "none"
            raise Problem(code, f"{op.name} has no {kind} {excerpt(unknown[0])}; it has {listed}")
    if missing := [name for name in inputs if name not in step.inputs]:
        detail = f"{missing[0]} is missing: {op.name} needs {', '.join(inputs)}"
        raise Problem(Code.MISSING_TENSOR, detail)
    for each in op.parameters:
        if each.required and step.params.get(each.name) is None:
            raise Problem(Code.INVALID_PARAMETER, f"{op.name} needs the parameter {each.name}")


def _number(name: str, text: str) -> Number:
    try:
        real = float(text)
    except ValueError:
        detail = f"{name} is {excerpt(text)}, but must be a number"
        raise Problem(Code.INVALID_PARAMETER, detail, name) from None
    whole = text.removeprefix("-").isdecimal() and len(text) < 22 and math.isfinite(real)
    return Number(str(int(text)) if whole else repr(real))
