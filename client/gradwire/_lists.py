"""Dtypes for an op's inputs that have none: lists and Python numbers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gradwire._arrays import Array, as_array, integer_dtype, is_float
from gradwire._op_table import OPS
from gradwire._op_types import OpFacts
from gradwire._tensors import Tensor

# Users expect floats of these ops and reductions, whatever the server can do with integers.
_INEXACT = frozenset(("divide", "mean", "var", "std", "logsumexp", "segment_topk"))


def with_dtypes(op: str, tensors: Mapping[str, Any], params: Mapping[str, Any]) -> dict[str, Any]:
    """A list of values takes the dtype of the arrays beside it, as the server's numbers do."""
    facts = OPS.get(op, OpFacts())
    flowing = {name for name in tensors if name == "grad_out" or name.startswith("tangent_")}
    not_values = {*filter(facts.is_index, tensors), *flowing}
    loose = {
        name: as_array(name, value)
        for name, value in tensors.items()
        if isinstance(value, list | tuple | range) or type(value) in (int, float)
    }
    typed = {**tensors, **loose}
    typed |= {n: a.astype(np.int64) for n, a in loose.items() if facts.is_index(n) and not a.size}
    values = {n: a for n, a in loose.items() if n not in not_values and a.dtype.kind in "biuf"}
    lists = {name: array for name, array in values.items() if array.ndim}
    beside = [name for name in tensors if name not in loose and name not in not_values]
    if not values or (beside and not lists):
        return typed
    if beside:
        leader = tensors[beside[0]]
        if not isinstance(leader, Tensor):
            leader = as_array(beside[0], leader)
        dtype = leader.dtype
        for name, array in lists.items():
            if is_float(dtype) or np.array_equal(array.astype(dtype), array):
                typed[name] = array.astype(dtype)
        return typed
    exact = facts.integers and not flowing and not _INEXACT & {op, params.get("reduce")}
    dtype = _common_dtype(values) if exact else np.dtype(np.float64)
    return typed | {name: array.astype(dtype) for name, array in values.items()}


def _common_dtype(values: Mapping[str, Array]) -> np.dtype[Any]:
    arrays = [array for array in values.values() if array.size] or [*values.values()]
    dtype = np.result_type(*arrays)
    if is_float(dtype) and not any(is_float(array.dtype) for array in arrays):
        bounds = [int(bound) for array in arrays for bound in (array.min(), array.max())]
        return integer_dtype(" and ".join(values), min(bounds), max(bounds))
    return dtype
