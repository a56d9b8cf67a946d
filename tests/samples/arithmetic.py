"""Element-wise ops of two tensors."""

import numpy as np

from app.tensors import is_float
from tests.support.sampling import (
    of_all_tensors,
    of_the_terms,
    sampler,
)


def operands(draw):
    shape = draw.shape((0, 1, 2, 3, 4, 5))
    return {name: draw.values(draw.stretchable(shape)) for name in "ab"}


def broadcast_scale(sample, name, expected):
    """A float64 sum has no wider type, and a broadcast's gradient sums rounded terms."""
    summed = name != "out" and expected.size < sample.tensors["grad_out"].size
    if not (summed or (expected.dtype == np.float64 and sample.op == "add")):
        return 0
    params = {n: abs(value) if n == "alpha" else value for n, value in sample.params.items()}
    return of_the_terms(sample._replace(params=params), name, expected)


@sampler("add", scale=broadcast_scale)
def add(draw, op):
    return operands(draw), {"alpha": draw.pick(1, -1, 0.3 if is_float(draw.dtype) else 300)}


@sampler("subtract", "multiply", "maximum", "minimum", scale=broadcast_scale)
def binary(draw, op):
    return operands(draw), {}


@sampler("divide", scale=broadcast_scale, floats_only=True)
def divide(draw, op):
    tensors = operands(draw)
    if not draw.wild:
        tensors["b"] = np.where(abs(tensors["b"]) < 0.1, 1, tensors["b"]).astype(draw.dtype)
    return tensors, {}


def _power_scale(sample, name, expected):
    return broadcast_scale(sample, name, expected) and of_all_tensors(sample, name, expected)


@sampler("pow", scale=_power_scale)
def power(draw, op):
    tensors = operands(draw)
    if not is_float(draw.dtype):
        tensors["b"] = np.asarray(tensors["b"] & 63)
    elif not draw.wild:
        tensors["a"] = np.asarray(abs(tensors["a"]) + 0.3, draw.dtype)
    return tensors, {}


@sampler("where", scale=broadcast_scale)
def where(draw, op):
    tensors = operands(draw)
    shape = np.broadcast_shapes(tensors["a"].shape, tensors["b"].shape)
    condition = 256 * draw.rng.integers(0, 2, draw.stretchable(shape))
    return tensors | {"condition": np.asarray(condition, draw.pick(bool, np.int64))}, {}


@sampler("floor_divide", "remainder", scale=broadcast_scale)
def floored(draw, op):
    tensors = operands(draw)
    if not (draw.wild and is_float(draw.dtype)):
        small = (tensors["b"] > -0.1) & (tensors["b"] < 0.1)
        tensors["b"] = np.where(small, draw.dtype.type(1), tensors["b"])
    return tensors, {}


@sampler("negative", "abs", "sign", "floor", "logical_not", "isnan", "isfinite")
def of_one(draw, op):
    return {"x": draw.values(draw.shape((0, 1, 2)))}, {}


@sampler("clip")
def clip(draw, op):
    bounds = draw.pick({"min": 0}, {"max": 1}, {"min": -1, "max": 2}, {"min": 2, "max": 1})
    return {"x": draw.values(draw.shape((0, 1, 2)))}, bounds


@sampler(
    "equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "logical_and",
    "logical_or",
)  # fmt: skip
def comparison(draw, op):
    shape = draw.shape((0, 1, 2))
    return {"a": draw.values(shape), "b": draw.values(draw.pick(shape, ()))}, {}
