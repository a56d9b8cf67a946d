"""Seeded random calls for every op, from tiny ones to those that kernels split and stream."""

from typing import NamedTuple

import numpy as np

from app.tensors import dtype_named, is_float
from tests.support.compute import run


class Sample(NamedTuple):
    op: str
    tensors: dict
    params: dict

    def run(self, device="cpu", **options):
        return run(self.op, self.tensors, device, **options, **self.params)

    def replacing(self, **tensors):
        return self._replace(tensors=self.tensors | tensors)


class Draw:
    """`wild` adds ties, zeros, infinities and NaN. `large` makes one axis long."""

    def __init__(self, seed, dtype="float64", wild=False, large=False):
        self.rng = np.random.default_rng(seed)
        self.dtype = dtype_named(dtype)
        self.wild = wild
        self.large = large

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def shape(self, ranks=(1, 2, 3, 4)):
        rank = self.pick(*ranks)
        sizes = (1, 2, 3, 5, 8, 9, 17, 32, 67) if self.wild or self.large else (1, 2, 3, 4)
        shape = [self.pick(*sizes[: 12 - 2 * rank]) for _ in range(rank)]
        if self.wild and rank and self.rng.random() < 0.05:
            shape[self.rng.integers(rank)] = 0
        elif self.large and rank:
            axis = self.rng.integers(rank)
            shape[axis] = 1
            shape[axis] = self.pick(150_000, 300_032, 1_100_000) // int(np.prod(shape))
        return tuple(shape)

    def axis(self, rank):
        return int(self.rng.integers(-max(rank, 1), max(rank, 1)))

    def values(self, shape):
        if not is_float(self.dtype):
            limits = np.iinfo(self.dtype)
            low, high = self.pick((limits.min, limits.max), (0, 3))
            return self.rng.integers(low, high, shape, self.dtype, endpoint=True)
        values = np.asarray(self.rng.standard_normal(shape) * self.pick(1, 3))
        if self.wild:
            values = self.pick(values, np.asarray(values.round()))
            for special in (-np.inf, np.inf, np.nan):
                share = self.pick(0, 0, 0, 0.02, 0.9 if special < 0 else 0)
                values[self.rng.random(shape) < share] = special
        return values.astype(self.dtype)

    def ids(self, count, size, wrap=False):
        """Below `size`: uniform, skewed or all alike, sorted or not, in any integer type."""
        ids = (size * self.rng.random(count) ** self.pick(1, 3, 50)).astype(np.int64)
        if ids.ndim and self.pick(True, False):
            ids.sort()
        if wrap and self.pick(True, False):
            return np.asarray(ids - size * self.rng.integers(0, 2, ids.shape))
        narrow = np.int32 if size < 2**31 else np.int64
        return np.asarray(ids, self.pick(np.int64, np.int64, narrow, np.min_scalar_type(size)))

    def reach(self, size):
        return int(self.rng.integers(1, 2 * size + 2)) if size else 0


def _softmax_params(draw):
    return {"masked": draw.pick("nan", "zero")}


def softmax(draw):
    x = draw.values(draw.shape((0, 1, 2, 2, 3, 3, 4)))
    params = {"axis": draw.axis(x.ndim), **_softmax_params(draw)}
    return Sample(draw.pick("softmax", "log_softmax"), {"x": x}, params)


