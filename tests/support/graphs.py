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


def random_graph(seed):
    """Steps on 6 x 4 tensors, each reading any earlier ones. Gives it with its inputs."""
    rng = np.random.default_rng(seed)
    kinds = [
        lambda a, b: ("add", a, b, {"alpha": -0.5}),
        lambda a, b: ("multiply", a, b),
        lambda a, b: ("multiply", "row", a),
        lambda a, b: ("multiply", a, "number"),
        lambda a, b: ("add", 2, a),
        lambda a, b: ("tanh", a),
        lambda a, b: ("elu", a),
        lambda a, b: ("dropout", a, {"p": 0.3, "seed": seed}),
        lambda a, b: ("reshape", a, {"shape": (-1, 4)}),
        lambda a, b: ("softmax", a, {"axis": 0}),
        lambda a, b: ("log_softmax", a),
        lambda a, b: ("segment_softmax", a, "ids"),
        lambda a, b: ("gather", a, "index"),
        lambda a, b: ("segment_reduce", a, "ids"),
        lambda a, b: ("segment_reduce", a, "ids", {"reduce": "mean", "num_segments": 6}),
        lambda a, b: ("scatter", a, "index", b, {"reduce": "sum"}),
        lambda a, b: ("tensordot", a, "square", {"axes": 1}),
    ]
    names, steps = ["x", "y"], {}
    for number in range(rng.integers(1, 10)):
        operands = map(str, rng.choice(names[-4:], 2))
        steps[f"s{number}"] = kinds[rng.integers(len(kinds))](*operands)
        names.append(f"s{number}")
    outputs = {"out": names[-1], "other": str(rng.choice(names))}
    shapes = {"x": (6, 4), "y": (6, 4), "row": (4,), "number": (), "square": (4, 4)}
    tensors = {name: np.asarray(rng.standard_normal(shape)) for name, shape in shapes.items()}
    tensors |= {"ids": rng.permutation([0, 0, 2, 2, 3, 5]), "index": rng.integers(-6, 6, 6)}
    inputs = " ".join(tensors)
    tensors["grad_out"] = rng.standard_normal((6, 4))
    if seed % 3:
        tensors["grad_other"] = np.float32(2) if seed % 3 == 1 else rng.standard_normal((6, 4))
    return graph(inputs, outputs, **steps), tensors
