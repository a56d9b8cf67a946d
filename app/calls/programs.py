"""Reads a program's JSON, and checks it."""

import hashlib
import json
import math
import re
from collections import Counter
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from pydantic import ValidationError

from app import engine
from app.calls.datatypes import usual_datatypes
from app.calls.names import check_name
from app.calls.query import reason_of
from app.engine.defaults import DEFAULT
from app.engine.program import variables_in
from app.errors import Code, Problem, excerpt
from app.schemas.programs import ProgramSource
from app.schemas.query import CallQuery
from app.schemas.stored import ProgramSummary

MAX_PROGRAM_BYTES = 1 << 23
# Of steps, and of inputs and outputs each.
MAX_PROGRAM_STEPS = 20_000
# A longer program is read and planned by a worker, and the front process holds only its header.
LONG_PROGRAM_BYTES = 1 << 15
_CAPTURED = re.compile(r"captured_\d+")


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


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise Problem(Code.INVALID_PROGRAM, f"an object has {excerpt(name)} twice", name[:80])
    return members


class Names(NamedTuple):
    """What a listing says of a program."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    variables: tuple[str, ...]

    @classmethod
    def of(cls, document: Mapping[str, Any]) -> "Names":
        """For a program that has been checked."""
        variables = dict.fromkeys(
            variable
            for step in document["steps"]
            for given in (*step["inputs"].values(), *step.get("params", {}).values())
            for variable in variables_in(given)
        )
        return cls(tuple(document["inputs"]), tuple(document["outputs"]), tuple(variables))

    def summary(self, name: str, shared: bool) -> ProgramSummary:
        return ProgramSummary(name=name, shared=shared, **self._asdict())


class Program:
    """A checked program, with its name."""

    def __init__(self, name: str, source: ProgramSource) -> None:
        self.name = name
        self._check_names(source)
        self.text = json.dumps(document := source.model_dump(exclude_unset=True))
        program = engine.Program(self.text)
        self._program: engine.ProgramHeader = program
        self.datatypes = usual_datatypes(program)
        self.names, self._steps_digest = Names.of(document), _steps_digest(document)
        self.variables, self.digest = self._program.variables, self._program.digest
        for variable, step in self.variables.items():
            with self._program.naming(step):
                _check_variable(variable)
        self.integral_inputs, self.defaults = program.integral_inputs, program.defaults

    @property
    def is_header(self) -> bool:
        return not isinstance(self._program, engine.Program)

    @property
    def argument_count(self) -> int:
        return len(self._program.arguments)

    @property
    def uncaptured_inputs(self) -> list[str]:
        """What a traced function closed over is the program's own, and no argument of a call."""
        captured = set(filter(_CAPTURED.fullmatch, self.defaults.inputs))
        return [name for name in self.names.inputs if name not in captured]

    def check_steps(self, digest: str | None) -> None:
        """A caller's constants and defaults fit only the steps that they were made for."""
        if digest not in (None, self._steps_digest):
            detail = f"{self.name} has been stored again with other steps than this call expects"
            raise Problem(Code.PROGRAM_REPLACED, f"{detail}; load it again")

    def shed_steps(self) -> engine.Program:
        """Gives the whole program, and keeps only its header."""
        whole = self._program
        assert isinstance(whole, engine.Program)
        self._program = engine.ProgramHeader(whole)
        return whole

    def bound(self, values: Mapping[str, str]) -> engine.Call:
        return engine.Call(self._program, self._program.bind(self.name, values))

    def default_residents(self, used: Container[str]) -> dict[str, str]:
        """As in `use`. Names are the author's, and are then read with the caller's rights."""
        owner, slash, _ = self.name.rpartition("/")
        return {
            DEFAULT + name: path if "/" in path else owner + slash + path
            for name, path in self.defaults.residents.items()
            if name not in used
        }

    @staticmethod
    def _check_names(source: ProgramSource) -> None:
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


def _steps_digest(document: Mapping[str, Any]) -> str:
    """The client computes it too. Lines that have moved do not make it another program."""
    steps = [{**step, "at": None} for step in document["steps"]]
    text = json.dumps([steps, document["outputs"]], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def _check_own_name(name: str, what: str) -> str:
    if check_name(name, what).startswith("grad_"):
        detail = f"{name} cannot name {what}, as names that start with grad_ are for gradients"
        raise Problem(Code.INVALID_NAME, detail, name)
    return name


def _check_variable(name: str) -> None:
    # Programs that are older than the parameter `debug` may have a variable of that name.
    if _check_own_name(name, "a variable") in CallQuery.model_fields and name != "debug":
        detail = f"${name} cannot be a variable, as every call has a parameter {name}"
        raise Problem(Code.INVALID_NAME, detail, name)
