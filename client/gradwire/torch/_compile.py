"""Calls inside `torch.compile`, where each is one node of the custom operator `gradwire::call`.

Dynamo does not look into `_opaque`. The stage after it runs that on fake tensors, through the usual
autograd rules, and records the operator. Its text argument describes the whole call.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch._guards import detect_fake_mode
from torch.utils._pytree import tree_map_only

from gradwire._calls import Params, Tensors
from gradwire._derivatives import Derivative
from gradwire._differentiable import TARGETS, TOKEN_BYTES, Call, Target, Tokens, token_in
from gradwire._errors import TraceError
from gradwire._query import dtype_name
from gradwire._tensors import Tensor, name_for
from gradwire.torch._autograd import Plan, applied, arrays_of, from_numpy, planned
from gradwire.torch._shapes import result_specs

_TOKENS = Tokens()


def in_graph(target: Target, tensors: Tensors, params: Params) -> Sequence[torch.Tensor]:
    """Dynamo traces this. It hands on only what a graph can hold."""
    transport = target.callee.transport
    handles = {
        name: each.name if each._transport is transport else name_for(transport, each)
        for name, each in tensors.items()
        if isinstance(each, Tensor)
    }
    given = {name: _for_graph(each) for name, each in tensors.items() if name not in handles}
    settings = {name: _for_graph(each) for name, each in params.items()}
    results: Sequence[torch.Tensor] = _opaque(target.key, given, handles, settings)
    return results


def _for_graph(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return torch.as_tensor(value)
    if isinstance(value, list | tuple | range):
        return [_for_graph(each) for each in value]
    return dtype_name(value) if isinstance(value, type | np.dtype | torch.dtype) else value


@torch.compiler.allow_in_graph
def _opaque(key: str, tensors: Tensors, handles: dict[str, str], params: Params) -> Any:
    return _untraced(key, tensors, handles, params)


# After a graph break, Dynamo would go on into the client.
@torch.compiler.disable
def _untraced(key: str, tensors: Tensors, handles: dict[str, str], params: Params) -> Any:
    if getattr(torch.compiler, "is_exporting", bool)():
        raise TraceError("gradwire.torch cannot run under export, as a graph holds no connection")
    target = TARGETS[key]
    residents = {name: Tensor(target.callee.transport, to) for name, to in handles.items()}
    plan, operands = planned(target, {**tensors, **residents}, params)
    if detect_fake_mode(operands):
        plan = replace(plan, run=_recorded)
    return tuple(applied(plan, operands))


def _recorded(plan: Plan, token: torch.Tensor | None, operands: Sequence[torch.Tensor]) -> Any:
    call = plan.call
    tensors = {name: each for name, each in call.tensors.items() if name not in call.handles}
    constants = tree_map_only(torch.SymFloat, float, (tensors, dict(call.params)))
    call = replace(call, tensors={**constants[0], **call.handles}, params=constants[1])
    specs, symbols = result_specs(call, operands), []

    def placeholder(symbol: torch.SymInt) -> dict[str, int]:
        symbols.append(symbol)
        return {"$symbol": len(symbols) - 1}

    description = {
        "key": call.target.key,
        "operands": (call.inputs, call.variables),
        "constants": constants,
        "handles": {name: each.name for name, each in call.handles.items()},
        "derivatives": call.derivatives,
        "batch_axes": call.batch_axes,
        "keeps": plan.keeps,
        # Each result's dtype, and for each of its sizes whether it is known.
        "results": [(dtype, [size is not None for size in shape]) for dtype, shape in specs],
    }
    text = json.dumps(description, default=placeholder)
    sizes = [size for _, shape in specs for size in shape if size is not None]
    return _operator(text, token, list(operands), symbols, sizes, plan.device)


def _expected(text: str, sizes: Sequence[int]) -> list[tuple[Any, list[int | None]]]:
    rest = iter(sizes)
    return [
        (getattr(torch, dtype), [next(rest) if is_known else None for is_known in known])
        for dtype, known in json.loads(text)["results"]
    ]


def _described(text: str, symbols: Sequence[int]) -> tuple[Call, bool]:
    """And whether it keeps its inputs."""
    parts = json.loads(text, object_hook=lambda o: symbols[o["$symbol"]] if "$symbol" in o else o)
    target, (tensors, params) = TARGETS[parts["key"]], parts["constants"]
    tensors |= {name: Tensor(target.callee.transport, to) for name, to in parts["handles"].items()}
    inputs, variables = map(tuple, parts["operands"])
    derivatives = tuple(Derivative(*each) for each in parts["derivatives"])
    call = Call(target, inputs, variables, tensors, params, derivatives, parts["batch_axes"])
    return call, parts["keeps"]


@torch.library.custom_op("gradwire::call", mutates_args=())
def _operator(
    text: str, token: torch.Tensor | None, operands: list[torch.Tensor],
    symbols: list[int], sizes: list[int], device: torch.device,
) -> list[torch.Tensor]:  # fmt: skip
    call, keeps = _described(text, symbols)
    arrays, kept = arrays_of(call, operands), bytes(TOKEN_BYTES)
    if token is not None:
        found = _TOKENS.from_kept(call, token_in(token.numpy()), arrays)
    elif keeps:
        found, kept = _TOKENS.keeping(call, arrays)
    else:
        found = call.evaluate(arrays)
    results = [from_numpy(each, device) for each in found]
    expected = _expected(text, sizes)
    for name, result, (dtype, shape) in zip(call.names.results, results, expected, strict=True):
        fits = len(shape) == result.ndim and all(
            size in (None, actual) for size, actual in zip(shape, result.shape, strict=True)
        )
        if not fits or result.dtype != dtype:
            raise TraceError(
                f"{name} is {result.dtype} {list(result.shape)}, but was compiled as {dtype} "
                f"{shape}: give a size as a Python int, keep a resident's shape as it was, or "
                "compile with dynamic=False"
            )
    return [*results, torch.tensor(list(kept), dtype=torch.uint8)]


@_operator.register_fake
def _fake(
    text: str, token: Any, operands: Any, symbols: Any, sizes: list[int], device: torch.device
) -> list[torch.Tensor]:
    def filled(shape: list[int | None]) -> list[int]:
        return [torch.library.get_ctx().new_dynamic_size() if s is None else s for s in shape]

    results = [torch.empty(filled(s), dtype=d, device=device) for d, s in _expected(text, sizes)]
    return [*results, torch.empty(TOKEN_BYTES, dtype=torch.uint8, device="cpu")]
