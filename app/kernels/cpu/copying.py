"""Copies that convert, broadcast or transpose."""

from collections.abc import Callable
from typing import Any

import numpy as np

from app.kernels.cpu.lang import (
    LANES,
    Indices,
    Items,
    Words,
    Work,
    claims,
    kernel,
    load,
    read_ahead,
    stream,
    transpose_block,
)
from app.kernels.cpu.team import CHUNK, Team, rows_in_chunk, worth_streaming
from app.kernels.numpy.maps import convert
from app.tensors import Array, pieces

_TILE = 64
_COPY_CHUNK = 4 * CHUNK


def copy(team: Team, source: Array, target: Array) -> None:
    if target.size <= CHUNK:
        convert(source, target)
        return
    alike = (source.dtype, source.shape) == (target.dtype, target.shape) and target.nbytes % 4 == 0
    if (
        alike
        and source.flags.c_contiguous
        and target.flags.c_contiguous
        and worth_streaming(target)
    ):
        read, write = (
            array.reshape(-1).view(np.uint8).view(np.uint32) for array in (source, target)
        )
        team.launch(_stream_words, pieces(write.size, CHUNK), read, write, write.size)
        return
    source = np.broadcast_to(source, target.shape).squeeze()
    target = target.squeeze()
    slowest_first = np.argsort(target.strides)[::-1]
    source, target = source.transpose(slowest_first), target.transpose(slowest_first)
    if not _transposed(team, source, target):
        in_blocks(team, lambda into, part: convert(part, into), target, source)


@kernel
def _stream_words(work: Work, source: Words, target: Words, count: int) -> None:
    for chunk in claims(work):
        for i in range(chunk * CHUNK, min((chunk + 1) * CHUNK, count), LANES):
            read_ahead(source + i, 1)
            stream(target + i, count - i, load(source + i, count - i, 0), True)


def in_blocks(team: Team, fill: Callable[..., None], target: Array, *sources: Array) -> None:
    """Call `fill` with each block of `target` and the same block of the broadcast sources."""
    if target.size <= CHUNK:
        fill(target, *sources)
        return
    arrays = (target, *(np.broadcast_to(source, target.shape) for source in sources))
    axis, below = 0, target.size // target.shape[0]
    while below > _COPY_CHUNK:
        axis += 1
        below //= target.shape[axis]
    step = _COPY_CHUNK // below
    grid = (*target.shape[:axis], pieces(target.shape[axis], step))

    def fill_block(chunk: int) -> None:
        *leading, block = np.unravel_index(chunk, grid)
        where: tuple[Any, ...] = (*leading, slice(block * step, (block + 1) * step))
        fill(*(array[where] for array in arrays))

    team.each(fill_block, int(np.prod(grid)))


def _transposed(team: Team, source: Array, target: Array) -> bool:
    """Copy by tiles if `source` is a dense array whose fastest axis is not the target's."""
    size = source.itemsize
    dense = source.transpose(np.argsort(source.strides)[::-1])
    if not (
        source.dtype == target.dtype
        and size in (1, 2, 4, 8)
        and target.flags.c_contiguous
        and dense.flags.c_contiguous
        and source.strides[-1] != size
    ):
        return False
    fast = source.strides.index(size)
    table = np.array([source.shape, source.strides, target.strides], np.int64).T // [1, size, size]
    rows, columns = table[fast].tolist(), table[-1].tolist()
    batch = np.ascontiguousarray(np.delete(table, [fast, -1], axis=0))
    tiles = int(batch[:, 0].prod()) * pieces(rows[0], _TILE) * pieces(columns[0], _TILE)
    per_chunk = rows_in_chunk(min(rows[0], _TILE) * min(columns[0], _TILE))
    team.launch(
        _transpose, pieces(tiles, per_chunk), dense, target, batch, len(batch),
        rows[0], columns[0], columns[1], rows[2], tiles, per_chunk,
    )  # fmt: skip
    return True


@kernel
def _transpose(
    work: Work, source: Items, target: Items, batch: Indices, batch_rank: int,
    rows: int, columns: int, source_step: int, target_step: int, tiles: int, per_chunk: int,
) -> None:  # fmt: skip
    """A thread owns tiles of the target. `batch` has (size, source step, target step) an axis."""
    tiles_down = (rows + _TILE - 1) // _TILE
    tiles_across = (columns + _TILE - 1) // _TILE
    for chunk in claims(work):
        for tile in range(chunk * per_chunk, min((chunk + 1) * per_chunk, tiles)):
            left = tile % tiles_across * _TILE
            top = tile // tiles_across % tiles_down * _TILE
            rest = tile // tiles_across // tiles_down
            read = source + (left * source_step + top)
            write = target + (top * target_step + left)
            for axis in range(batch_rank - 1, -1, -1):
                coordinate = rest % batch[3 * axis]
                rest //= batch[3 * axis]
                read = read + coordinate * batch[3 * axis + 1]
                write = write + coordinate * batch[3 * axis + 2]
            height, width = min(_TILE, rows - top), min(_TILE, columns - left)
            for row in range(0, height, LANES):
                for column in range(0, width, LANES):
                    block = read + (column * source_step + row)
                    into = write + (row * target_step + column)
                    if row + LANES <= height and column + LANES <= width:
                        transpose_block(block, source_step, into, target_step)
                        continue
                    for i in range(min(LANES, height - row)):
                        for j in range(min(LANES, width - column)):
                            into[i * target_step + j] = block[j * source_step + i]
