"""Element-wise ops of one tensor."""

import numpy as np

from tests.support.sampling import (
    of_all_tensors,
    sampler,
)


def _x(draw):
    return {"x": draw.values(draw.shape((0, 1, 2, 3)))}


@sampler("relu", "elu", "tanh", "sigmoid", "exp", "softplus", "erf", "sin", "cos", "expm1")
def unary(draw, op):
    return _x(draw), {}


@sampler("log", "sqrt", "log1p")
def of_positives(draw, op):
    x = _x(draw)["x"]
    return {"x": x if draw.wild else np.asarray(abs(x) + 0.1, draw.dtype)}, {}


def _slope_scale(sample, name, expected):
    """The two terms of the slope cancel where the function is least."""
    return name != "out" and of_all_tensors(sample, name, expected)


@sampler("gelu", "silu", scale=_slope_scale)
def gated(draw, op):
    return _x(draw), {"approximate": draw.pick("none", "tanh")} if op == "gelu" else {}


@sampler("leaky_relu")
def leaky_relu(draw, op):
    return _x(draw), {"slope": draw.pick(0.01, -2)}


@sampler("dropout")
def dropout(draw, op):
    return _x(draw), {"p": draw.pick(0, 0.1, 0.5, 1), "seed": draw.pick(0, -1, 2**62)}