def segment_softmax(draw):
    x = draw.values(draw.shape((1, 2, 3)))
    ids = draw.ids(len(x), draw.pick(2, len(x) // 4 + 1))
    ids = draw.pick(ids, ids.astype(np.int64) * 0x1E3779B97F4A7C15)
    return Sample("segment_softmax", {"x": x, "segment_ids": ids}, _softmax_params(draw))


def sparse_softmax(draw):
    values = draw.values(draw.shape((1, 1, 2, 3)))
    sizes = [draw.pick(3, len(values) + 1, 2**40) for _ in range(draw.pick(1, 2, 2, 3))]
    indices = np.stack([draw.ids(len(values), size).astype(np.int64) for size in sizes])
    if draw.pick(True, False):
        indices = np.unique(indices, axis=1)
        values = values[: indices.shape[1]]
    shape = np.array([*sizes, *values.shape[1:]])
    return Sample(
        draw.pick("sparse_softmax", "sparse_log_softmax"),
        {"indices": indices, "values": values, "shape": shape},
        {"axis": draw.axis(len(shape)), **_softmax_params(draw)},
    )


def backward(draw):
    forward = draw.pick(softmax, sparse_softmax)(draw)
    saved = forward.run("numpy")
    tensors = {"out": saved["out"], "grad_out": draw.rng.standard_normal(saved["out"].shape)}
    if "out_indices" in saved:
        tensors |= {"indices": saved["out_indices"], "shape": forward.tensors["shape"]}
    return Sample(f"{forward.op}_backward", tensors, forward.params)


def _indexing(draw):
    """x, index, the parameters, and the shape of what the index reaches."""
    x = draw.values(draw.shape())
    axis = draw.axis(x.ndim)
    style = draw.pick("slices", "elements", "smaller", "broadcast")
    shape, picked = list(x.shape), list(x.shape)
    for other, size in enumerate(x.shape):
        if style == "smaller":
            shape[other] = picked[other] = draw.pick(size, (size + 1) // 2)
        elif style == "broadcast" and size == 1:
            shape[other] = picked[other] = draw.pick(1, 2)
        elif style == "broadcast":
            shape[other] = draw.pick(1, size)
    shape[axis] = picked[axis] = draw.reach(x.shape[axis])
    index = draw.ids(shape[axis] if style == "slices" else shape, x.shape[axis], wrap=True)
    return x, index, {"axis": axis, "broadcast": style == "broadcast"}, style, tuple(picked)


def gather(draw):
    x, index, params, _, _ = _indexing(draw)
    if draw.pick(True, False, False):
        params["ignore_index"] = draw.pick(0, -(10**7))
        index = np.where(
            draw.rng.random(index.shape) < 0.3, params["ignore_index"], index.astype(int)
        )
    return Sample("gather", {"x": x, "index": index}, params)


def take(draw):
    x = draw.values(draw.shape())
    axis = draw.axis(x.ndim)
    count = draw.reach(x.shape[axis])
    shape = draw.pick((count,), (count // 2, 2), ()) if count else (0,)
    return Sample(
        "take", {"x": x, "index": draw.ids(shape, x.shape[axis], wrap=True)}, {"axis": axis}
    )


def scatter(draw):
    x, index, params, style, shape = _indexing(draw)
    if style == "broadcast":
        shape = tuple(draw.pick(1, size) for size in shape)[draw.pick(0, 1) :]
    elif style == "smaller":
        shape = tuple(size + draw.pick(0, 1) for size in shape)
    params["reduce"] = draw.pick("assign", "sum", "mean", "prod", "max", "min")
    params["include_self"] = draw.pick(True, False)
    return Sample("scatter", {"x": x, "index": index, "src": draw.values(shape)}, params)


def segment_reduce(draw):
    x = draw.values(draw.shape((1, 2, 3)))
    count = draw.pick(2, len(x) // 4 + 1, 2 * len(x) + 1)
    params = {"reduce": draw.pick("sum", "mean", "max", "min"), "ties": draw.pick("split", "all")}
    params |= draw.pick({}, {"num_segments": count}, {"compact": True})
    return Sample("segment_reduce", {"x": x, "segment_ids": draw.ids(len(x), count)}, params)


def tensordot(draw):
    a = draw.values(draw.shape((0, 1, 2, 3, 4)))
    axes_a = [int(axis) for axis in draw.rng.permutation(a.ndim)[: draw.rng.integers(a.ndim + 1)]]
    sizes = [a.shape[axis] for axis in axes_a] + [
        draw.pick(1, 3, 4) for _ in range(draw.pick(0, 1, 2))
    ]
    order = draw.rng.permutation(len(sizes)).tolist()
    b = draw.values(tuple(sizes[place] for place in order))
    axes_b = [order.index(place) - draw.pick(0, b.ndim) for place in range(len(axes_a))]
    return Sample("tensordot", {"a": a, "b": b}, {"axes_a": tuple(axes_a), "axes_b": tuple(axes_b)})


def _stretchable(draw, shape):
    """A shape that broadcasts to this one."""
    sizes = tuple(draw.pick(1, size, size) for size in shape)
    return draw.pick(shape, sizes, sizes, sizes[1:], ())


def arithmetic(draw):
    floats, shape = is_float(draw.dtype), draw.shape((0, 1, 2, 3, 4, 5))
    op = draw.pick("add", "multiply", "where", "divide" if floats else "add")
    tensors = {name: draw.values(_stretchable(draw, shape)) for name in "ab"}
    if op == "divide" and not draw.wild:
        tensors["b"] = np.where(abs(tensors["b"]) < 0.1, 1, tensors["b"]).astype(draw.dtype)
    if op == "where":
        condition = 256 * draw.rng.integers(0, 2, _stretchable(draw, shape))
        tensors["condition"] = np.asarray(condition, draw.pick(bool, np.int64))
    params = {"alpha": draw.pick(1, -1, 0.3 if floats else 300)} if op == "add" else {}
    return Sample(op, tensors, params)


def activation(draw):
    x = draw.values(draw.shape((0, 1, 2, 3)))
    if not is_float(draw.dtype):
        return Sample("relu", {"x": x}, {})
    op = draw.pick("relu", "leaky_relu", "elu", "tanh", "sigmoid", "exp", "log", "sqrt", "dropout")
    if op in ("log", "sqrt") and not draw.wild:
        x = np.asarray(abs(x) + 0.1, draw.dtype)
    params = {
        "leaky_relu": {"slope": draw.pick(0.01, -2)},
        "dropout": {"p": draw.pick(0, 0.1, 0.5, 1), "seed": draw.pick(0, -1, 2**62)},
    }
    return Sample(op, {"x": x}, params.get(op, {}))


def total(draw):
    x = draw.values(draw.shape((0, 1, 2, 3, 4)))
    axes = tuple(draw.rng.permutation(x.ndim)[: draw.rng.integers(x.ndim + 1)].tolist())
    axes = draw.pick(None, axes, axes, tuple(axis - x.ndim for axis in axes))
    params = {"axes": axes, "keepdims": draw.pick(True, False)}
    return Sample(draw.pick("sum", "mean"), {"x": x}, params)


def layout(draw):
    x = draw.values(draw.shape())
    op, order = draw.pick("reshape", "transpose", "concat"), draw.rng.permutation(x.ndim).tolist()
    if op == "transpose":
        return Sample(op, {"x": x}, {"axes": draw.pick(None, tuple(order))})
    shape = list(x.shape)
    if op == "reshape":
        shape[order[0]] = -1 if x.size else shape[order[0]]
        return Sample(op, {"x": x}, {"shape": tuple(shape[axis] for axis in order)})
    shape[order[0]] = draw.pick(0, 1, 3)
    axis = order[0] - draw.pick(0, x.ndim)
    return Sample(op, {"a": x, "b": draw.values(tuple(shape))}, {"axis": axis})


JOINING = (arithmetic, activation, total, layout)
DIFFERENTIABLE = (
    softmax, segment_softmax, sparse_softmax, gather, take, scatter, segment_reduce, tensordot,
    *JOINING,
)  # fmt: skip
ON_INTEGERS = (gather, take, scatter, segment_reduce, *JOINING)


def with_gradient(draw, family):
    sample = family(draw)
    if family is backward or not is_float(draw.dtype):
        return sample
    shape = sample.run(outputs=("out",))["out"].shape
    return sample.replacing(grad_out=np.asarray(draw.rng.standard_normal(shape)).astype(draw.dtype))
