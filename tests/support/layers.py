"""Message-passing layers as programs, with inputs for them. They need only the engine."""

import numpy as np

from app.tensors import dtype_named
from tests.support.graphs import graph


def layers(heads=4, depth=16):
    """By name: the program, and the shape of each floating input. Capitals are weights."""
    width = heads * depth
    split, flat = {"shape": (-1, heads, depth)}, {"shape": (-1, width)}
    dot, square = {"axes": (2,), "keepdims": True}, (width, width)

    def by_target(messages, reduce="sum"):
        return ("segment_reduce", messages, "t", {"reduce": reduce, "num_segments": "$nodes"})

    def projected(name, weight):
        return {f"{name}0": ("matmul", "x", weight), name: ("reshape", f"{name}0", split)}

    def attending(scores, values):
        return {
            "alpha": ("segment_softmax", scores, "t"), "m": ("multiply", "alpha", values),
            "pooled": by_target("m"), "y": ("reshape", "pooled", flat),
        }  # fmt: skip

    def layer(shapes, **steps):
        return graph(f"x s t {' '.join(shapes)}", "y", **steps), {"x": ("nodes", width), **shapes}

    def sage(reduce):
        return layer(
            {"W": square, "V": square}, xs=("take", "x", "s"), pooled=by_target("xs", reduce),
            near=("matmul", "pooled", "W"), own=("matmul", "x", "V"), y=("add", "near", "own"),
        )  # fmt: skip

    leaky = {"slope": 0.2}
    return {
        "gcn": layer(
            {"W": square, "e": ("edges", 1)}, h=("matmul", "x", "W"), hs=("take", "h", "s"),
            m=("multiply", "hs", "e"), y=by_target("m"),
        ),
        "sage": sage("mean"),
        "sage-max": sage("max"),
        "gat": layer(
            {"W": square, "A": (heads, depth), "B": (heads, depth)}, **projected("h", "W"),
            ha=("multiply", "h", "A"), a=("sum", "ha", dot), hb=("multiply", "h", "B"),
            b=("sum", "hb", dot), a_s=("take", "a", "s"), b_t=("take", "b", "t"),
            z=("add", "a_s", "b_t"), scores=("leaky_relu", "z", leaky), hs=("take", "h", "s"),
            **attending("scores", "hs"),
        ),
        "gatv2": layer(
            {"W": square, "V": square, "A": (heads, depth)}, **projected("l", "W"),
            **projected("r", "V"), ls=("take", "l", "s"), rt=("take", "r", "t"),
            z=("add", "ls", "rt"), u=("leaky_relu", "z", leaky), ua=("multiply", "u", "A"),
            scores=("sum", "ua", dot), **attending("scores", "ls"),
        ),
        "transformer": layer(
            {"W": square, "V": square, "U": square}, **projected("q", "W"), **projected("k", "V"),
            **projected("v", "U"), qt=("take", "q", "t"), ks=("take", "k", "s"),
            qk=("multiply", "qt", "ks"), z=("sum", "qk", dot), scores=("divide", "z", depth**0.5),
            vs=("take", "v", "s"), **attending("scores", "vs"),
        ),
        "gine": layer(
            {"W": square, "f": ("edges", width)}, xs=("take", "x", "s"), z=("add", "xs", "f"),
            m=("relu", "z"), pooled=by_target("m"), h=("add", "x", "pooled"),
            y=("matmul", "h", "W"),
        ),
        "edgeconv": layer(
            {"W": (2 * width, width)}, xt=("take", "x", "t"), xs=("take", "x", "s"),
            d=("add", "xs", "xt", {"alpha": -1}), c=("concat", "xt", "d", {"axis": 1}),
            z=("matmul", "c", "W"), m=("relu", "z"), y=by_target("m", "max"),
        ),
    }  # fmt: skip


def layer_inputs(shapes, nodes, edges, dtype="float32", skew=3, seed=0):
    """The targets are sorted, and `floor(nodes * u ** skew)`. The sources are uniform."""
    rng, counts = np.random.default_rng(seed), {"nodes": nodes, "edges": edges}
    tensors = {}
    for name, shape in {**shapes, "grad_out": shapes["x"]}.items():
        values = rng.standard_normal([counts.get(size, size) for size in shape], np.float32)
        scale = 1 if shape[0] in counts else shape[0] ** -0.5
        tensors[name] = (values * scale).astype(dtype_named(dtype))
    targets = np.sort((nodes * rng.random(edges) ** skew).astype(np.int64))
    return tensors | {"s": rng.integers(0, nodes, edges), "t": targets}
