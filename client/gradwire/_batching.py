"""Arrays with leading batch axes, as the items of a batch.

Each array has all the batch axes. It has size 1 along those on which its items do not differ.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from gradwire._arrays import Array
from gradwire._calls import Callee, Params, Tensors
from gradwire._errors import TraceError
from gradwire._lists import with_dtypes

# The server's limits on one batch.
_MOST_ITEMS, _MOST_RESULTS = 1 << 14, 1 << 18

Arrays = Mapping[str, Array]
Index = tuple[int, ...]


def batch_shape(shapes: Iterable[Sequence[int]], axes: int) -> tuple[int, ...]:
    return np.broadcast_shapes((1,) * axes, *(tuple(shape[:axes]) for shape in shapes))


def is_shared(array: Array, axes: int) -> bool:
    return math.prod(array.shape[:axes]) == 1


def item(array: Array, index: Index) -> Array:
    place: Any = (*(at % size for at, size in zip(index, array.shape, strict=False)), ...)
    return np.asarray(array[place])


def mapped(
    callee: Callee, shape: Index, own: Arrays, shared: Tensors, variables: Arrays, params: Params
) -> dict[str, Array]:
    """One request, unless the items differ in a variable, which a request has only once."""
    groups: dict[tuple[bytes, ...], list[Index]] = defaultdict(list)
    for index in np.ndindex(shape):
        groups[tuple(item(each, index).tobytes() for each in variables.values())].append(index)

    def items(arrays: Arrays, index: Index) -> Arrays:
        return {name: item(array, index) for name, array in arrays.items()}

    if callee.kind == "ops":
        typed = with_dtypes(callee.name, {**items(own, (0,) * len(shape)), **shared}, params)
        shared = {name: typed[name] for name in shared}
    results: dict[Index, dict[str, Array]] = {}
    most = min(_MOST_ITEMS, _MOST_RESULTS // len(params["outputs"]))
    for indices in groups.values():
        query = {**params, **items(variables, indices[0])}
        if not own:
            results |= dict.fromkeys(indices, callee.call(shared, query))
            continue
        for start in range(0, len(indices), most):
            part = indices[start : start + most]
            replies = callee.batch([items(own, index) for index in part], shared, query)
            results.update(zip(part, replies, strict=True))
    replies = [results[index] for index in np.ndindex(shape)]
    return {n: _stacked(n, shape, [each[n] for each in replies]) for n in params["outputs"]}


def _stacked(name: str, shape: Index, arrays: Sequence[Array]) -> Array:
    if len(shapes := {array.shape for array in arrays}) > 1:
        raise TraceError(
            f"under vmap all items must give one shape, but {name} is {min(shapes)} for one and "
            f"{max(shapes)} for another: give segment_reduce its num_segments"
        )
    return np.stack(arrays).reshape(*shape, *arrays[0].shape)
