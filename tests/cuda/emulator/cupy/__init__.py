"""Stands in for the little of CuPy that gradwire uses, for tests on machines with no GPU."""

import ctypes
import math

import numpy as np

from . import cuda

EMULATED = True


class ndarray:
    def __init__(self, shape, dtype=float, memptr=None):
        size = math.prod(shape) * np.dtype(dtype).itemsize
        self.data = memptr or cuda.alloc(size)
        memory = (ctypes.c_char * size).from_address(self.data.ptr)
        self.host = np.ndarray(shape, dtype, memory)


def _later(function, result, *operands):
    cuda.state.log.append(function.__name__)
    target, sources = result.host, [operand.host for operand in operands]
    cuda.Stream.null.enqueue(lambda: np.copyto(target, function(*sources)))
    return result


def argsort(a):
    def sort(keys):
        return keys.argsort(kind="stable")

    return _later(sort, ndarray(a.host.shape, np.int64), a)


def cumsum(a):
    return _later(np.cumsum, ndarray(a.host.shape, np.int64), a)


_DEFAULT_POOL = cuda.state.default_pool = cuda.MemoryPool()


def get_default_memory_pool():
    return _DEFAULT_POOL
