"""A program's steps as a graph, in which equal steps are one."""

import json
import math
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch

from gradwire._query import dtype_name

INPUT = "input"
# Stands for a further result of the step that it reads.
RESULT = "result"
SEED = "$seed"
RANDOM_OPS = ("dropout", "uniform")
_TESTS = frozenset(
    ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "logical_and",
     "logical_or", "logical_not", "isnan", "isfinite", "any", "all")
)  # fmt: skip
_COUNTS = frozenset(("size", "nonzero", "argmax", "argmin"))


@dataclass(eq=False)
class Step:
    """Or an input. Its own inputs are steps, numbers or variables; a step in `params` is a size."""

    name: str
    op: str
    dtype: torch.dtype
    # Each step's is above those of the steps that it reads.
    number: int
    inputs: Mapping[str, Any] = field(default_factory=dict)
    params: Mapping[str, Any] = field(default_factory=dict)
    # Known for the steps that stand for one of PyTorch's tensors.
    rank: int | None = None
    # The user's file and line.
    line: str | None = None

    @property
    def operands(self) -> list["Step"]:
        return [each for each in self.inputs.values() if isinstance(each, Step)]

    @property
    def sizes(self) -> list["Step"]:
        items = (x for each in self.params.values() for x in _items(each))
        return [each for each in items if isinstance(each, Step)]

    def __repr__(self) -> str:
        return self.name


def _items(parameter: Any) -> Iterable[Any]:
    return parameter if isinstance(parameter, tuple) else (parameter,)


class Graph:
    def __init__(self) -> None:
        self.line: str | None = None
        self._known: dict[Hashable, Step] = {}
        self._numbers = count()

    def input(self, name: str, dtype: torch.dtype, rank: int | None = None) -> Step:
        key = (INPUT, name)
        if key not in self._known:
            self._known[key] = Step(name, INPUT, dtype, next(self._numbers), rank=rank)
        return self._known[key]

    def add(
        self, op: str, inputs: Mapping[str, Any], /, *, distinct: bool = False, **params: Any
    ) -> Step:
        """A `distinct` step stays apart from its equals, as a random one must."""
        inputs = {name: _plain(each) for name, each in inputs.items() if each is not None}
        params = {name: _plain(each) for name, each in params.items() if each is not None}
        # As text, since 1, 1.0 and True are equal, and NaN is not.
        key = repr((op, inputs, params))
        if distinct or key not in self._known:
            number, dtype = next(self._numbers), _dtype_of(op, inputs, params)
            # The server keeps names that start with grad_ for the gradients of a call.
            name = f"{'gradient' if op == 'grad' else op}_{number}"
            step = Step(name, op, dtype, number, inputs, params, line=self.line)
            if distinct:
                return step
            self._known[key] = step
        return self._known[key]

    def result(self, of: Step, name: str, dtype: torch.dtype) -> Step:
        """Such as the `out_index` of a `segment_topk`."""
        if (key := (RESULT, of, name)) not in self._known:
            number = next(self._numbers)
            self._known[key] = Step(f"{of}.{name}", RESULT, dtype, number, {name: of})
        return self._known[key]

    def unary(self, op: str, x: Any, /, **params: Any) -> Step:
        return self.add(op, {"x": x}, **params)

    def binary(self, op: str, a: Any, b: Any, /, **params: Any) -> Step:
        return self.add(op, {"a": a, "b": b}, **params)

    def where(self, condition: Any, a: Any, b: Any) -> Step:
        return self.add("where", {"condition": condition, "a": a, "b": b})

    def gradients(self, of: Step, wrt: Iterable[Step], grad_out: Any = None) -> list[Step]:
        return [self.add("grad", {"of": of, "wrt": x, "grad_out": grad_out}) for x in wrt]


def _plain(thing: Any) -> Any:
    if isinstance(thing, list) or type(thing) is tuple:
        return tuple(map(_plain, thing))
    return getattr(thing, "step", thing)


def _dtype_of(op: str, inputs: Mapping[str, Any], params: Mapping[str, Any]) -> torch.dtype:
    if op in _TESTS or op in _COUNTS:
        return torch.bool if op in _TESTS else torch.int64
    if "dtype" in params:
        return params["dtype"]
    values = [inputs["wrt"]] if op == "grad" else [v for n, v in inputs.items() if n != "condition"]
    return next(each.dtype for each in values if isinstance(each, Step))


def upstream(ends: Iterable[Step], given: Collection[Step] = ()) -> list[Step]:
    """All that these need, in order, as far back as the inputs and the `given` steps."""
    found, pending = set[Step](), list(ends)
    while pending:
        if (step := pending.pop()) not in found:
            found.add(step)
            pending += [] if step in given else [*step.operands, *step.sizes]
    return sorted(found, key=lambda step: step.number)


def reached_by_gradients(ends: Iterable[Step]) -> set[Step]:
    """Any other input has the gradient None in PyTorch, and optimisers leave it alone."""
    found, pending = set[Step](), list(ends)
    while pending:
        if (step := pending.pop()) not in found and step.dtype.is_floating_point:
            found.add(step)
            pending += [] if step.op == "stop_gradient" else step.operands
    return found


def new_seed() -> dict[str, int]:
    """The variable that random steps read, from PyTorch's generator."""
    return {"seed": int(torch.randint((1 << 63) - 1, (), device="cpu"))}


def is_random(ends: Iterable[Step]) -> bool:
    return any(step.op in RANDOM_OPS for step in upstream(ends))


def written(step: Step) -> dict[str, Any]:
    """In the form of a program's JSON."""
    inputs = {name: _json(each, "") for name, each in step.inputs.items()}
    params = {name: _json(each, "@") for name, each in step.params.items()}
    return {"name": step.name, "op": step.op, "inputs": inputs, "params": params, "at": step.line}


def _json(thing: Any, mark: str) -> Any:
    if isinstance(thing, Step):
        return mark + thing.name
    if isinstance(thing, tuple):
        return [_json(each, mark) for each in thing]
    if isinstance(thing, float) and not math.isfinite(thing):
        return json.dumps(thing)
    return dtype_name(thing) if isinstance(thing, torch.dtype) else thing
