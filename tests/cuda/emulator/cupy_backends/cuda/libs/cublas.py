"""Stands in for CuPy's binding of cuBLAS, whose matrices lie by columns."""

import ctypes

import numpy as np
from cupy import cuda
from ml_dtypes import bfloat16

CUBLAS_OP_N, CUBLAS_OP_T, CUBLAS_GEMM_DEFAULT = 0, 1, -1
CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_64F = 68, 70

_HANDLE = 1
_DTYPES = {0: np.float32, 1: np.float64, 2: np.float16, 14: bfloat16}
# The types of both factors, of the result and of the sums, as cuBLAS's manual allows them.
_ALLOWED = {(2, 2, 0, 68), (14, 14, 0, 68), (0, 0, 0, 68), (1, 1, 1, 70)}


def create():
    return _HANDLE


def _stack(address, code, count, stride, rows, columns, line, flip=CUBLAS_OP_N):
    if flip:
        return _stack(address, code, count, stride, columns, rows, line).transpose(0, 2, 1)
    assert line >= rows, "CUBLAS_STATUS_INVALID_VALUE"
    item = np.dtype(_DTYPES[code]).itemsize
    size = ((count - 1) * stride + (columns - 1) * line + rows) * item
    memory, steps = (ctypes.c_char * size).from_address(address), (stride * item, item, line * item)
    return np.ndarray((count, rows, columns), _DTYPES[code], memory, strides=steps)


def gemmStridedBatchedEx(
    handle, transa, transb, m, n, k, alpha, A, Atype, lda, strideA, B, Btype, ldb, strideB,
    beta, C, Ctype, ldc, strideC, batchCount, computeType, algo,
):  # fmt: skip
    assert (Atype, Btype, Ctype, computeType) in _ALLOWED, "CUBLAS_STATUS_NOT_SUPPORTED"
    assert handle == _HANDLE
    cuda.check_thread(), cuda.check_no_capture()
    a = _stack(A, Atype, batchCount, strideA, m, k, lda, transa)
    b = _stack(B, Btype, batchCount, strideB, k, n, ldb, transb)
    c = _stack(C, Ctype, batchCount, strideC, m, n, ldc)
    assert [_stack(x, Ctype, 1, 0, 1, 1, 1).item() for x in (alpha, beta)] == [1, 0]

    def multiply():
        cuda.state.log.append(f"gemm {a.dtype.name}")
        c[...] = a.astype(c.dtype) @ b.astype(c.dtype)

    cuda.Stream.null.enqueue(multiply)


def gemmEx(
    handle, transa, transb, m, n, k, alpha, A, Atype, lda, B, Btype, ldb, beta, C, Ctype, ldc,
    computeType, algo,
):  # fmt: skip
    gemmStridedBatchedEx(
        handle, transa, transb, m, n, k, alpha, A, Atype, lda, 0, B, Btype, ldb, 0,
        beta, C, Ctype, ldc, 0, 1, computeType, algo,
    )  # fmt: skip
