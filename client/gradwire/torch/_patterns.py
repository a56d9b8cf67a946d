"""PyG's softmax and mean, which arrive as several operators and must be one step to fuse."""

from typing import Any

from gradwire.torch._rows import Builder, Value, is_full_of
from gradwire.torch._steps import Step

# PyG adds this to a sum of at least 1, which it cannot change.
_NEGLIGIBLE = 1e-16


def _operand(step: Any, op: str, name: str = "x", **params: Any) -> Any:
    """That input of the step, if the step is such an op with such parameters."""
    if not isinstance(step, Step) or step.op != op:
        return None
    matches = all(step.params.get(key) == value for key, value in params.items())
    return step.inputs.get(name) if matches else None


def _pooled(step: Any, reduce: str, ids: Step) -> Any:
    rows = _operand(step, "segment_reduce", reduce=reduce)
    return rows if rows is not None and step.inputs.get("segment_ids") is ids else None


def segment_softmax(b: Builder, top: Value, bottom: Value) -> Step | None:
    """`e / (sum(e)[ids] + 1e-16)`, where `e` is `exp(x - max(x)[ids])`."""
    ids, sums = _operand(bottom.step, "take", "index", axis=0), _operand(bottom.step, "take")
    epsilon = _operand(sums, "add", "b")
    if isinstance(epsilon, int | float) and 0 <= epsilon <= _NEGLIGIBLE:
        sums = sums.inputs["a"]
    shifted = _operand(top.step, "exp")
    x, shift = _operand(shifted, "subtract", "a"), _operand(shifted, "subtract", "b")
    if ids is None or _pooled(sums, "sum", ids) is not top.step:
        return None
    if _operand(shift, "take", "index", axis=0) is not ids:
        return None
    scores = _pooled(shift.inputs["x"], "max", ids)
    if scores is None or x not in (scores, _operand(scores, "stop_gradient")):
        return None
    return b.add("segment_softmax", {"x": x, "segment_ids": ids})


def segment_mean(b: Builder, top: Value, bottom: Value) -> Step | None:
    """`sum(x) / sum(ones).clamp(min=1)`."""
    ids = _operand(top.step, "segment_reduce", "segment_ids", reduce="sum")
    counts = _operand(bottom.vector_along(0), "clip", min=1, max=None)
    if ids is None or not is_full_of(_pooled(counts, "sum", ids), 1):
        return None
    if not (top.shape == b.shape and bottom.rank == top.rank and bottom.shape[0] == top.shape[0]):
        return None
    return b.segments(top.step.inputs["x"], ids, top.step.params["num_segments"], "mean")
