"""Refusing a batched `@`. It is traced as a tensordot, which would answer unlike NumPy."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gradwire._errors import TraceError


class Products(NamedTuple):
    steps: Sequence[Mapping[str, Any]] = ()
    right_operands: Sequence[str] = ()

    def check(self, tensors: Mapping[str, Any]) -> None:
        """A handle's axes are not known here, and to ask for them would slow every call."""
        if not self.right_operands:
            return
        ranks = {name: _rank_of(value) for name, value in tensors.items()}
        for step in self.steps:
            of_inputs = {role: ranks.get(source, 0) for role, source in step["inputs"].items()}
            ranks[step["name"]] = _least_rank(step["op"], of_inputs, step["params"])
        for name in self.right_operands:
            if ranks.get(name, 0) > 2:
                raise TraceError(
                    f"@ takes a vector or a matrix on its right, but {name} has {ranks[name]} "
                    "axes, and there is no batched product: use ops.tensordot, or reshape the "
                    "operands to broadcast, multiply them and sum"
                )


def _rank_of(value: Any) -> int:
    if isinstance(value, list | tuple):
        return 1 + (_rank_of(value[0]) if value else 0)
    return int(getattr(value, "ndim", 0))


def _least_rank(op: str, ranks: Mapping[str, int], params: Mapping[str, Any]) -> int:
    """How many axes the step's result has at least, if its inputs have at least `ranks`."""
    rank, axes = max(ranks.values(), default=0), params.get("axes")
    if op == "reshape":
        return _count(params.get("shape")) or 0
    if op == "transpose":
        return max(rank, _count(axes) or 0)
    if op == "take":
        return sum(ranks.values()) - 1
    if op in ("sum", "mean") and params.get("keepdims") is not True:
        summed = _count(axes)
        return 0 if summed is None else rank - summed
    if op in ("tensordot", "tensormmul"):
        paired = _count(params["axes_a"]) if "axes_a" in params else params.get("axes", 2)
        return sum(ranks.values()) - 2 * paired if isinstance(paired, int) else 0
    return 0 if op.startswith("sparse_") else rank


def _count(listed: Any) -> int | None:
    """None where a variable decides it, or it is not given."""
    if isinstance(listed, list):
        return len(listed)
    return 1 if isinstance(listed, int) else None
