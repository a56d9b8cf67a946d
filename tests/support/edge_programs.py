"""Seeded random message-passing programs, which are no known layer."""

import numpy as np

from app.tensors import dtype_named
from tests.support.graphs import graph


def edge_program(seed, dtype="float64", nodes=9, edges=70):
    """Gives the program and its inputs. Each step makes (edges, heads, depth) from earlier ones."""
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    heads, depth = pick((1, 1), (1, 3), (2, 8), (3, 7), (4, 16))
    width, steps = heads * depth, {}

    def add(*step):
        steps[name := f"s{len(steps)}"] = step
        return name

    def pooled(x, *reducers, index="t"):
        params = {"reduce": pick(*reducers), "num_segments": pick(nodes, None)}
        return add("segment_reduce", x, index, params)

    def dot(a, b):
        return add("sum", add("multiply", a, b), {"axes": (2,), "keepdims": True})

    def through_a_matrix(a, b):
        both = add("reshape", add("concat", a, b, {"axis": pick(1, 2)}), {"shape": (-1, 2 * width)})
        return add("reshape", add("matmul", both, "W"), {"shape": (-1, heads, depth)})

    def transposed(a, b):
        turned = add("transpose", a, {"axes": (0, 2, 1)})
        return add("add", add("reshape", turned, {"shape": (-1, heads, depth)}), b)

    kinds = [
        lambda a, b: add("add", a, b, {"alpha": pick(1, -1, 0.3)}),
        lambda a, b: add("multiply", a, pick(b, "A", "e", "number", 0.5)),
        lambda a, b: add(pick("tanh", "sigmoid", "elu"), a),
        lambda a, b: add("dropout", a, {"p": 0.25, "seed": seed}),
        lambda a, b: add("where", "mask", a, b),
        lambda a, b: add("multiply", dot(a, b), b),
        lambda a, b: add("multiply", add("segment_softmax", dot(a, "A"), "t"), b),
        lambda a, b: add("multiply", add("segment_softmax", a, "t"), b),
        lambda a, b: add("add", a, add("mean", b, {"axes": pick((1,), (1, 2)), "keepdims": True})),
        lambda a, b: add("add", a, add("take", pooled(b, "sum", "mean", "max"), pick("s", "t"))),
        lambda a, b: add("add", a, add("gather", "x", "padded", {"ignore_index": -1})),
        through_a_matrix,
        transposed,
    ]
    made = ["f", add("take", "x", "t"), add("take", "x", "wrapping")]
    for _ in range(rng.integers(1, 6)):
        made.append(pick(*kinds)(made[-1], pick(*made)))
    into_x = {"reduce": pick("sum", "mean", "max", "min"), "include_self": pick(True, False)}
    outputs = {
        "out": pooled(made[-1], "sum", "mean", "max", "min"),
        "other": pick(
            lambda: pooled(pick(*made), "sum", "max", index="s"),
            lambda: add("scatter", "x", "wrapping", made[-1], into_x),
            lambda: add(pick("sum", "mean"), made[-1], {"axes": pick((0,), (0, 2), None)}),
            lambda: made[-1],
        )(),
    }

    row = (heads, depth)
    shapes = {"x": (nodes, *row), "f": (edges, *row), "e": (edges, 1, 1), "A": row, "number": ()}
    tensors = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
    tensors["W"] = rng.standard_normal((2 * width, width)) / width**0.5
    tensors = {name: np.asarray(value, dtype_named(dtype)) for name, value in tensors.items()}
    # The last node is always reached, so that the data decides the same count. Some are not.
    targets = np.append((nodes * rng.random(edges - 1) ** pick(1, 9)).astype(int), nodes - 1)
    sources = np.append(rng.integers(2, nodes, edges - 1), nodes - 1)
    tensors |= {
        "t": pick(np.sort(targets), targets, targets.astype(np.uint8 if nodes < 256 else int)),
        "s": sources.astype(pick(np.int32, np.int64)),
        "wrapping": sources - nodes * rng.integers(0, 2, edges),
        "padded": rng.integers(-1, nodes, edges),
        "mask": rng.random((edges, pick(1, heads), 1)) < 0.7,
    }
    program = graph(" ".join(tensors), outputs, **steps)
    tensors |= {"grad_out": rng.standard_normal(shapes["x"]), "grad_other": np.float32(0.5)}
    return program, tensors


def with_tangents(tensors, seed=0):
    rng = np.random.default_rng(seed)
    return tensors | {
        f"tangent_{n}": rng.standard_normal(tensors[n].shape) for n in ("x", "A", "W")
    }
