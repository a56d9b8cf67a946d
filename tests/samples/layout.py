"""Ops that move or convert values."""

import numpy as np

from tests.samples.totals import totals_scale
from tests.support.sampling import sampler


@sampler("transpose")
def transpose(draw, op):
    x = draw.values(draw.shape())
    return {"x": x}, {"axes": draw.pick(None, tuple(draw.rng.permutation(x.ndim).tolist()))}


@sampler("reshape")
def reshape(draw, op):
    x = draw.values(draw.shape())
    shape = draw.rng.permutation(x.shape).tolist()
    if x.size:
        shape[draw.axis(x.ndim)] = -1
    return {"x": x}, {"shape": tuple(shape)}


@sampler("concat")
def concat(draw, op):
    a = draw.values(draw.shape())
    axis, shape = draw.axis(a.ndim), list(a.shape)
    shape[axis] = draw.pick(0, 1, 3)
    b = draw.values(tuple(shape))
    return draw.pick({"a": a, "b": b}, {"x.0": a, "x.1": b, "x.2": a.copy()}), {"axis": axis}


@sampler("stack")
def stack(draw, op):
    shape = draw.shape((0, 1, 2, 3))
    parts = {f"x.{number}": draw.values(shape) for number in range(draw.pick(1, 2, 3))}
    return parts, {"axis": draw.axis(len(shape) + 1)}


@sampler("slice")
def slice_(draw, op):
    x = draw.values(draw.shape())
    start, stop = (draw.pick(None, None, 0, 1, 2, -1, -3, 2**62, -(2**63)) for _ in range(2))
    step = draw.pick(1, 1, 2, -1, -3)
    return {"x": x}, {"axis": draw.axis(x.ndim), "start": start, "stop": stop, "step": step}


@sampler("broadcast_to", scale=totals_scale)
def broadcast_to(draw, op):
    shape = draw.shape((0, 1, 2, 3))
    return {"x": draw.values(draw.stretchable(shape))}, {"shape": shape}


@sampler("size")
def size(draw, op):
    x = draw.values(draw.shape())
    return {"x": x}, {"axis": draw.pick(None, draw.axis(x.ndim))}


@sampler("nonzero")
def nonzero(draw, op):
    x = draw.values(draw.shape())
    return {"x": np.where(draw.rng.random(x.shape) < 0.5, x, x.dtype.type(0))}, {}


@sampler("arange")
def arange(draw, op):
    start, stop = (draw.pick(0, 1, 7, 40, -5, 2.5) for _ in range(2))
    return {}, {"start": start, "stop": stop, "step": draw.pick(1, 1, 3, -2, 0.25)}


@sampler("full")
def full(draw, op):
    value, dtype = draw.pick((3, None), (0.1, None), (-7, "int8"), (0.1, "float16"), (True, None))
    return {}, {"shape": draw.shape((0, 1, 2)), "value": value, "dtype": dtype}


@sampler("cast")
def cast(draw, op):
    return {"x": draw.values(draw.shape())}, {"dtype": draw.pick("float64", "float32", "int32")}


@sampler("stop_gradient", smooth=False)
def stop_gradient(draw, op):
    return {"x": draw.values(draw.shape())}, {}
