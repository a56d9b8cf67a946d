"""Ops and programs as differentiable functions of PyTorch tensors."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from gradwire._client import Client
from gradwire._differentiable import Differentiable
from gradwire._nesting import nested
from gradwire._op_table import OPS
from gradwire._programs import Program
from gradwire.torch._autograd import applied, planned

_SPARSE_INPUTS = ("indices", "values", "shape")
_SPARSE_OPS = [name for name, facts in OPS.items() if "out_indices" in facts.results]
_CAN_COMPILE = torch.__version__ >= (2, 10)


def function(client: Client, name: str | Program, /, **params: Any) -> Callable[..., Any]:
    """The function takes the inputs in order or by name, and further parameters by name.

    It has derivatives of any order, in reverse and in forward mode. A sparse COO tensor stands for
    `indices`, `values` and `shape`, and the result is sparse too.
    """
    return partial(_call, Differentiable(client, name, params))


def _call(remote: Differentiable, /, *args: Any, **kwargs: Any) -> Any:
    if not _CAN_COMPILE and torch.compiler.is_dynamo_compiling():
        return _fullgraph_needs_pytorch_2_10(remote, args, kwargs)
    args, kwargs, sparse = _unpack_sparse(list(remote.signature.inputs), args, kwargs)
    tensors, given = remote.bound(args, kwargs)
    if sparse is not None and remote.callee.kind == "ops" and remote.callee.name in _SPARSE_OPS:
        given["outputs"] = ["out", "out_indices"]
    results = results_of(remote, tensors, given)
    if sparse is not None and results.keys() == {"out", "out_indices"}:
        indices, values = results["out_indices"], results["out"]
        # An op keeps the order of the entries, which were coalesced.
        in_order = remote.callee.kind == "ops" or None
        return torch.sparse_coo_tensor(
            indices, values, sparse.shape, is_coalesced=in_order, check_invariants=not in_order
        )
    return nested(remote.signature.results, results)


def results_of(
    remote: Differentiable, tensors: Mapping[str, Any], params: Mapping[str, Any]
) -> dict[str, Any]:
    """By their flat names, from what `remote.bound` gives."""
    if torch.compiler.is_dynamo_compiling():
        # It imports PyTorch's compiler, which takes seconds.
        from gradwire.torch._compile import in_graph

        results = in_graph(remote.target, tensors, params)
    else:
        results = applied(*planned(remote.target, tensors, params))
    return dict(zip(params["outputs"], results, strict=True))


@torch._disable_dynamo
def _fullgraph_needs_pytorch_2_10(remote: Differentiable, args: Any, kwargs: Any) -> Any:
    """An older Dynamo breaks its graph here, or with `fullgraph` fails with this name."""
    return _call(remote, *args, **kwargs)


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
