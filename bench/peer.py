"""PyTorch's side of a workload."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from app.tensors import at_least_float32
from bench.workloads import Peer, Workload

Results = dict[str, Any]

# Of the largest value. It allows for PyTorch's own rounding, which is the larger.
_TOLERANCE = {"float16": 1e-2, "bfloat16": 5e-2, "float32": 1e-4, "float64": 1e-11}
_TRIALS = 2


def prepare(
    workload: Workload, peer: Peer, grad_out: np.ndarray | None, dtype: str, device: str = "cpu"
) -> Callable[[], Results]:
    """Converts and packs the inputs now, so that the returned call does the op alone."""

    def convert(array: np.ndarray, like_values: bool) -> Any:
        if array.dtype.kind == "i":
            # Not all of its ops take int32, and it is not charged for the conversion.
            return torch.from_numpy(array).to(device, torch.int64, copy=True)
        readable = torch.from_numpy(np.asarray(array, at_least_float32(array.dtype)))
        tensor = readable.to(device, getattr(torch, dtype), copy=True)
        if workload.sparse_shape and like_values:
            indices = torch.from_numpy(workload.tensors["indices"]).to(device, torch.int64)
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


def check(
    workload: Workload,
    ours: dict[str, np.ndarray],
    grad_out: np.ndarray | None,
    dtype: str,
    device: str = "cpu",
) -> None:
    # In half types PyTorch's long sums are too far off to check against.
    exact = dtype if dtype == "float64" else "float32"
    for name, tensor in prepare(workload, workload.peers[0], grad_out, exact, device)().items():
        expected = (tensor.coalesce().values() if tensor.is_sparse else tensor).detach()
        found = torch.from_numpy(np.asarray(ours[name], exact)).to(device)
        allowed = _TOLERANCE[dtype] * float(expected.abs().max())
        torch.testing.assert_close(
            found, expected, rtol=0, atol=allowed, msg=lambda text, name=name: f"{name}: {text}"
        )


def fastest(
    workload: Workload,
    grad_out: np.ndarray | None,
    dtype: str,
    seconds: Callable[[Callable[[], object]], float],
    device: str = "cpu",
) -> Callable[[], Results] | None:
    """None if PyTorch cannot run this workload in this dtype."""
    timed = []
    for form in workload.peers:
        call = prepare(workload, form, grad_out, dtype, device)
        with suppress(NotImplementedError):
            timed.append((min(seconds(call) for _ in range(_TRIALS)), call))
    return min(timed, key=lambda pair: pair[0])[1] if timed else None
