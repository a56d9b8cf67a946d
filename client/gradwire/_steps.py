"""From the call of an op inside a trace to a step of the program."""

from collections.abc import Mapping
from typing import Any

from gradwire._errors import TraceError
from gradwire._op_table import OPS
from gradwire._op_types import Options
from gradwire._query import plain, with_paired_axes
from gradwire._recording import ACTIVE, Recording

_ARITHMETIC = (
    "add", "subtract", "divide", "floor_divide", "remainder", "pow", "maximum", "minimum", "where"
)  # fmt: skip


class Named:
    """An input, a variable or a step's result, by its name in a recording."""

    def __init__(self, recording: Recording, name: str) -> None:
        self._recording, self._name = recording, name

    @property
    def _is_variable(self) -> bool:
        return self._name.startswith("$")


def source_of(recording: Recording, field: str, value: Any) -> str | float:
    if not isinstance(value, Named):
        return recording.constant(field, value)
    if value._recording is not recording:
        raise TraceError(f"{value._name} is left over from another trace")
    return value._name


def _parameter(recording: Recording, name: str, value: Any, is_size: bool) -> Any:
    if isinstance(value, list | tuple):
        return [_parameter(recording, name, item, is_size) for item in value]
    if getattr(value, "requires_grad", False):
        raise TraceError(f"{name} is an op's parameter, which gets no gradient; detach it")
    if not isinstance(value, Named):
        return plain(value)
    if not (value._is_variable or is_size):
        raise TraceError(
            f"{name} is an op's parameter, so it takes a constant or a keyword-only parameter of "
            f"the function as it is, and not the tensor {value._name}"
            + ("; each dropout has a mask of its own from one seed" if name == "seed" else "")
        )
    source = source_of(recording, name, value)
    return source if value._is_variable else f"@{source}"


def active(op: str) -> Recording:
    recording = ACTIVE.get()
    if recording is None:
        instead = f"client.{op}" if op in OPS else "Program.value_and_grad"
        raise TraceError(
            f"there is no trace for this {op}: gradwire.ops and traced values work only inside "
            f"a function given to client.trace; elsewhere use {instead}"
        )
    return recording


def add_step(
    recording: Recording, op: str, inputs: Mapping[str, Any], params: Mapping[str, Any]
) -> dict[str, str]:
    """Gives the name that each of its results has in the program."""
    if op not in OPS:
        raise TraceError(f"{op} is no op, and a traced function can call only ops and functions")
    for option in (*Options.__optional_keys__, "outputs", "dry_run"):
        if params.get(option) is not None:
            raise TraceError(f"{option} is for the call of the whole program, and not for a step")
    sources = {n: source_of(recording, n, v) for n, v in inputs.items() if v is not None}
    if recording.overwritten and op != "size":
        sources = {name: recording.unchanged(source) for name, source in sources.items()}
    facts = OPS[op]
    for name, source in sources.items():
        if facts.is_index(name) and name != "condition" and isinstance(source, bool):
            raise TraceError(f"{name} takes integers, and not {source}; to choose, use where")
    params = {n: v for n, v in with_paired_axes(op, params).items() if v is not None}
    given = {n: _parameter(recording, n, v, n in facts.sizes) for n, v in params.items()}
    if sources.get("a") in recording.numbers and recording.is_tensor(sources.get("b", 0)):
        sources = _led_by_b(recording, op, sources, given)
    step = recording.add_step(op, sources, given)
    first, *others = facts.results
    if not given.get("compact"):
        others = [name for name in others if name not in ("out_ids", "out_counts")]
    return {first: step} | {name: f"{step}.{name}" for name in others}


def _led_by_b(
    recording: Recording, op: str, sources: dict[str, str | float], params: Mapping[str, Any]
) -> dict[str, str | float]:
    """Of two 0-d tensors the first gives the dtype, and a computed number would give float64."""
    number, tensor = sources["a"], sources["b"]
    if op == "multiply" or (op == "add" and params.get("alpha", 1) == 1):
        return {"a": tensor, "b": number}
    if op not in _ARITHMETIC:
        return sources
    # The number, in the tensor's dtype.
    converted = recording.add_step("where", {"condition": 0, "a": tensor, "b": number}, {})
    return sources | {"a": converted}
