"""Matrix products: BLAS on one thread for each tile, and our threads over the tiles.

BLAS's own threads would spin against ours after each call, and could not be cancelled.
"""

from functools import cache

import numpy as np
from threadpoolctl import threadpool_limits

from app.kernels.cpu.team import Team
from app.tensors import FLOAT64, Array, pieces

# Each tile packs its operands anew, so tiles are large, and small products are not cut at all.
_TILE = 512
_WORTH_CUTTING = 1 << 23
_MULTIPLICATIONS_A_MOVE = 16
# However small, a product takes as long as this many multiplications.
_LEAST_WORK = 1 << 12
_FEW_TILES = 4
# So few multiplications take about as long as sharing them out would.
_SMALL = 1 << 21
_DEPTH_STEP = 1 << 12
_MOST_DEPTHS = 32


@cache
def keep_blas_on_one_thread() -> None:
    threadpool_limits(1, user_api="blas")


def matmul(team: Team, a: Array, b: Array, out: Array) -> None:
    keep_blas_on_one_thread()
    if a.size * b.shape[-1] <= _SMALL and a.shape[-1] > 1:
        np.matmul(a, b, out=out)
    elif a.ndim == 2:
        _in_tiles(team, a, b, out)
    elif (step := _WORTH_CUTTING // max(a[0].size * b.shape[2], _LEAST_WORK)) and len(a) > 1:
        parts = [slice(start, start + step) for start in range(0, len(a), step)]
        team.each(lambda n: np.matmul(a[parts[n]], b[parts[n]], out=out[parts[n]]), len(parts))
    else:
        for matrices in zip(a, b, out, strict=True):
            _in_tiles(team, *matrices)


def _in_tiles(team: Team, a: Array, b: Array, out: Array) -> None:
    if not out.flags.c_contiguous:
        a, b, out = b.T, a.T, out.T
    (rows, depth), columns = a.shape, b.shape[1]
    # A thin product is bound by the memory that it moves, not by its multiplications.
    moved = (a.size + b.size + out.size) * _MULTIPLICATIONS_A_MOVE
    most = max(max(rows * columns * depth, moved) // _WORTH_CUTTING, 1)
    few = pieces(rows, _TILE) * pieces(columns, _TILE) < _FEW_TILES
    down = min(pieces(rows, _TILE // 2 if few else _TILE), most)
    across = min(pieces(columns, _TILE), pieces(most, down))
    # A small result of a long contraction is shared out along that instead.
    deep = min(pieces(depth, _DEPTH_STEP), _MOST_DEPTHS, most) if down * across < _FEW_TILES else 1
    partials = team.empty((deep, rows, columns), out.dtype) if deep > 1 else out[None]

    # NumPy does not hand an outer product to BLAS.
    product: np.ufunc = np.multiply if depth == 1 else np.matmul

    def part(number: int, parts: int, size: int) -> slice:
        return slice(number * size // parts, (number + 1) * size // parts)

    def multiply_tile(tile: int) -> None:
        layer, place = divmod(tile, down * across)
        i, j = part(place // across, down, rows), part(place % across, across, columns)
        k = part(layer, deep, depth)
        product(a[i, k], b[k, j], out=partials[layer, i, j])

    team.each(multiply_tile, deep * down * across)
    if deep > 1:
        out[...] = partials.sum(axis=0, dtype=FLOAT64)
