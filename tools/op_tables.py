"""The tables of docs/ops.md: one for each file of app/ops."""

import json
from types import ModuleType

from app.engine.program import step_inputs
from app.ops import _FAMILIES
from app.ops.record import Input, Op, Parameter, Role
from app.tensors import BOOL, STRING

_START = "<!-- `make generate` writes these tables from the records in app/ops. -->\n"
_END = "<!-- The end of the generated tables. -->\n"
_KINDS = {"float32": "floats", "int64": "integers", BOOL: "bool", STRING: "strings"}


def put_into(page: str) -> str:
    before, rest = page.split(_START)
    _, after = rest.split(_END)
    return f"{before}{_START}\n{''.join(map(_table, _FAMILIES))}{_END}{after}"


def _table(family: ModuleType) -> str:
    title = family.__name__.rpartition(".")[2].replace("_", " ").capitalize()
    head = ("op", "result", "inputs", "parameters (default)", "value dtypes")
    rows = [head, ("---",) * len(head), *map(_row, family.OPS)]
    lines = (" | ".join(cell.replace("|", r"\|") for cell in row) for row in rows)
    return f"### {title}\n\n" + "".join(f"| {line} |\n" for line in lines) + "\n"


def _row(op: Op) -> tuple[str, ...]:
    more, op = ", …" * bool(op.numbered), op.for_inputs(op.tensors)
    inputs = [each for each in (*op.inputs, *op.extras) if each.name in step_inputs(op)]
    values = [each for each in inputs if each.role is Role.VALUE]
    kinds = [word for dtype, word in _KINDS.items() if any(dtype in v.dtypes for v in values)]
    return (
        ", alias ".join(f"`{name}`" for name in (op.name, *op.aliases)),
        op.summary,
        ", ".join(map(_input, inputs)) + more,
        ", ".join(map(_parameter, op.parameters)),
        ", ".join(kinds),
    )


def _input(each: Input) -> str:
    return f"`{each.name}`" if each.required else f"[`{each.name}`]"


def _parameter(each: Parameter) -> str:
    if each.default is None:
        return f"`{each.name}`" if each.required else f"[`{each.name}`]"
    if each.kind != "choice":
        return f"`{each.name}` ({json.dumps(each.default)})"
    others = ", ".join(f"`{choice}`" for choice in each.choices if choice != each.default)
    return f"`{each.name}` (`{each.default}`; or {others})"
