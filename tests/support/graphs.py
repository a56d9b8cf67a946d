"""Graphs for tests that run without pydantic."""

import json

import numpy as np

from app.engine import Program
from app.engine.program import op_of_step


def graph(inputs, outputs, **steps):
    """A step is (op, *its inputs in order), perhaps with a dict of parameters last."""
    listed = []
    for name, (op, *rest) in steps.items():
        params = rest.pop() if isinstance(rest[-1], dict) else {}
        record = op_of_step(op)
        names = [each.name for each in record.inputs]
        if record.numbered and len(rest) > len(names):
            names = [f"{record.numbered.name}.{number}" for number in range(len(rest))]
        given = dict(zip(names[: len(rest)], rest, strict=True))
        listed.append({"name": name, "op": op, "inputs": given, "params": params})
    outputs = {"out": outputs} if isinstance(outputs, str) else outputs
    return Program(json.dumps({"inputs": inputs.split(), "steps": listed, "outputs": outputs}))


def attention(also=None, nodes=None):
    """The graph attention layer. An output of `messages` in `also` keeps it from being fused."""
    return graph(
        "scores h source target",
        {"out": "pooled", **(also or {})},
        weight=("segment_softmax", "scores", "target"),
        sent=("gather", "h", "source"),
        messages=("multiply", "weight", "sent"),
        pooled=("segment_reduce", "messages", "target", {"num_segments": nodes}),
    )


def attention_inputs(nodes=50, edges=400, heads=3, depth=5, dtype="float64"):
    rng = np.random.default_rng(0)
    return {
        "scores": rng.standard_normal((edges, heads, 1)).astype(dtype),
        "h": rng.standard_normal((nodes, heads, depth)).astype(dtype),
        "source": rng.integers(-nodes, nodes, edges),
        "target": np.append((nodes * rng.random(edges - 1) ** 3).astype(np.int64), nodes - 1),
        "grad_out": rng.standard_normal((nodes, heads, depth)).astype(dtype),
    }
