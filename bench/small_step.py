"""A small training step: three GIN layers, sum pooling, cross entropy and Adam.

Each batch has a new size and is sent in the request. Weights and moments stay on the server.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import gradwire
from gradwire import ops
from gradwire._tracing import trace

_GRAPHS, _WIDTH, _CLASSES, _LAYERS, _RATE, _BATCHES = 32, 32, 4, 3, 1e-3, 100
_WARM_UP = 5


def batch_of(rng: np.random.Generator, scale: float = 1) -> dict[str, np.ndarray]:
    """Each graph is a ring with chords, in both directions, as a molecule roughly is."""
    sizes = rng.integers(12, 28, max(round(_GRAPHS * scale), 2))
    graph = np.repeat(np.arange(len(sizes)), sizes)
    first, nodes = (np.cumsum(sizes) - sizes)[graph], np.arange(len(graph))
    others = first + (nodes - first + rng.integers(1, 4, len(graph))) % sizes[graph]
    return {
        "x": rng.standard_normal((len(graph), _WIDTH), np.float32),
        "source": np.concatenate([nodes, others]),
        "target": np.concatenate([others, nodes]),
        "graph": graph,
        "labels": rng.integers(0, _CLASSES, len(sizes)),
    }


def weights() -> dict[str, np.ndarray]:
    rng, found = np.random.default_rng(0), {}
    for n in range(2 * _LAYERS + 1):
        columns = _CLASSES if n == 2 * _LAYERS else _WIDTH
        found[f"w{n}"] = rng.standard_normal((_WIDTH, columns), np.float32) / _WIDTH
        found[f"b{n}"] = np.zeros(columns, np.float32)
    return found


def _logits(
    w: Any, x: Any, source: Any, target: Any, graph: Any, graphs: Any, pool: Any, relu: Any
) -> Any:
    def linear(x: Any, n: int) -> Any:
        return x @ w[f"w{n}"] + w[f"b{n}"]

    for n in range(0, 2 * _LAYERS, 2):
        x = relu(linear(relu(linear(x + pool(x, source, target, x.shape[0]), n)), n + 1))
    return linear(pool(x, None, graph, graphs), 2 * _LAYERS)


def adam_step(w, m, v, x, source, target, graph, labels, *, t):
    def pool(x: Any, source: Any, ids: Any, count: Any) -> Any:
        return ops.segment_reduce(x if source is None else x[source], ids, num_segments=count)

    logits = _logits(w, x, source, target, graph, labels.shape[0], pool, ops.relu)
    loss = ops.cross_entropy(logits, labels).mean()
    g = ops.grad(loss, w)
    m = {k: 0.9 * m[k] + 0.1 * g[k] for k in w}
    v = {k: 0.999 * v[k] + 0.001 * g[k] ** 2 for k in w}
    size, scale = _RATE / (1 - 0.9**t), (1 - 0.999**t) ** -0.5
    return loss, {k: w[k] - size * m[k] / (v[k] ** 0.5 * scale + 1e-8) for k in w}, m, v


def source() -> dict[str, Any]:
    return trace(adam_step, dict.fromkeys("wmv", weights()))[0]


def _ours(client: Any) -> Callable[..., float]:
    start = weights()
    zeros = {name: np.zeros_like(each) for name, each in start.items()}
    state = [client.put_all(*pair) for pair in ((start, "w."), (zeros, "m."), (zeros, "v."))]
    step = client.trace(adam_step, groups=dict.fromkeys("wmv", start))
    return lambda t, batch: float(step(*state, **batch, t=t, keep=(None, *state), device="cpu")[0])


def in_pytorch(device: str = "cpu", dtype: torch.dtype = torch.float32) -> Callable[..., float]:
    w = {
        name: torch.tensor(each, dtype=dtype, device=device, requires_grad=True)
        for name, each in weights().items()
    }
    optimizer = torch.optim.Adam(w.values(), _RATE)

    def pool(x: Any, source: Any, ids: Any, count: int) -> Any:
        rows = x if source is None else x.index_select(0, source)
        return x.new_zeros(count, _WIDTH).index_add_(0, ids, rows)

    def step(t: int, batch: dict[str, np.ndarray]) -> float:
        x, *indices, labels = (torch.as_tensor(each, device=device) for each in batch.values())
        optimizer.zero_grad()
        logits = _logits(w, x.to(dtype), *indices, len(labels), pool, torch.relu)
        loss = torch.nn.functional.cross_entropy(logits, labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def times(server: Any, rounds: int) -> dict[str, float]:
    """For each side, the best round's median step. Both go through the same batches."""
    # Imported late, as the GPU's benchmark takes the model from here and has no HTTP client.
    from bench.measure import SETTLE_SECONDS, seconds_of

    server.clear()
    rng = np.random.default_rng(0)
    with gradwire.Client(server.url) as client:
        sides = {"eager": in_pytorch(), "ours": _ours(client)}
        for t in range(1, _WARM_UP + 1):
            batch = batch_of(rng)
            np.testing.assert_allclose(*(step(t, batch) for step in sides.values()), rtol=1e-4)
        medians: dict[str, list[float]] = {name: [] for name in sides}
        for first in range(_WARM_UP + 1, rounds * _BATCHES, _BATCHES):
            batches = list(enumerate((batch_of(rng) for _ in range(_BATCHES)), first))
            for name, step in sides.items():
                time.sleep(SETTLE_SECONDS)
                taken = [seconds_of(lambda pair=pair, step=step: step(*pair)) for pair in batches]
                medians[name].append(statistics.median(taken))
    return {name: min(each) for name, each in medians.items()}
