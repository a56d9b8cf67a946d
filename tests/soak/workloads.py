"""Random calls, and their results by plain NumPy in float64."""

from typing import NamedTuple

import numpy as np

SEGMENTS = 16
_LARGEST = 1 << 19


class Work(NamedTuple):
    op: str
    params: dict
    inputs: dict
    expected: dict


def some_size(rng, largest=_LARGEST):
    """Spread evenly over the orders of magnitude."""
    return int(largest ** rng.random())


def floats(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def _matrix(rng, size):
    columns = min(int(rng.choice([1, 7, 64])), size)
    return floats(rng, size // columns, columns)


def _summed(values, ids, count):
    columns = [np.bincount(ids, column, count) for column in values.T]
    return np.stack(columns, axis=1)


def softmax(rng, size):
    x = _matrix(rng, size)
    grad, exp = floats(rng, *x.shape), np.exp(x.astype(float))
    out = exp / exp.sum(-1, keepdims=True)
    grad_x = out * (grad - (out * grad).sum(-1, keepdims=True))
    return Work("softmax", {}, {"x": x, "grad_out": grad}, {"out": out, "grad_x": grad_x})


def take(rng, size):
    x = _matrix(rng, size)
    index, grad = rng.integers(len(x), size=len(x)), floats(rng, *x.shape)
    expected = {"out": x[index], "grad_x": _summed(grad, index, len(x))}
    return Work("take", {}, {"x": x, "index": index, "grad_out": grad}, expected)


def segment_sum(rng, size):
    x = _matrix(rng, size)
    ids, grad = rng.integers(SEGMENTS, size=len(x)), floats(rng, SEGMENTS, x.shape[1])
    inputs = {"x": x, "segment_ids": ids, "grad_out": grad}
    expected = {"out": _summed(x, ids, SEGMENTS), "grad_x": grad[ids]}
    return Work("segment_reduce", {"num_segments": SEGMENTS}, inputs, expected)


def scatter_max(rng, size):
    x, src, index = floats(rng, size), floats(rng, size), rng.integers(size, size=size)
    np.maximum.at(out := x.copy(), index, src)
    return Work("scatter", {"reduce": "max"}, {"x": x, "index": index, "src": src}, {"out": out})


def tensordot(rng, size):
    a = _matrix(rng, size)
    b = floats(rng, a.shape[1], 3)
    return Work("tensordot", {"axes": 1}, {"a": a, "b": b}, {"out": a.astype(float) @ b})


# Those that promise the same bits every time, and all.
REPEATABLE = (softmax, take, segment_sum, scatter_max)
KINDS = (*REPEATABLE, tensordot)


def batch_of(works):
    def prefixed(field):
        items = enumerate(getattr(work, field) for work in works)
        return {f"{n}/{name}": each for n, tensors in items for name, each in tensors.items()}

    return works[0]._replace(inputs=prefixed("inputs"), expected=prefixed("expected"))


def program(scale):
    steps = [
        {"name": "sent", "op": "take", "inputs": {"x": "h", "index": "source"}},
        {"name": "scaled", "op": "multiply", "inputs": {"a": "sent", "b": scale}},
        {
            "name": "pooled",
            "op": "segment_reduce",
            "inputs": {"x": "scaled", "segment_ids": "target"},
            "params": {"num_segments": "$nodes"},
        },
    ]
    return {"inputs": ["h", "source", "target"], "steps": steps, "outputs": {"out": "pooled"}}


def program_call(rng, size):
    """With the results for a scale of 1."""
    h = _matrix(rng, size)
    source, target = rng.integers(len(h), size=(2, 2 * len(h)))
    grad = floats(rng, *h.shape)
    inputs = {"h": h, "source": source, "target": target, "grad_out": grad}
    out, grad_h = _summed(h[source], target, len(h)), _summed(grad[target], source, len(h))
    return Work("program", {"nodes": len(h)}, inputs, {"out": out, "grad_h": grad_h})


def agree(found, expected):
    return found.keys() == expected.keys() and all(
        (found[name].shape, found[name].dtype) == (right.shape, np.float32)
        and np.abs(found[name] - right).max() <= 1e-4 * max(np.abs(right).max(), 0.1)
        for name, right in expected.items()
    )
