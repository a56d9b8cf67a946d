"""Reductions along axes."""

import numpy as np

from tests.support.sampling import (
    of_the_result,
    of_the_terms,
    sampler,
)


def totals_scale(sample, name, expected):
    """A float64 sum has no wider type."""
    return of_the_terms(sample, name, expected) if expected.dtype == np.float64 else 0


@sampler("sum", "mean", "any", "all", scale=totals_scale)
def total(draw, op):
    x = draw.values(draw.shape((0, 1, 2, 3, 4)))
    axes = tuple(draw.rng.permutation(x.ndim)[: draw.rng.integers(x.ndim + 1)].tolist())
    axes = draw.pick(None, axes, axes, tuple(axis - x.ndim for axis in axes))
    params = {"axes": axes, "keepdims": draw.pick(True, False)}
    return {"x": x}, params


@sampler("max", "min", "argmax", "argmin")
def extreme(draw, op):
    while not (drawn := total(draw, op))[0]["x"].size:
        pass
    return drawn


@sampler("logsumexp", scale=of_the_result)
def logsumexp(draw, op):
    return total(draw, op)


def _distance_scale(sample, name, expected):
    """A gradient holds each value's distance from the mean, which may be far below the others."""
    return name != "out" and of_the_result(sample, name, expected)


@sampler("var", "std", scale=_distance_scale)
def spread(draw, op):
    width = draw.pick(2, 3, 17)
    x = draw.values((*draw.rows(width), width))
    axes = draw.pick(None, (-1,), (0, -1)[-x.ndim :])
    return {"x": x}, {
        "axes": axes,
        "correction": draw.pick(0, 1),
        "keepdims": draw.pick(True, False),
    }


@sampler("vector_norm")
def vector_norm(draw, op):
    tensors, params = total(draw, op)
    return tensors, params | {"ord": draw.pick(2, 2, 2, 1, np.inf)}


@sampler("cumsum", scale=totals_scale)
def cumsum(draw, op):
    x = draw.values(draw.shape((0, 1, 2, 3)))
    return {"x": x}, {"axis": draw.pick(None, draw.axis(x.ndim), draw.axis(x.ndim))}
