"""The segment ops, and products with a sparse matrix."""

import numpy as np

from app.tensors import is_float
from tests.samples.indexing import sums_scale
from tests.samples.softmax import softmax_params, softmax_scale
from tests.support.sampling import largest, of_the_terms, sampler


def segments(draw, rows, count):
    """The tensors and parameters that put rows into segments: ids, perhaps padded, or offsets."""
    ids = draw.ids(rows, count)
    style = draw.pick("ids", "ids", "padded", "offsets")
    if style == "offsets":
        offsets = np.searchsorted(np.sort(ids), np.arange(count + 1))
        return {"offsets": offsets.astype(draw.pick(np.int64, np.uint32))}, {}
    if style == "ids":
        return {"segment_ids": ids}, {}
    ignored = draw.pick(-1, 0, count)
    padding = draw.rng.random(rows) < 0.3
    return {"segment_ids": np.where(padding, ignored, ids.astype(np.int32))}, {
        "ignore_index": ignored
    }


def _pooling(draw, x):
    count = draw.pick(2, len(x) // 4 + 1, 2 * len(x) + 1)
    tensors, params = segments(draw, len(x), count)
    return {"x": x, **tensors}, params | draw.pick({}, {"num_segments": count}, {"compact": True})


@sampler("segment_softmax", "segment_log_softmax", scale=softmax_scale, floats_only=True)
def segment_softmax(draw, op):
    x = draw.values(draw.shape((1, 2, 3)))
    tensors, params = segments(draw, len(x), draw.pick(2, len(x) // 4 + 1))
    if "segment_ids" in tensors and not params:
        ids = tensors["segment_ids"]
        tensors["segment_ids"] = draw.pick(ids, ids.astype(np.int64) * 0x1E3779B97F4A7C15)
    return {"x": x, **tensors}, params | softmax_params(draw)


def _pooling_scale(sample, name, expected):
    if sample.params["reduce"] in ("logsumexp", "var", "std"):
        return largest(expected)
    return sums_scale(sample, name, expected)


@sampler("segment_reduce", scale=_pooling_scale)
def segment_reduce(draw, op):
    x = draw.values(draw.shape((1, 2, 3)))
    # The rounding of a long product grows with its length.
    reducers = ["sum", "mean", "max", "min", *["prod"] * (not draw.large)]
    reduce = draw.pick(*reducers, *["logsumexp", "var", "std"] * is_float(x.dtype))
    tensors, params = _pooling(draw, x)
    params |= {"reduce": reduce, "ties": draw.pick("split", "all", "first")}
    return tensors, params | ({"correction": draw.pick(0, 1)} if reduce == "var" else {})


@sampler("segment_argmax", "segment_argmin")
def segment_argmax(draw, op):
    return _pooling(draw, draw.values(draw.shape((1, 2, 3))))


@sampler("segment_topk")
def segment_topk(draw, op):
    tensors, params = _pooling(draw, draw.values(draw.shape((1,))))
    return tensors, params | {"k": draw.pick(1, 3, 9) if draw.large else draw.pick(0, 1, 3, 9, 40)}


@sampler("segment_matmul", scale=of_the_terms, wild=False)
def segment_matmul(draw, op):
    count, depth, width = draw.pick(1, 2, 7), draw.pick(1, 3, 7), draw.pick(1, 4, 13, 35)
    x = draw.values((draw.pick(5000, 20_000) if draw.large else draw.pick(1, 5, 30), depth))
    tensors, params = segments(draw, len(x), count)
    return {"x": x, "weight": draw.values((count, depth, width)), **tensors}, params


def _coordinates(draw, entries, shape):
    return np.stack([draw.ids(entries, size).astype(np.int64) for size in shape]).astype(
        draw.pick(np.int64, np.int32)
    )


@sampler("sparse_matmul", scale=of_the_terms, wild=False)
def sparse_matmul(draw, op):
    x = draw.values(draw.shape((1, 2, 2, 3)))
    shape, entries = (draw.pick(1, 4, len(x) + 3), len(x)), draw.reach(len(x))
    tensors = {"indices": _coordinates(draw, entries, shape), "shape": np.array(shape), "x": x}
    # In a large call, the rounding of some duplicates' sum would decide a near tie.
    reduce = draw.pick("sum", "mean", *["max", "min"] * (not draw.large))
    return tensors | {"values": draw.values((entries,))}, {"reduce": reduce}


@sampler("sampled_matmul", scale=of_the_terms, wild=False)
def sampled_matmul(draw, op):
    a = draw.values(draw.shape((2,)))
    b = draw.values((a.shape[1], draw.pick(1, 3, 5)))
    return {
        "indices": _coordinates(draw, draw.reach(len(a)), (len(a), b.shape[1])),
        "a": a,
        "b": b,
    }, {}
