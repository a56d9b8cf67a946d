"""Message passing, with a row for every edge."""

import numpy as np

from app.kernels.interface import Edges
from app.tensors import Array


def pool(x: Array, edges: Edges, weight: Array, out: Array) -> None:
    totals = np.zeros(out.shape, np.longdouble)
    np.add.at(totals, edges.targets, _wide(x)[edges.sources] * _wide(weight)[:, :, None])
    out[...] = totals.astype(np.float64)


def products(x: Array, edges: Edges, y: Array, out: Array) -> None:
    out[...] = (_wide(x)[edges.sources] * _wide(y)[edges.targets]).sum(axis=2).astype(np.float64)


def _wide(array: Array) -> Array:
    return array.astype(np.longdouble)
