"""Softmax over groups of rows. Dense, sparse and segment softmax are all this."""

import numpy as np

from app.kernels.interface import Softmax
from app.tensors import FLOAT64, Array


def normalise(job: Softmax, group: Array) -> None:
    """Normalise (n, width) arrays over the rows that have the same number in `group`."""
    wide = np.longdouble if job.x.dtype == FLOAT64 else np.float64

    def over_group(combine: np.ufunc, start: float, values: Array) -> Array:
        """For each row, the reduction of its whole group."""
        reduced = np.full((group.max() + 1, values.shape[1]), start, wide)
        combine.at(reduced, group, values.astype(wide))
        return reduced[group]

    x: Array = job.x.astype(wide)
    blanked = job.zero_masked & (over_group(np.add, 0, x != -np.inf) == 0)

    if job.saved:
        probability, logarithm = np.exp(x) if job.log else x, x
    else:
        shifted = x - over_group(np.maximum, -np.inf, x)
        at_top = shifted == 0
        # The sum without one term of exactly 1, which would swallow the small ones.
        rest = over_group(np.add, 0, np.where(at_top, 0, np.exp(shifted)))
        rest += over_group(np.add, 0, at_top) - 1
        probability = np.where(blanked, 0, np.exp(shifted) / (1 + rest))
        logarithm = np.where(blanked, -np.inf, shifted - np.log1p(rest))
        if job.out is not None:
            job.out[...] = logarithm if job.log else probability

    if job.grad_x is None or job.grad_out is None:
        return
    grad = job.grad_out.astype(wide)

    def weighted(values: Array) -> Array:
        """Times the probability, where 0 wins even over an infinite or NaN value."""
        return np.where(probability == 0, 0, probability * values)

    if job.log:
        total = over_group(np.add, 0, grad)
        # Near a probability of 1, its distance from 1 has digits that it has not.
        dominant = (grad - total) - total * np.expm1(logarithm)
        near_one = (probability > 0.5) & np.isfinite(total)
        job.grad_x[...] = np.where(blanked, 0, np.where(near_one, dominant, grad - weighted(total)))
    else:
        mean = over_group(np.add, 0, weighted(grad))
        if not job.saved:
            # Rounding leaves the sum a hair from 1. Dividing makes the gradient of a sum exactly 0.
            mean /= over_group(np.add, 0, probability)
        job.grad_x[...] = weighted(grad - mean)
