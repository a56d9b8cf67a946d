"""Gathers and scatters."""

import numpy as np

from tests.support.sampling import (
    largest,
    sampler,
)


def sums_scale(sample, name, expected):
    if name == "grad_src" and sample.params["broadcast"]:
        return largest(expected)
    # The reference sums in a type with only 11 bits more than float64.
    sums = sample.params.get("reduce", "sum") in ("sum", "mean")
    return largest(expected) if sums and expected.dtype == np.float64 else 0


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


@sampler("gather", scale=sums_scale)
def gather(draw, op):
    x, index, params, _, _ = _indexing(draw)
    if draw.pick(True, False, False):
        params["ignore_index"] = draw.pick(0, -(10**7))
        index = np.where(
            draw.rng.random(index.shape) < 0.3, params["ignore_index"], index.astype(int)
        )
    return {"x": x, "index": index}, params


@sampler("take", scale=sums_scale)
def take(draw, op):
    x = draw.values(draw.shape())
    axis = draw.axis(x.ndim)
    count = draw.reach(x.shape[axis])
    shape = draw.pick((count,), (count // 2, 2), ()) if count else (0,)
    return {"x": x, "index": draw.ids(shape, x.shape[axis], wrap=True)}, {"axis": axis}


@sampler("scatter", scale=sums_scale)
def scatter(draw, op):
    x, index, params, style, shape = _indexing(draw)
    if style == "broadcast":
        shape = tuple(draw.pick(1, size) for size in shape)[draw.pick(0, 1) :]
    elif style == "smaller":
        shape = tuple(size + draw.pick(0, 1) for size in shape)
    params["reduce"] = draw.pick("assign", "sum", "mean", "prod", "max", "min")
    params["include_self"] = draw.pick(True, False)
    return {"x": x, "index": index, "src": draw.values(shape)}, params
