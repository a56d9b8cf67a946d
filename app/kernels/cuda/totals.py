"""Sums along the middle axis, as a tree: each launch sums the partial sums of the one before."""

from app.kernels.cuda import modules
from app.kernels.cuda.gpu import Gpu, OnGpu
from app.kernels.cuda.modules import WARP, power_of_two
from app.tensors import FLOAT64, name_of, pieces

# The most rows that one thread adds up in a launch.
_ROWS_A_THREAD = 128


def total(gpu: Gpu, x: OnGpu, out: OnGpu, divisor: int = 1, factors: OnGpu | None = None) -> None:
    """`out` may have another float dtype than `x`."""
    outer, length, inner = x.shape
    columns = min(power_of_two(inner), WARP)
    sharers = min(power_of_two(length), WARP // columns)
    parts = pieces(length, sharers * _ROWS_A_THREAD)
    sums = out if parts == 1 else gpu.empty((outer, parts, inner), FLOAT64)
    gpu.launch(
        modules.total(name_of(x.dtype), name_of(sums.dtype)), "sum_parts",
        outer * parts * pieces(inner, columns) * sharers * columns, x, factors, sums,
        outer, length, inner, parts, sharers, columns, divisor if parts == 1 else 1,
    )  # fmt: skip
    if parts > 1:
        total(gpu, sums, out, divisor)
