"""Gather. It only moves bytes, so one compilation serves all dtypes of a size."""

from app.kernels.cpu.indices import resolve
from app.kernels.cpu.lang import (
    LANES,
    Bytes,
    Indices,
    Items,
    Words,
    Work,
    claims,
    copy_bytes,
    kernel,
    load,
    prefetch,
    stream,
)
from app.kernels.cpu.team import CHUNK, Team, rows_in_chunk, worth_streaming
from app.kernels.interface import OutOfRange
from app.tensors import Array, pieces

_ROWS_AHEAD = 24
_PREFETCH_BYTES = 256
_TILE_BYTES = 4 * CHUNK
# A lane up to this many times its index is read in order ahead of its random accesses.
_WORTH_PRELOADING = 8


def gather(team: Team, x: Array, index: Array, out: Array, padded: bool = False) -> None:
    outer, size, inner = x.shape
    count = index.shape[1]
    if out.size == 0:
        return
    row_bytes = inner * x.itemsize
    if index.shape[2] > 1:
        per_chunk = rows_in_chunk(inner)
        bad = team.launch(
            _gather_columns, pieces(outer * count, per_chunk),
            x, index, out, outer * count, size, count, inner, per_chunk, padded,
        )  # fmt: skip
    elif row_bytes in (1, 2, 4, 8):
        items = f"u{row_bytes}"
        bad = team.launch(
            _gather_lanes, pieces(outer * count, CHUNK),
            x.reshape(-1).view(items), index, out.reshape(-1).view(items),
            outer * count, size, count, count if len(index) > 1 else 0, padded,
        )  # fmt: skip
    else:
        per_chunk = rows_in_chunk(row_bytes // 4)
        chunks = pieces(outer * count, per_chunk) * pieces(row_bytes, _TILE_BYTES)
        streaming = worth_streaming(out) and row_bytes % (4 * LANES) == 0
        words = out.reshape(-1).view("u4") if streaming else None
        bad = team.launch(
            _gather_rows, chunks, x, index, out, x.reshape(-1).view("u4") if streaming else None,
            words, outer * count, size, count, row_bytes, per_chunk, padded,
        )  # fmt: skip
    if bad:
        raise OutOfRange


@kernel
def _gather_lanes(
    work: Work, x: Items, index: Indices, out: Items,
    total: int, size: int, count: int, index_step: int, padded: bool,
) -> None:  # fmt: skip
    """Along the last axis. A thread owns a run of the flat result."""
    preloading = size <= min(_WORTH_PRELOADING * count, CHUNK)
    for chunk in claims(work):
        start, stop = chunk * CHUNK, min((chunk + 1) * CHUNK, total)
        for lane in range(start // count, (stop - 1) // count + 1):
            source, picks, target = x + lane * size, index + lane * index_step, out + lane * count
            first, last = max(start - lane * count, 0), min(stop - lane * count, count)
            for block in range(first, last, 4 * LANES):
                if preloading:
                    share = 4 * LANES * size // count
                    prefetch(source + (size + block * size // count), share)
                elif size > CHUNK:
                    for i in range(block + 4 * LANES, min(block + 8 * LANES, last)):
                        prefetch(source + picks[i], 1)
                for i in range(block, min(block + 4 * LANES, last)):
                    position = resolve(work, picks[i], size, padded)
                    if position == size:
                        target[i] = 0
                    else:
                        target[i] = source[position]


@kernel
def _gather_columns(
    work: Work, x: Items, index: Indices, out: Items,
    rows: int, size: int, count: int, inner: int, per_chunk: int, padded: bool,
) -> None:  # fmt: skip
    """Element by element along a middle axis. A thread owns rows of the result."""
    for chunk in claims(work):
        for row in range(chunk * per_chunk, min((chunk + 1) * per_chunk, rows)):
            source = x + row // count * size * inner
            picks, target = index + row * inner, out + row * inner
            for column in range(inner):
                position = resolve(work, picks[column], size, padded)
                if position == size:
                    target[column] = 0
                else:
                    target[column] = source[position * inner + column]


@kernel
def _gather_rows(
    work: Work, x: Bytes, index: Indices, out: Bytes, x_words: Words, out_words: Words,
    rows: int, size: int, count: int, row_bytes: int, per_chunk: int, padded: bool,
) -> None:  # fmt: skip
    """Whole slices. A thread owns rows of the result, or a tile of one very long row.

    With `out_words`, which is `out` again, rows are whole vectors and go round the cache.
    """
    tiles = (row_bytes + _TILE_BYTES - 1) // _TILE_BYTES
    for chunk in claims(work):
        left = chunk % tiles * _TILE_BYTES
        width = min(_TILE_BYTES, row_bytes - left)
        start = chunk // tiles * per_chunk
        plane, i = start // count, start % count
        for row in range(start, min(start + per_chunk, rows)):
            if i + _ROWS_AHEAD < count:
                coming = (plane * size + index[i + _ROWS_AHEAD]) * row_bytes + left
                prefetch(x + coming, min(width, _PREFETCH_BYTES))
            position = resolve(work, index[i], size, padded)
            read, write = (plane * size + position) * row_bytes + left, row * row_bytes + left
            if position == size:
                for byte in range(width):
                    out[write + byte] = 0
            elif out_words:
                for word in range(0, width >> 2, LANES):
                    vector = load(x_words + ((read >> 2) + word), LANES, 0)
                    stream(out_words + ((write >> 2) + word), LANES, vector, True)
            else:
                copy_bytes(x + read, out + write, width)
            i += 1
            if i == count:
                plane, i = plane + 1, 0
