"""Runs ops in process, in memory that exposes stray accesses and unwritten results."""

import ctypes
import mmap

import numpy as np
import pytest

from app.engine import Call, execute, plan
from app.errors import Code, Problem
from app.kernels import Resources, open_backend
from app.kernels.memos import Memos
from app.memory import Memory
from app.tensors import TensorSpec, is_float, name_of

_LIBC = ctypes.CDLL(None)
_NO_ACCESS = 0

# One rounding of the result, and a little more.
RELATIVE_TOLERANCE = {"float16": 1e-3, "bfloat16": 8e-3, "float32": 1e-6, "float64": 1e-13}


def fenced(shape, dtype):
    """An array of junk that ends where an inaccessible page begins."""
    nbytes = int(np.prod(shape)) * dtype.itemsize
    room = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    block = np.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), np.uint8)
    block[:room] = 0x7B
    fence = ctypes.c_void_p(block.ctypes.data + room)
    assert _LIBC.mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), _NO_ACCESS) == 0
    return np.ndarray(shape, dtype, block, room - nbytes)


class FencedMemory(Memory):
    def empty(self, shape, dtype, field=None):
        self.charge(shape, dtype, field)
        return fenced(shape, dtype)


def run(op, tensors, device="cpu", threads=2, outputs=None, **params):
    memory = FencedMemory(4 << 30)
    given = {name: np.asarray(value) for name, value in tensors.items()}
    inputs = {name: fenced(array.shape, array.dtype) for name, array in given.items()}
    for name, array in inputs.items():
        array[...] = given[name]
    if not isinstance(op, str):
        params = op.bind("the program", {name: str(value) for name, value in params.items()})
    planned = plan(Call(op, params, outputs), {n: TensorSpec.of(a) for n, a in inputs.items()})
    results = execute(
        planned,
        inputs,
        open_backend(device, Resources(memory, threads, memos=Memos(1 << 30))),
        lambda name, spec: memory.empty(spec.shape, spec.dtype, name),
    )
    for name, array in inputs.items():
        assert array.tobytes() == given[name].tobytes(), f"{name} was changed"
    return results


def assert_close(found, expected, name="", scale=0.0):
    """Relative tolerance alone, unless `scale` gives the size of terms that cancel in a sum."""
    expected = np.asarray(expected)
    assert found.shape == expected.shape, name
    if not is_float(found.dtype):
        np.testing.assert_array_equal(found, expected, err_msg=name)
        return
    tolerance = RELATIVE_TOLERANCE[name_of(found.dtype)]
    np.testing.assert_allclose(
        found.astype(np.float64),
        expected.astype(np.float64),
        rtol=tolerance,
        atol=tolerance * scale,
        err_msg=name,
    )


def assert_results(results, expected):
    for name, value in expected.items():
        if isinstance(value, np.ndarray | np.generic):
            assert results[name].dtype == value.dtype, name
        assert_close(results[name], value, name)


def check_case(case, device):
    op, params, body, expected = case
    if isinstance(expected, Code):
        with pytest.raises(Problem) as refusal:
            run(op, body, device, **params)
        assert refusal.value.code == expected
    else:
        assert_results(run(op, body, device, **params), expected)
