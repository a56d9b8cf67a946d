"""Sparse matrices of SciPy and PyTorch, as the server's three tensors."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

_PARTS = ("indices", "values", "shape")


def is_sparse(value: Any) -> bool:
    scipy, torch = sys.modules.get("scipy.sparse"), sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return "sparse" in str(value.layout)
    return scipy is not None and bool(scipy.issparse(value))


def coo(matrix: Any) -> dict[str, Any]:
    """The `indices`, `values` and `shape` of a SciPy or PyTorch sparse matrix, in any layout."""
    if not is_sparse(matrix):
        raise TypeError(f"a {type(matrix).__name__} is no sparse matrix of SciPy's or PyTorch's")
    if hasattr(matrix, "tocoo"):
        entries = matrix.tocoo()
        coordinates = getattr(entries, "coords", None) or (entries.row, entries.col)
        indices, values = np.stack(coordinates), entries.data
    else:
        # The public accessors refuse duplicates, which the server sums.
        entries = matrix.detach().to_sparse_coo()
        indices, values = entries._indices(), entries._values()
    return {"indices": indices, "values": values, "shape": np.array(matrix.shape, np.int64)}


def spread(op: str, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Lets a matrix, or the dict that `coo` gives, stand for an op's first inputs.

    What was given by place after it moves on to the inputs that follow those.
    """
    matrix = inputs["indices"]
    if not (is_sparse(matrix) or isinstance(matrix, Mapping)):
        return dict(inputs)
    parts = coo(matrix) if is_sparse(matrix) else matrix
    filled = {name: parts[name] for name in _PARTS if name in inputs}
    following = [inputs[name] for name in list(filled)[1:] if inputs[name] is not None]
    free = [name for name, value in inputs.items() if name not in filled and value is None]
    if len(following) > len(free):
        detail = f"{op} got a sparse matrix, which stands for {', '.join(filled)}"
        raise TypeError(f"{detail}, and too many other inputs")
    return {**inputs, **filled, **dict(zip(free, following, strict=False))}
