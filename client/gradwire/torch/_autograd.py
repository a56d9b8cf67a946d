"""A `Call` in PyTorch's autograd. Each rule applies another call, so the rules nest."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from gradwire._arrays import BFLOAT16, Array, as_array
from gradwire._calls import Params, Tensors
from gradwire._differentiable import Call, Target, no_derivative_for, token_in
from gradwire._errors import TraceError
from gradwire._leftovers import LEFTOVERS
from gradwire._tensors import Tensor

# It takes the token and the operands, and gives the results and the token of what it has kept.
Runner = Callable[["Plan", torch.Tensor | None, Sequence[torch.Tensor]], Sequence[Any]]


def from_numpy(array: Array, device: torch.device) -> Any:
    if array.dtype.kind in "SUM":
        return array
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)


def arrays_of(call: Call, operands: Sequence[torch.Tensor]) -> list[Array]:
    # PyTorch's older vmap passes its wrappers, which have no data, and asks for no rule.
    if not all(map(torch._C._has_storage, operands)):
        raise TraceError(
            "gradwire.torch cannot run under vectorize=True or is_grads_batched=True; "
            "use torch.func.vmap, jacrev or hessian"
        )
    # Forward mode makes zeros that have no memory, which an older PyTorch gives to NumPy unfilled.
    filled = [torch.zeros(x.shape, dtype=x.dtype) if x._is_zerotensor() else x for x in operands]
    return list(map(as_array, call.names.operands, filled))


def run_now(plan: "Plan", token: torch.Tensor | None, operands: Sequence[torch.Tensor]) -> Any:
    call, arrays, kept = plan.call, arrays_of(plan.call, operands), b""
    if token is not None:
        results = call.from_kept(token_in(token.numpy()), arrays)
    elif plan.keeps:
        results, kept = call.keeping(arrays)
    else:
        results = call.evaluate(arrays)
    carrier = np.array(list(kept), np.uint8)
    if kept:
        # Autograd drops what is saved just when no further derivative can come.
        weakref.finalize(carrier, LEFTOVERS.release, kept)
    return *(from_numpy(each, plan.device) for each in results), torch.from_numpy(carrier)


@dataclass(frozen=True)
class Plan:
    call: Call
    device: torch.device
    run: Runner = run_now
    keeps: bool = False


def planned(target: Target, tensors: Tensors, params: Params) -> tuple[Plan, list[torch.Tensor]]:
    """With its operands, which are those of the tensors and parameters that are PyTorch's."""
    inputs = {name: each for name, each in tensors.items() if isinstance(each, torch.Tensor)}
    variables = {name: each for name, each in params.items() if isinstance(each, torch.Tensor)}
    constants = {name: each for name, each in tensors.items() if name not in inputs}
    settings = {name: each for name, each in params.items() if name not in variables}
    devices = [each.device for each in inputs.values() if each.device.type != "cpu"]
    call = Call(target, tuple(inputs), tuple(variables), constants, settings)
    operands = [*_autocast(list(inputs.values()), constants), *variables.values()]
    return Plan(call, devices[0] if devices else torch.device("cpu")), operands


def _autocast(inputs: list[torch.Tensor], constants: Tensors) -> list[torch.Tensor]:
    """Autocast mixes half types with float32, and the server's ops take one dtype."""
    if not torch._C._is_any_autocast_enabled():
        return inputs
    dtypes = {each.dtype for each in inputs if each.is_floating_point()}
    if len(dtypes) < 2 and not any(map(_may_be_float32, constants.values())):
        return inputs
    return [x.float() if x.dtype in (torch.float16, torch.bfloat16) else x for x in inputs]


def _may_be_float32(value: Any) -> bool:
    return isinstance(value, Tensor) or getattr(value, "dtype", None) == np.float32


def applied(plan: Plan, operands: Sequence[torch.Tensor]) -> list[Any]:
    """The results of the call, with derivatives of any order."""
    variables = zip(plan.call.variables, operands[len(plan.call.inputs) :], strict=True)
    for name, each in variables:
        if each.requires_grad and torch.is_grad_enabled():
            raise no_derivative_for(name)
    return list(_apply(plan, None, operands)[:-1])


