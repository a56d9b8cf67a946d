"""Stands in for the little of CuPy that gradwire uses, for tests on machines with no GPU."""

import ctypes
import math
from types import SimpleNamespace

import numpy as np

from . import cuda

EMULATED = True


class ndarray:
    def __init__(self, shape, dtype=float, memptr=None, order="C"):
        size = math.prod(shape) * np.dtype(dtype).itemsize
        self.data = memptr or cuda.alloc(size)
        memory = (ctypes.c_char * size).from_address(self.data.ptr)
        self.host = np.ndarray(shape, dtype, memory, order=order)


def _later(function, result, *operands):
    target, sources = result.host, [operand.host for operand in operands]
    cuda.Stream.null.enqueue(lambda: np.copyto(target, function(*sources)))
    return result


def argsort(a):
    return _later(lambda keys: keys.argsort(kind="stable"), ndarray(a.host.shape, np.int64), a)


def cumsum(a):
    return _later(np.cumsum, ndarray(a.host.shape, np.int64), a)


def dot(a, b, out=None):
    assert out.host.flags.c_contiguous and a.host.dtype == b.host.dtype == out.host.dtype
    return _later(np.dot, out, a, b)


def get_default_memory_pool():
    return SimpleNamespace(free_all_blocks=lambda: cuda.state.log.append("free_all_blocks"))
