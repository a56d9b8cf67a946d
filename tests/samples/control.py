"""Checks, saved values and random numbers."""

import numpy as np

from tests.support.sampling import sampler


@sampler("check")
def check(draw, op):
    return {"x": draw.values(draw.shape()), "condition": np.ones(draw.pick((), (3,)), bool)}, {}


@sampler("saved", smooth=False)
def saved(draw, op):
    shape = draw.shape()
    return {"x": draw.values(shape), "value": draw.values(shape)}, {}


@sampler("uniform")
def uniform(draw, op):
    dtype = draw.pick("float16", "float32", "float64")
    return {}, {"shape": draw.shape((0, 1, 2)), "seed": draw.pick(0, 7, -1), "dtype": dtype}
