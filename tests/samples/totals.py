"""Reductions along axes."""

import numpy as np

from tests.support.sampling import (
    of_the_terms,
    sampler,
)


def totals_scale(sample, name, expected):
    """A float64 sum has no wider type."""
    return of_the_terms(sample, name, expected) if expected.dtype == np.float64 else 0


@sampler("sum", "mean", scale=totals_scale)
def total(draw, op):
    x = draw.values(draw.shape((0, 1, 2, 3, 4)))
    axes = tuple(draw.rng.permutation(x.ndim)[: draw.rng.integers(x.ndim + 1)].tolist())
    axes = draw.pick(None, axes, axes, tuple(axis - x.ndim for axis in axes))
    params = {"axes": axes, "keepdims": draw.pick(True, False)}
    return {"x": x}, params
