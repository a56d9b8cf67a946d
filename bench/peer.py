"""PyTorch's side of a workload."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from bench.workloads import Peer, Workload

Results = dict[str, Any]


def prepare(
    workload: Workload, peer: Peer, grad_out: np.ndarray | None, dtype: str
) -> Callable[[], Results]:
    """Converts and packs the inputs now, so that the returned call does the op alone."""

    def convert(array: np.ndarray, like_values: bool) -> Any:
        if array.dtype.kind == "i":
            return torch.from_numpy(array).clone()
        tensor = torch.from_numpy(array.astype(np.float64)).to(getattr(torch, dtype))
        if workload.sparse_shape and like_values:
            indices = torch.from_numpy(workload.tensors["indices"])
            return torch.sparse_coo_tensor(
                indices, tensor, workload.sparse_shape, is_coalesced=True
            )
        return tensor

    inputs = {name: convert(array, name == "values") for name, array in workload.tensors.items()}
    if grad_out is None:
        return lambda: {"out": peer(**inputs)}
    leaves = {name: t.requires_grad_() for name, t in inputs.items() if t.is_floating_point()}
    grad = convert(grad_out, like_values=True)

    def with_gradients() -> Results:
        out = peer(**inputs)
        grads = torch.autograd.grad(out, list(leaves.values()), grad)
        return {"out": out} | {f"grad_{name}": g for name, g in zip(leaves, grads, strict=True)}

    return with_gradients


def as_array(tensor: Any) -> np.ndarray:
    tensor = tensor.detach()
    return (tensor.coalesce().values() if tensor.is_sparse else tensor).double().numpy()
