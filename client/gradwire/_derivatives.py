"""Derivatives of any order, as requests.

A request can ask for a gradient, and for the tangents of that. Whatever lies deeper is written into
a copy of the program as `grad` steps.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from gradwire._calls import Callee
from gradwire._errors import NotFound
from gradwire._leftovers import LEFTOVERS

Answer = TypeVar("Answer")
Source = Mapping[str, Any]

_ATTEMPTS = 3


class Derivative(NamedTuple):
    """Turns one function of tensors into another, which takes the same operands and then more.

    In reverse mode it takes a gradient for each of `of`, and gives one for each of `wrt`. In
    forward mode it takes a tangent for each of `wrt`, and gives one for each of `of`.
    """

    forward: bool
    # Places among the results and the operands of the function before.
    of: tuple[int, ...]
    wrt: tuple[int, ...]


class Names(NamedTuple):
    """What a function's operands and results are called in a request and its reply."""

    operands: tuple[str, ...]
    results: tuple[str, ...]

    def after(self, derivative: Derivative) -> "Names":
        prefix = "tangent_" if derivative.forward else "grad_"
        of = tuple(prefix + self.results[place] for place in derivative.of)
        wrt = tuple(prefix + self.operands[place] for place in derivative.wrt)
        taken, given = (wrt, of) if derivative.forward else (of, wrt)
        return Names(self.operands + taken, given)


def split(
    derivatives: Sequence[Derivative], may_send_tangents: bool
) -> tuple[Sequence[Derivative], Sequence[Derivative]]:
    """Those that need steps, and the outer ones that a request can ask for."""
    count = len(derivatives)
    if count and derivatives[count - 1].forward and may_send_tangents:
        count -= 1
    if count and not derivatives[count - 1].forward:
        count -= 1
    return derivatives[:count], derivatives[count:]


def program_of_op(op: str, inputs: Iterable[str], params: Iterable[str], results: Any) -> Source:
    """Its step has the op's name, so that a dropout has the mask that it has alone."""
    step = {
        "name": op,
        "op": op,
        "inputs": {name: name for name in inputs},
        "params": {name: f"${name}" for name in params},
    }
    outputs = {name: f"{op}.{name}" for name in results}
    return {"inputs": list(inputs), "steps": [step], "outputs": outputs}


def differentiated(
    source: Source, names: Names, derivatives: Iterable[Derivative]
) -> tuple[Source, Names]:
    writer = _Writer(source)
    operands, results = list(names.operands), [source["outputs"][name] for name in names.results]
    for derivative in derivatives:
        of = [results[place] for place in derivative.of]
        wrt = [operands[place] for place in derivative.wrt]
        taken = [writer.input() for _ in (wrt if derivative.forward else of)]
        results = (writer.jvp if derivative.forward else writer.vjp)(of, wrt, taken)
        operands += taken
    outputs = {f"derivative.out.{place}": step for place, step in enumerate(results)}
    derived = {"inputs": writer.inputs, "steps": writer.steps, "outputs": outputs}
    return derived, Names(tuple(operands), tuple(outputs))


class _Writer:
    def __init__(self, source: Source) -> None:
        self.inputs, self.steps = list(source["inputs"]), list(source["steps"])

    def input(self) -> str:
        self.inputs.append(name := f"derivative.in.{len(self.inputs)}")
        return name

    def step(self, op: str, **inputs: str) -> str:
        name = f"derivative.{len(self.steps)}"
        self.steps.append({"name": name, "op": op, "inputs": inputs})
        return name

    def vjp(self, of: list[str], wrt: list[str], seeds: list[str]) -> list[str]:
        """All results are folded into one number, so that they share one reverse pass."""
        total, *others = (
            self.step("sum", x=self.step("multiply", a=result, b=seed))
            for result, seed in zip(of, seeds, strict=True)
        )
        for other in others:
            total = self.step("add", a=total, b=other)
        return [self.step("grad", of=total, wrt=leaf) for leaf in wrt]

    def jvp(self, of: list[str], wrt: list[str], tangents: list[str]) -> list[str]:
        """Gradients are linear in their seeds, so any seeds of the right shapes will do."""
        seeds = [self.step("stop_gradient", x=result) for result in of]
        return self.vjp(self.vjp(of, wrt, seeds), seeds, tangents)


def with_program(beside: Callee, source: Source, use: Callable[[Callee], Answer]) -> Answer:
    """Stores the program for as long as it is in use, under a name that its text decides."""
    digest = hashlib.sha256(json.dumps(source).encode()).hexdigest()[:24]
    callee = Callee(beside.transport, "programs", f"derivative-{digest}")
    is_stored = LEFTOVERS.add_program(callee.transport, callee.path)
    for _ in range(_ATTEMPTS):
        if not is_stored:
            callee.transport.json("PUT", callee.path, source)
        try:
            return use(callee)
        except NotFound as error:
            # Another process that had the same program may have removed it.
            if error.code != "program_not_found":
                raise
            missing, is_stored = error, False
    raise missing
