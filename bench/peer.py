"""The peers' side of a workload: eager PyTorch, `torch.compile`, `jax.jit` and CSR products."""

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
        if workload.sparse_shape and like_values and peer is workload.peers[0]:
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


def _in_jax(
    workload: Workload, grad_out: np.ndarray | None, dtype: str, device: str
) -> Callable[[], Results]:
    import jax

    jax.config.update("jax_enable_x64", dtype == "float64")
    place = jax.devices("cpu" if device == "cpu" else "gpu")[0]
    tensors = {name: array for name, array in workload.tensors.items() if name != "shape"}
    floats, others = (
        jax.device_put({n: a for n, a in tensors.items() if (a.dtype.kind in "iu") == whole}, place)
        for whole in (False, True)
    )

    @jax.jit
    def compute(floats: Results, others: Results, grad_out: Any) -> Results:
        if grad_out is None:
            return {"out": workload.jax(**floats, **others)}
        out, back = jax.vjp(lambda floats: workload.jax(**floats, **others), floats)
        return {"out": out} | {f"grad_{name}": g for name, g in back(grad_out)[0].items()}

    seed = jax.device_put(grad_out, place)
    return lambda: jax.block_until_ready(compute(floats, others, seed))


def _as_tensor(result: Any, dtype: str) -> Any:
    if not isinstance(result, torch.Tensor):
        return torch.from_numpy(np.array(result, dtype))
    return (result.coalesce().values() if result.is_sparse else result).detach().cpu()


def _compare(found: Results, expected: Results, dtype: str, who: str) -> None:
    exact = dtype if dtype == "float64" else "float32"
    for name, tensor in expected.items():
        right, given = (_as_tensor(each, exact).double() for each in (tensor, found[name]))
        allowed = _TOLERANCE[dtype] * float(right[right.isfinite()].abs().max())
        torch.testing.assert_close(
            given, right, rtol=0, atol=allowed, msg=lambda text, n=name: f"{n} of {who}: {text}"
        )


def check(
    workload: Workload,
    ours: dict[str, np.ndarray],
    grad_out: np.ndarray | None,
    dtype: str,
    device: str = "cpu",
) -> None:
    # PyTorch's sums and variances in narrower types are too far off to check against. A layer stays
    # in float32, since a wider product can land on the other side of a ReLU's corner.
    exact = "float64" if dtype == "float64" or isinstance(workload.op, str) else "float32"
    expected = prepare(workload, workload.peers[0], grad_out, exact, device)()
    _compare(ours, expected, dtype, "gradwire")


def contenders(
    workload: Workload,
    grad_out: np.ndarray | None,
    dtype: str,
    seconds: Callable[[Callable[[], object]], float],
    device: str = "cpu",
) -> dict[str, Callable[[], Results]]:
    """Each peer that can run it, warmed up. Of PyTorch's forms the fastest is the one compiled."""
    timed = []
    for form in workload.peers:
        call = prepare(workload, form, grad_out, dtype, device)
        with suppress(NotImplementedError):
            timed.append((min(seconds(call) for _ in range(_TRIALS)), call, form))
    timed.sort(key=lambda each: each[0])
    calls = {"eager": timed[0][1]} if timed else {}
    dense = [
        form for *_, form in timed if not (workload.sparse_shape and form is workload.peers[0])
    ]
    if dense:
        torch.compiler.reset()
        compiled = torch.compile(dense[0], dynamic=False)
        calls["compiled"] = prepare(workload, compiled, grad_out, dtype, device)
    if workload.jax:
        calls["JAX"] = _in_jax(workload, grad_out, dtype, device)
    if workload.csr and device == "cpu":
        calls["CSR"] = prepare(workload, workload.csr, grad_out, dtype, device)
    for call in calls.values():
        call()
    return calls


def fastest(
    workload: Workload,
    grad_out: np.ndarray | None,
    dtype: str,
    seconds: Callable[[Callable[[], object]], float],
    device: str = "cpu",
) -> Callable[[], Results] | None:
    """None if no peer can run this workload in this dtype."""
    calls = contenders(workload, grad_out, dtype, seconds, device).values()
    return min(calls, key=lambda call: min(seconds(call) for _ in range(_TRIALS)), default=None)
