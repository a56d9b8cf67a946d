"""The source of the client's modules that follow from the op records."""

import textwrap

from app.engine.program import step_inputs
from app.ops import OPS
from app.ops.record import Input, Op, Parameter, Role
from app.tensors import FLOATS

_NOTICE = "# `make generate` writes this file from the records in app/ops."
# NumPy takes these by place, in this order. Others are given by name, unless they are required.
_POSITIONAL = ("axes", "min", "max", "start", "stop", "step")
_TYPES = {"integer": "int", "number": "float", "boolean": "bool", "list": "Axes"}
# For NumPy's spellings, which the client translates.
_OWN_TYPES = {
    ("tensordot", "axes"): "int | Sequence[Axes]",
    ("concat", "a"): "Input | Sequence[Input]",
    ("einsum", "equation"): "str | Input",
}


def methods() -> str:
    return f'''"""A typed method for each op."""

{_NOTICE}

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic, Literal, TypeVar, Unpack

from numpy.typing import DTypeLike

from gradwire._op_types import Axes, Input, Options, Size, Sparse
from gradwire._sparse import spread

Out = TypeVar("Out")


class Ops(ABC, Generic[Out]):
    @abstractmethod
    def _apply(self, op: str, inputs: Mapping[str, Any], /, **params: Any) -> Out:
        """Gives the op's first result."""

{"".join(map(_method, OPS.values()))}'''


def table() -> str:
    rows = "".join(f"{name!r}: {_row(op)},\n" for name, op in _named().items())
    return f'''"""What the client must know of each op before it asks the server."""

{_NOTICE}

from gradwire._op_types import OpFacts

OPS = {{{rows}}}'''


def namespace() -> str:
    lines = "".join(f"{name} = _OPS.{name}\n" for name in _named())
    return f'''"""The ops, for use inside a function that `Client.trace` turns into a program."""

{_NOTICE}

from gradwire._gradients import grad as grad
from gradwire._traced import TRACED_OPS as _OPS

{lines}'''


def _named() -> dict[str, Op]:
    return {name: op for op in OPS.values() for name in (op.name, *op.aliases)}


def _row(op: Op) -> str:
    tensors = (*op.inputs, *op.extras, *filter(None, [op.numbered]))
    # Softmax takes integers only to convert them to its `dtype`.
    converts = any(each.name == "dtype" and each.choices == FLOATS for each in op.parameters)
    values = [each for each in tensors if each.role is Role.VALUE]
    facts = {
        "indices": tuple(dict.fromkeys(each.name for each in tensors if each.role is Role.INDEX)),
        "sizes": tuple(each.name for each in op.parameters if each.is_size),
        "integers": not converts and all("int64" in each.dtypes for each in values),
        "elementwise": op.elementwise,
    }
    named = "".join(f", {name}={fact}" for name, fact in facts.items() if fact)
    return f"OpFacts({op.results}{named})"


def _method(op: Op) -> str:
    by_name = {each.name: each for each in op.parameters}
    placed = [each for each in op.parameters if each.required and each.name not in _POSITIONAL]
    placed += [by_name[name] for name in _POSITIONAL if name in by_name]
    if op.numbered and not op.inputs:
        # As in NumPy's `stack(parts, 1)`.
        placed = list(op.parameters)
    extras = [each for each in op.extras if each.name in step_inputs(op)]
    arguments, optional = ["self"], False
    by_place: list[Input | Parameter] = [*op.inputs, *placed]
    for each in by_place:
        # Python wants a default after a default. The server says if the value is then missing.
        optional |= not each.required or any(each.name == x.replaces for x in extras)
        arguments.append(_argument(op, each, optional))
        # A sparse matrix in the first place stands for its values and its shape too.
        optional |= each.name == "indices" and "shape" in op.tensors
    keywords: list[Input | Parameter] = [*extras, *(p for p in op.parameters if p not in placed)]
    if keywords:
        arguments += ["*", *(_argument(op, each, not each.required) for each in keywords)]
    inputs = ", ".join(f"{each.name!r}: {each.name}" for each in (*op.inputs, *extras))
    if op.numbered and not op.inputs:
        stem = op.numbered.name
        arguments.insert(1, f"{stem}: Sequence[Input]")
        inputs = f'f"{stem}.{{number}}": part for number, part in enumerate({stem})'
    inputs = f"{{{inputs}}}"
    if op.inputs and op.inputs[0].name == "indices":
        inputs = f"spread({op.name!r}, {inputs})"
    params = "".join(f"{name}={name}, " for name in by_name)
    summary = "\n        ".join(textwrap.wrap(op.summary, 86))
    aliases = "".join(f"    {alias} = {op.name}\n" for alias in op.aliases)
    return f'''
    def {op.name}({", ".join(arguments)}, **options: Unpack[Options]) -> Out:
        """{summary}"""
        return self._apply({op.name!r}, {inputs}, {params}**options)

{aliases}'''


def _argument(op: Op, each: Input | Parameter, optional: bool) -> str:
    kind = _OWN_TYPES.get((op.name, each.name)) or _type(each)
    default = each.default if isinstance(each, Parameter) else None
    if isinstance(each, Input) and each.name == "indices":
        kind = "Input | Sparse"
    if not optional:
        return f"{each.name}: {kind}"
    return f"{each.name}: {kind}{' | None' * (default is None)} = {default!r}"


def _type(parameter: Input | Parameter) -> str:
    if isinstance(parameter, Input):
        return "Input"
    if parameter.name == "dtype":
        return "DTypeLike"
    if parameter.kind == "choice":
        return f"Literal{[*parameter.choices, *dict(parameter.aliases)]}"
    if parameter.is_size and parameter.kind != "list":
        return "Size" if parameter.kind == "integer" else "float | Size"
    return _TYPES.get(parameter.kind, "str")