def _apply(plan: Plan, token: torch.Tensor | None, operands: Sequence[torch.Tensor]) -> Any:
    if plan.run is run_now:
        refuse_tracing()
    if token is None and _may_be_differentiated(operands):
        plan = replace(plan, keeps=True)
    return _Remote.apply(plan, token, *operands)


def refuse_tracing() -> None:
    """These see only PyTorch's own ops, and would take the server's reply for a constant."""
    if (
        torch.jit.is_tracing()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
        or torch._ops._len_torch_dispatch_stack_pre_dispatch()
        or "Functionalize" in _transforms()
    ):
        raise TraceError(
            "gradwire.torch cannot run under jit.trace, make_fx, export, or torch.func's "
            "functionalize and linearize"
        )


def _transforms() -> list[str]:
    return [each.key().name for each in torch._C._functorch.get_interpreter_stack() or ()]


def _may_be_differentiated(operands: Sequence[torch.Tensor]) -> bool:
    if forward_ad._current_level >= 0 or set(_transforms()) - {"Vmap"}:
        return True
    return torch.is_grad_enabled() and any(each.requires_grad for each in operands)


class _Remote(torch.autograd.Function):
    @staticmethod
    def forward(plan: Plan, token: torch.Tensor | None, *operands: torch.Tensor) -> Any:
        return tuple(plan.run(plan, token, operands))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.plan, token, *operands = inputs
        saved = (output[-1] if token is None else token, *operands)
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)
        ctx.set_materialize_grads(False)
        ctx.floats = [isinstance(y, torch.Tensor) and y.is_floating_point() for y in output]

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor | None) -> Any:
        token, *operands = ctx.saved_tensors
        seeds = {
            place: each if each.layout == torch.strided else each.to_dense()
            for place, each in enumerate(incoming)
            if each is not None and ctx.floats[place]
        }
        wrt = [place for place, needed in enumerate(ctx.needs_input_grad[2:]) if needed]
        gradients = {}
        if seeds and wrt:
            plan = replace(ctx.plan, call=ctx.plan.call.derivative(False, list(seeds), wrt))
            found = _apply(plan, token, [*operands, *seeds.values()])
            for place, each in zip(wrt, found, strict=False):
                gradients[place] = each.sum_to_size(operands[place].shape).to(operands[place])
        return None, None, *map(gradients.get, range(len(operands)))

    @staticmethod
    def jvp(ctx: Any, *incoming: torch.Tensor | None) -> Any:
        token, *operands = ctx.saved_tensors
        tangents = {
            place: each
            for place, each in enumerate(incoming[2:])
            if each is not None and operands[place].is_floating_point()
        }
        of, moved = [place for place, is_float in enumerate(ctx.floats) if is_float], {}
        if tangents and of:
            plan = replace(ctx.plan, call=ctx.plan.call.derivative(True, of, list(tangents)))
            # PyTorch turns forward mode off here, and an outer `jvp` would then see a constant.
            is_nested = _transforms().count("Jvp") > 1
            with forward_ad._set_fwd_grad_enabled(is_nested):
                primals = map(_primal, operands) if is_nested else operands
                found = _apply(plan, token, [*primals, *tangents.values()])
            moved = dict(zip(of, found, strict=False))
        return tuple(map(moved.get, range(len(ctx.floats))))

    @staticmethod
    def vmap(info: Any, in_dims: Any, plan: Plan, token: Any, *operands: torch.Tensor) -> Any:
        moved = [
            each.unsqueeze(0) if axis is None else each.movedim(axis, 0)
            for each, axis in zip(operands, in_dims[2:], strict=True)
        ]
        *results, kept = _apply(replace(plan, call=plan.call.batched()), token, moved)
        return (*results, kept), (*[0] * len(results), None)


def _primal(tensor: torch.Tensor) -> torch.Tensor:
    return forward_ad.unpack_dual(tensor, level=0).primal if tensor.is_floating_point() else tensor
