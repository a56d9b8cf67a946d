"""Finding equal keys."""

import numpy as np

from app.kernels.interface import Classes
from app.memory import Memory
from app.tensors import Array


def classify(keys: Array) -> Classes:
    """The classes of equal columns, numbered by first occurrence."""
    if len(keys) == 0:
        keys = np.zeros((1, keys.shape[1]), np.int64)
    _, first, inverse = np.unique(keys, axis=1, return_index=True, return_inverse=True)
    by_occurrence = np.argsort(first)
    return Classes(first[by_occurrence], np.argsort(by_occurrence)[inverse.ravel()])


def rank(memory: Memory, ids: Array) -> tuple[Classes, Array]:
    memory.require(3 * ids.nbytes + 40 * ids.size)
    _, first, inverse, counts = np.unique(
        ids, return_index=True, return_inverse=True, return_counts=True
    )
    return Classes(first, inverse), counts
