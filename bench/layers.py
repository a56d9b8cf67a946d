"""Eight message-passing layers as workloads: our program, and the layer in PyG, JAX and as CSR.

Each layer is written once, over the few functions in which the libraries differ.
"""

from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch_geometric.utils import scatter, softmax

from bench.workloads import Workload, jax_segment_reduce, jax_segment_softmax
from tests.support.layers import layer_inputs, layers

NODES, EDGES, HEADS, DEPTH = 50_000, 1_000_000, 4, 16


def _heads(x: Any) -> Any:
    return x.reshape(-1, HEADS, DEPTH)


def _attend(on: Any, scores: Any, values: Any) -> Any:
    return on.reduce(on.softmax(scores)[..., None] * values, "sum").reshape(-1, HEADS * DEPTH)


def _gcn(on: Any, x: Any, W: Any, e: Any) -> Any:
    return on.reduce(on.at_source(x @ W) * e, "sum")


def _sage(reduce: str, on: Any, x: Any, W: Any, V: Any) -> Any:
    return on.reduce(on.at_source(x), reduce) @ W + x @ V


def _gat(on: Any, x: Any, W: Any, A: Any, B: Any) -> Any:
    h = _heads(x @ W)
    scores = on.leaky(on.at_source((h * A).sum(-1)) + on.at_target((h * B).sum(-1)))
    return _attend(on, scores, on.at_source(h))


def _gatv2(on: Any, x: Any, W: Any, V: Any, A: Any) -> Any:
    left, right = on.at_source(_heads(x @ W)), on.at_target(_heads(x @ V))
    return _attend(on, (on.leaky(left + right) * A).sum(-1), left)


def _transformer(on: Any, x: Any, W: Any, V: Any, U: Any) -> Any:
    scores = (on.at_target(_heads(x @ W)) * on.at_source(_heads(x @ V))).sum(-1) / DEPTH**0.5
    return _attend(on, scores, on.at_source(_heads(x @ U)))


def _gine(on: Any, x: Any, W: Any, f: Any) -> Any:
    return (x + on.reduce(on.relu(on.at_source(x) + f), "sum")) @ W


def _edgeconv(on: Any, x: Any, W: Any) -> Any:
    own = on.at_target(x)
    return on.reduce(on.relu(on.concat([own, on.at_source(x) - own]) @ W), "max")


LAYERS: dict[str, Callable[..., Any]] = {
    "gcn": _gcn,
    "sage": partial(_sage, "mean"),
    "sage-max": partial(_sage, "max"),
    "gat": _gat,
    "gatv2": _gatv2,
    "transformer": _transformer,
    "gine": _gine,
    "edgeconv": _edgeconv,
}


class _InPyg:
    relu, concat = staticmethod(torch.relu), staticmethod(lambda parts: torch.cat(parts, 1))
    leaky = staticmethod(lambda x: torch.nn.functional.leaky_relu(x, 0.2))

    def __init__(self, s: Any, t: Any, nodes: int) -> None:
        self.s, self.t, self.nodes = s, t, nodes

    def at_source(self, x: Any) -> Any:
        return x.index_select(0, self.s)

    def at_target(self, x: Any) -> Any:
        return x.index_select(0, self.t)

    def reduce(self, x: Any, reduce: str) -> Any:
        return scatter(x, self.t, 0, self.nodes, reduce)

    def softmax(self, x: Any) -> Any:
        return softmax(x, self.t, num_nodes=self.nodes)


def _in_jax(s: Any, t: Any, nodes: int) -> Any:
    import jax

    return SimpleNamespace(
        at_source=lambda x: x[s],
        at_target=lambda x: x[t],
        reduce=lambda x, reduce: jax_segment_reduce(reduce, x, t, nodes, is_sorted=True),
        softmax=lambda x: jax_segment_softmax(x, t, nodes, is_sorted=True),
        leaky=partial(jax.nn.leaky_relu, negative_slope=0.2),
        relu=jax.nn.relu,
        concat=partial(jax.numpy.concatenate, axis=1),
    )


def _as_csr(name: str, targets: np.ndarray, nodes: int) -> Callable[..., Any] | None:
    """Its row pointers are made beforehand, and it is not charged for them."""
    pointers_on = cache(torch.from_numpy(np.searchsorted(targets, np.arange(nodes + 1))).to)

    def product(s: Any, values: Any, x: Any, reduce: str) -> Any:
        matrix = torch.sparse_csr_tensor(pointers_on(x.device), s, values, (nodes, nodes))
        if x.is_cuda and reduce != "amax":
            # On a GPU its product takes no `reduce`.
            sums, counts = torch.sparse.mm(matrix, x), pointers_on(x.device).diff
            return sums if reduce == "sum" else sums / counts().clamp(min=1)[:, None]
        return torch.sparse.mm(matrix, x, reduce)

    def sage(reduce: str, x: Any, s: Any, t: Any, W: Any, V: Any) -> Any:
        return product(s, x.new_ones(len(s)), x, reduce) @ W + x @ V

    def gcn(x: Any, s: Any, t: Any, W: Any, e: Any) -> Any:
        # The gradient of a CSR tensor's values does not bear duplicate entries.
        h = x @ W
        by_edge = _ValuesGradient.apply(e, h.detach(), s, t, pointers_on(x.device))
        return product(s, e.detach()[:, 0], h, "sum") + by_edge

    return {"gcn": gcn, "sage": partial(sage, "mean"), "sage-max": partial(sage, "amax")}.get(name)


class _ValuesGradient(torch.autograd.Function):
    """Adds 0, and gives each edge's weight its gradient by PyTorch's sampled product."""

    @staticmethod
    def forward(context: Any, e: Any, h: Any, s: Any, t: Any, pointers: Any) -> Any:
        context.save_for_backward(e, h, s, pointers)
        return h.new_zeros(()).expand_as(h)

    @staticmethod
    def backward(context: Any, g: Any) -> Any:
        e, h, s, pointers = context.saved_tensors
        pattern = torch.sparse_csr_tensor(pointers, s, e[:, 0], (len(h), len(h)))
        sampled = torch.sparse.sampled_addmm(pattern, g, h.T, beta=0)
        return sampled.values()[:, None], None, None, None, None


def build(
    name: str, scale: float = 1, skew: float = 3, dtype: str = "float32"
) -> tuple[Workload, np.ndarray]:
    """With a `grad_out`. Its `op` is a program, whose variables are its `params`."""
    nodes, edges = (max(round(count * scale), 2) for count in (NODES, EDGES))
    (program, shapes), layer = layers(HEADS, DEPTH)[name], LAYERS[name]
    tensors = layer_inputs(shapes, nodes, edges, dtype, skew)
    grad_out = tensors.pop("grad_out")

    def in_pyg(s: Any, t: Any, **floats: Any) -> Any:
        return layer(_InPyg(s, t, nodes), **floats)

    def in_jax(s: Any, t: Any, **floats: Any) -> Any:
        return layer(_in_jax(s, t, nodes), **floats)

    csr = _as_csr(name, tensors["t"], nodes)
    return Workload(program, {"nodes": nodes}, tensors, [in_pyg], jax=in_jax, csr=csr), grad_out
