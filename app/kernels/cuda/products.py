"""Matrix products, and stacks of them, in one call of cuBLAS."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from app.errors import Code, Problem
from app.kernels.cuda.copying import copy
from app.kernels.cuda.gpu import Gpu, OnGpu
from app.kernels.cuda.library import cublas, cupy
from app.kernels.cuda.pacing import product_work
from app.kernels.cuda.recording import Action
from app.tensors import FLOAT32, FLOAT64, name_of

_TYPES = {"float16": "16F", "bfloat16": "16BF", "float32": "32F", "float64": "64F"}
# cuBLAS reads its two factors from the host, in the type that it sums in.
_ONE_AND_ZERO = {dtype: np.array([1, 0], dtype) for dtype in (FLOAT32, FLOAT64)}
# The most that one axis of a grid can hold.
_MOST_IN_A_STACK = 65535
# The compute capability from which a GPU multiplies both half types.
_MULTIPLIES_HALVES = 80


def _is_by_rows(x: OnGpu) -> bool:
    return 1 in x.shape[-2:] or bool(x.strides[-1] == x.itemsize)


def _widened(gpu: Gpu, x: OnGpu) -> OnGpu:
    copy(gpu, x, wide := gpu.empty(x.shape, FLOAT32))
    return wide


def matmul(gpu: Gpu, a: OnGpu, b: OnGpu, out: OnGpu) -> None:
    """`a` and `b` may have one half type if `out` is float32. Sums have the type of `out`."""
    if max(*a.shape[-2:], b.shape[-1]) >= 1 << 31:
        detail = "cuBLAS takes no matrix with 2^31 or more rows or columns; use device=cpu"
        raise Problem(Code.RESULT_TOO_LARGE, detail)
    if a.dtype != out.dtype and int(gpu.context.architecture) < _MULTIPLIES_HALVES:
        a, b = _widened(gpu, a), _widened(gpu, b)
    if out.ndim == 3 and len(out) > _MOST_IN_A_STACK:
        for start in range(0, len(out), _MOST_IN_A_STACK):
            _multiply(gpu, *(x[start : start + _MOST_IN_A_STACK] for x in (a, b, out)))
    else:
        _multiply(gpu, a, b, out)


def _multiply(gpu: Gpu, a: OnGpu, b: OnGpu, out: OnGpu) -> None:
    """cuBLAS goes by columns. To it, a matrix that lies by rows is the transposed one."""
    library, handle = cublas(), gpu.context.cublas_handle
    by_rows, count = _is_by_rows(out), len(out) if out.ndim == 3 else 1
    first, second = (b, a) if by_rows else (a, b)
    rows, columns = out.shape[-2:]
    flips = [
        library.CUBLAS_OP_N if _is_by_rows(x) == by_rows else library.CUBLAS_OP_T
        for x in (first, second)
    ]
    sizes = (*((columns, rows) if by_rows else (rows, columns)), a.shape[-1])
    # After each address come its type, the length of a line, and the step to the next matrix.
    of_first, of_second, of_out = (
        (
            getattr(cupy.cuda.runtime, f"CUDA_R_{_TYPES[name_of(x.dtype)]}"),
            x.shape[-1 if _is_by_rows(x) else -2],
            *([x.strides[0] // x.itemsize] if count > 1 else ()),
        )
        for x in (first, second, out)
    )
    one = _ONE_AND_ZERO[out.dtype].ctypes.data
    zero = one + out.itemsize
    sums = getattr(library, f"CUBLAS_COMPUTE_{_TYPES[name_of(out.dtype)]}")
    gemm, stack = (library.gemmStridedBatchedEx, (count,)) if count > 1 else (library.gemmEx, ())

    def issue(addresses: Sequence[int], stream: Any) -> None:
        gemm(
            handle, *flips, *sizes, one, addresses[0], *of_first, addresses[1], *of_second,
            zero, addresses[2], *of_out, *stack, sums, library.CUBLAS_GEMM_DEFAULT,
        )  # fmt: skip

    work = product_work(out.size * a.shape[-1], out.dtype)
    gpu.issue(Action(issue, can_be_captured=False), first, second, out, work=work)
