"""Pooling and softmax over segments."""

import numpy as np

from tests.samples.indexing import sums_scale
from tests.samples.softmax import softmax_params, softmax_scale
from tests.support.sampling import (
    sampler,
)


@sampler("segment_softmax", scale=softmax_scale, floats_only=True)
def segment_softmax(draw, op):
    x = draw.values(draw.shape((1, 2, 3)))
    ids = draw.ids(len(x), draw.pick(2, len(x) // 4 + 1))
    ids = draw.pick(ids, ids.astype(np.int64) * 0x1E3779B97F4A7C15)
    return {"x": x, "segment_ids": ids}, softmax_params(draw)


@sampler("segment_reduce", scale=sums_scale)
def segment_reduce(draw, op):
    x = draw.values(draw.shape((1, 2, 3)))
    count = draw.pick(2, len(x) // 4 + 1, 2 * len(x) + 1)
    params = {"reduce": draw.pick("sum", "mean", "max", "min"), "ties": draw.pick("split", "all")}
    params |= draw.pick({}, {"num_segments": count}, {"compact": True})
    return {"x": x, "segment_ids": draw.ids(len(x), count)}, params
