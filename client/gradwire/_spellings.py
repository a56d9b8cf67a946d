"""NumPy's ways of calling some ops, in the server's inputs and parameters."""

from collections.abc import Mapping
from typing import Any

from gradwire._query import dtype_name


def respelled(
    op: str, inputs: Mapping[str, Any], params: Mapping[str, Any]
) -> tuple[Mapping[str, Any], dict[str, Any]]:
    """For the arguments of an op's method, which come in the order of its record."""
    a, b = inputs.get("a"), inputs.get("b")
    if op == "concat" and isinstance(a, list | tuple) and (b is None or type(b) is int):
        # One number cannot be a part, so it is the axis of `concat(parts, 1)`.
        axis = {} if b is None else {"axis": b}
        return {f"x.{number}": part for number, part in enumerate(a)}, {**params, **axis}
    if op == "einsum" and isinstance(a, str):
        return {"a": b, "b": params["equation"]}, {**params, "equation": a}
    if isinstance(params.get("dtype"), str):
        return inputs, {**params, "dtype": dtype_name(params["dtype"])}
    return inputs, dict(params)
