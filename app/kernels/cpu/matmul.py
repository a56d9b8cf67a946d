"""Matrix products: cuts them into blocks for our threads, and launches a generated kernel.

That kernel beats BLAS on the tall matrices of graph models, which it need not pack. BLAS takes
large products with a thin result, which would leave most of a tile empty. It gets one thread, as
its own would spin against ours after each call, and could not be cancelled.
"""

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from app.kernels.cpu.team import Team, in_one_chunk
from app.kernels.interface import SMALL, Prepared
from app.kernels.llvm.gemm import BAND, TILE_ROWS
from app.kernels.llvm.products import Product, source_of_product
from app.memory import host_address
from app.tensors import FLOAT64, Array, DType, Shape, name_of, pieces

# A block packs its part of the right operand anew, so it has many rows.
_BLOCK_ROWS = 128 * TILE_ROWS
# In multiplications: the work that is worth a chunk, moving an element, and the least product.
_WORTH_CUTTING, _MOVING, _LEAST_WORK = 1 << 23, 16, 1 << 12
_FEW_BLOCKS = 4
# The most rows or columns of a thin result, and the most columns of its blocks.
_THIN, _THIN_BAND = 12, 1024
_DEPTH_STEP = 1 << 12
_MOST_DEPTHS = 32


@cache
def keep_blas_on_one_thread() -> None:
    threadpool_limits(1, user_api="blas")


def prepare(
    dtype: DType, flip_a: bool, flip_b: bool, sizes: Sequence[Any], addresses: Sequence[Any]
) -> Prepared:
    kernel = Product(name_of(dtype), flip_a, flip_b)
    return in_one_chunk(kernel, source_of_product, (*addresses, *sizes, *sizes))


def matmul(team: Team, a: Array, b: Array, out: Array) -> None:
    sizes = (len(a) if a.ndim > 2 else 1, *out.shape[-2:], a.shape[-1])
    small = max(a.size, b.size, out.size) <= SMALL
    # NumPy does not hand an outer product to BLAS.
    thin = not small and min(sizes[1:3]) <= _THIN and sizes[3] > 1
    steps, counts = (sizes, (1,)) if small else _cuts(*sizes, _THIN_BAND if thin else BAND)
    chunks, layers = math.prod(counts), counts[-1]
    partials = team.empty((layers, *out.shape), out.dtype) if layers > 1 else out
    if not thin:
        kernel = Product(name_of(out.dtype), _is_flipped(a), _is_flipped(b))
        words = (host_address(a), host_address(b), host_address(partials), *sizes, *steps)
        team.launch_generated(kernel, source_of_product, chunks, words)
    else:
        left, right = (x if x.ndim > 2 else x[None] for x in (a, b))
        _by_blas(team, left, right, partials.reshape(layers, *sizes[:3]), steps, counts)
    if layers > 1:
        out[...] = partials.sum(axis=0, dtype=FLOAT64)


def _is_flipped(x: Array) -> bool:
    assert x.flags.c_contiguous or x.mT.flags.c_contiguous
    return not x.flags.c_contiguous


@lru_cache(maxsize=1024)
def _cuts(count: int, rows: int, columns: int, depth: int, band: int) -> tuple[Shape, Shape]:
    """How much of each size a chunk has, and how many such parts there are."""
    # A thin product is bound by the memory that it moves, not by its multiplications.
    moved = (rows * depth + depth * columns + rows * columns) * _MOVING
    work = max(rows * columns * depth, moved, _LEAST_WORK)
    across, most = pieces(columns, band), max(work // _WORTH_CUTTING, 1)
    few = count * pieces(rows, _BLOCK_ROWS) * across < _FEW_BLOCKS
    down = min(pieces(rows, _BLOCK_ROWS // 4 if few else _BLOCK_ROWS), pieces(most, across))
    # A small result of a long sum is shared out along that instead.
    deep = min(pieces(depth, _DEPTH_STEP), _MOST_DEPTHS, most)
    deep = deep if count * down * across < _FEW_BLOCKS else 1
    height = pieces(rows, down * TILE_ROWS) * TILE_ROWS
    steps = max(_WORTH_CUTTING // work, 1), height, band, pieces(depth, deep)
    return steps, tuple(map(pieces, (count, rows, columns, depth), steps))


def _by_blas(team: Team, a: Array, b: Array, out: Array, steps: Shape, counts: Shape) -> None:
    keep_blas_on_one_thread()

    def multiply(chunk: int) -> None:
        place = np.unravel_index(chunk, counts)
        s, i, j, k = (slice(n * step, (n + 1) * step) for n, step in zip(place, steps, strict=True))
        np.matmul(a[s, i, k], b[s, k, j], out=out[place[-1], s, i, j])

    team.each(multiply, math.prod(counts))
