"""Ops and programs as differentiable functions of PyTorch tensors."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch.autograd.forward_ad import unpack_dual

from gradwire._arrays import BFLOAT16, Array
from gradwire._client import Client
from gradwire._differentiable import Differentiable, first_derivatives_only, no_gradient_for
from gradwire._errors import TraceError
from gradwire._leftovers import LEFTOVERS
from gradwire._nesting import nested
from gradwire._programs import Program

_SPARSE_INPUTS = ("indices", "values", "shape")


def function(client: Client, name: str | Program, /, **params: Any) -> Callable[..., Any]:
    """The function takes the inputs in order or by name, and further parameters by name.

    A sparse COO tensor stands for `indices`, `values` and `shape`, and the result is sparse too.
    """
    return partial(_call, Differentiable(client, name, params))


def _call(remote: Differentiable, /, *args: Any, **kwargs: Any) -> Any:
    _refuse_tracing()
    args, kwargs, sparse = _unpack_sparse(list(remote.signature.inputs), args, kwargs)
    tensors, given = remote.bound(args, kwargs)
    if sparse is not None and remote.callee.kind == "ops":
        given["outputs"] = ["out", "out_indices"]
    results = _results(remote, tensors, given)
    if sparse is not None and results.keys() == {"out", "out_indices"}:
        indices, values = results["out_indices"], results["out"]
        # An op keeps the order of the entries, which were coalesced.
        in_order = remote.callee.kind == "ops" or None
        return torch.sparse_coo_tensor(
            indices, values, sparse.shape, is_coalesced=in_order, check_invariants=not in_order
        )
    return nested(remote.signature.results, results)


def _refuse_tracing() -> None:
    """These see only PyTorch's own ops, and would take the server's reply for a constant."""
    if (
        torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
        or torch._ops._len_torch_dispatch_stack_pre_dispatch()
    ):
        raise TraceError("gradwire.torch cannot run under jit.trace, make_fx, export or torch.func")


def _is_sparse(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout != torch.strided


def _unpack_sparse(
    inputs: list[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any], torch.Tensor | None]:
    found = [value for value in (*args, *kwargs.values()) if _is_sparse(value)]
    if not found:
        return tuple(args), dict(kwargs), None
    others = [name for name in inputs if name not in _SPARSE_INPUTS]
    dense = [value for value in args if not _is_sparse(value)]
    if len(found) > 1 or len(inputs) - len(others) < 3 or len(dense) > len(others):
        raise TypeError(
            "a sparse tensor stands for the inputs indices, values and shape, "
            f"but the inputs are {', '.join(inputs)}"
        )
    sparse = (found[0] if found[0].is_sparse else found[0].to_sparse_coo()).coalesce()
    parts = (sparse.indices(), sparse.values(), tuple(sparse.shape))
    named = {name: value for name, value in kwargs.items() if not _is_sparse(value)}
    named |= zip([*_SPARSE_INPUTS, *others], [*parts, *dense], strict=False)
    return (), named, sparse


def _from_numpy(array: Array, device: torch.device) -> Any:
    if array.dtype.kind in "SU":
        return array
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)


@dataclass
class _Call:
    remote: Differentiable
    params: dict[str, Any]
    # The inputs that autograd follows, in order, and the others.
    followed: list[str]
    others: dict[str, Any]
    device: torch.device
    results: list[str] = field(default_factory=list)

    def inputs(self, followed: Sequence[torch.Tensor]) -> dict[str, Any]:
        return dict(zip(self.followed, followed, strict=True)) | self.others


def _results(
    remote: Differentiable, tensors: dict[str, Any], params: dict[str, Any]
) -> dict[str, Any]:
    for name, value in (tensors | params).items():
        if isinstance(value, torch.Tensor) and unpack_dual(value).tangent is not None:
            raise first_derivatives_only(f"{name} has a tangent")
    for name, value in params.items():
        if isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled():
            raise no_gradient_for(name)
    local = {name: value for name, value in tensors.items() if isinstance(value, torch.Tensor)}
    devices = [each.device for each in local.values() if each.device.type != "cpu"]
    device = devices[0] if devices else torch.device("cpu")
    if not (torch.is_grad_enabled() and any(each.requires_grad for each in local.values())):
        return {n: _from_numpy(a, device) for n, a in remote.evaluate(tensors, params).items()}
    others = {name: value for name, value in tensors.items() if name not in local}
    call = _Call(remote, params, list(local), others, device)
    results = _Remote.apply(call, *local.values())
    return dict(zip(call.results, results, strict=True))


class _Remote(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *inputs: torch.Tensor) -> tuple[Any, ...]:
        arrays, token = call.remote.forward(call.inputs(inputs), call.params)
        # Autograd drops what is saved just when no further backward pass can come.
        carrier = np.frombuffer(bytearray(token), np.uint8)
        weakref.finalize(carrier, LEFTOVERS.release, token)
        ctx.save_for_backward(torch.from_numpy(carrier), *inputs)
        ctx.set_materialize_grads(False)
        ctx.call, call.results = call, list(arrays)
        return tuple(_from_numpy(array, call.device) for array in arrays.values())

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        _refuse_tracing()
        needs = zip(ctx.call.followed, ctx.needs_input_grad[1:], strict=True)
        wanted = [name for name, needed in needs if needed]
        return None, *_Gradients.apply(ctx.call, wanted, *ctx.saved_tensors, *incoming)


class _Gradients(torch.autograd.Function):
    """Ties the gradients to all that they depend on, so that differentiating them raises.

    `once_differentiable` does not, and autograd then takes them for constants.
    """

    @staticmethod
    def forward(ctx: Any, call: _Call, wanted: list[str], carrier: Any, *operands: Any) -> Any:
        inputs, incoming = operands[: len(call.followed)], operands[len(call.followed) :]
        seeds = {
            name: _compact(seed)
            for name, seed in zip(call.results, incoming, strict=True)
            if seed is not None
        }
        token, tensors = carrier.numpy().tobytes(), call.inputs(inputs)
        found = call.remote.backward(token, tensors, call.params, seeds, wanted) if seeds else {}
        return tuple(
            _from_numpy(found[name], tensors[name].device) if name in found else None
            for name in call.followed
        )

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> NoReturn:
        raise first_derivatives_only("a gradient is being differentiated")

    jvp = backward


def _compact(seed: torch.Tensor) -> torch.Tensor:
    """The gradient of a sum is one number, stretched, and the server can stretch it too."""
    if _is_sparse(seed):
        return seed.to_dense()
    return seed[(0,) * seed.ndim] if seed.numel() and not any(seed.stride()) else seed
