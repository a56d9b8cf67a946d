"""Sums and means along the middle axis: the fold of scatter, with all rows in one group."""

from app.kernels.cuda import modules
from app.kernels.cuda.gpu import Gpu, OnGpu
from app.kernels.cuda.grouping import fold
from app.kernels.cuda.maps import evaluate
from app.kernels.interface import Reduce
from app.kernels.maps import LOAD, Map, Term
from app.tensors import name_of


def total(gpu: Gpu, x: OnGpu, out: OnGpu, mean: bool, factors: OnGpu | None) -> None:
    outer, length, inner = x.shape
    terms, dtype = x, name_of(x.dtype)
    if factors is not None:
        terms = gpu.empty(x.shape, x.dtype)
        load = Term(LOAD, dtype, varies=(True,))
        product = Map(1, (load, load, Term("multiply", dtype, (0, 1))), (2,))
        evaluate(gpu, product, (x.size,), (), (x, factors), (terms,))
    reduce: Reduce = "mean" if mean else "sum"
    fold(
        gpu, modules.scatter(reduce, dtype), modules.reduction(reduce, dtype).state_bytes,
        gpu.zeros(length), None, (outer, 1, inner), terms, None, None, out, None, None, False,
    )  # fmt: skip
