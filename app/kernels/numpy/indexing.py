"""From indices to positions, and gather."""

import math

import numpy as np

from app.kernels.interface import OutOfRange
from app.memory import Memory
from app.tensors import INT64, Array, Shape


def wrapped(index: Array, size: int, padded: bool) -> Array:
    if ((index < -size) | (index >= size + padded)).any():
        raise OutOfRange
    return np.where(index < 0, index + size, index)


def locate(
    memory: Memory, index: Array, space: Shape, axis: int, shape: Shape, ignore: int | None
) -> Array:
    positions = memory.empty(shape, INT64)
    np.copyto(positions, index, casting="unsafe")
    np.add(positions, space[axis], out=positions, where=index < 0)
    positions *= math.prod(space[axis + 1 :])
    for other, size in enumerate(space):
        if other != axis and size > 1:
            coordinate = np.arange(shape[other]).reshape(-1, *[1] * (len(shape) - other - 1))
            positions += coordinate * math.prod(space[other + 1 :])
    if ignore is not None:
        np.copyto(positions, math.prod(space), where=index == ignore)
    return positions


def gather(x: Array, index: Array, out: Array, padded: bool) -> None:
    outer, size, inner = x.shape
    index = wrapped(index, size, padded)
    if padded:
        x = np.concatenate([x, np.zeros((outer, 1, inner), x.dtype)], axis=1)
    out[...] = np.take_along_axis(x, index, axis=1)
