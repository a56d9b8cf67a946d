"""Matrix products with a weight for each segment.

BLAS would take a call for each segment, and a copy of rows that are not sorted. These kernels read
rows where they lie, and keep a tile of the result in registers.
"""

from collections.abc import Callable

from llvmlite.binding import get_host_cpu_features

from app.kernels.cpu import grouping, schedule
from app.kernels.cpu.copying import copy
from app.kernels.cpu.lang import (
    LANES,
    LINE_LANES,
    Indices,
    Kernel,
    Local,
    Values,
    Vec,
    Work,
    claims,
    inline,
    lanes_of,
    load,
    multiply_add,
    prefetch,
    store,
)
from app.kernels.cpu.lang.types import WIDE_LANES
from app.kernels.cpu.scanning import row_at
from app.kernels.cpu.schedule import (
    END_GROUP,
    END_PLACE,
    FIELDS,
    FIRST_GROUP,
    PART,
    WHOLE,
    places_of,
)
from app.kernels.cpu.team import Team
from app.tensors import FLOAT64, Array, pieces

# A tile is this many rows of two registers, which leaves room for the operands.
_TILE_ROWS = 6
_TILE_BYTES = 128 if get_host_cpu_features().get("avx512f") else 64
# The terms that are summed in one go. Their panel stays in the nearest cache.
_DEPTH = 128
# The rows that share a panel, and the columns that one thread takes.
_BLOCK_ROWS = 16 * _TILE_ROWS
_BAND = 256
_MULTIPLICATIONS_A_CHUNK = 1 << 22
# Longer sums are finished in float64.
_PART_ROWS = 4096
_PANEL = Local(_DEPTH * WIDE_LANES)


def segment_matmul(
    team: Team, x: Array, ids: Array, weight: Array, out: Array, padded: bool
) -> None:
    size, depth, width = weight.shape
    offsets, order = grouping.by_index(team, ids, size, padded)
    if offsets[-1] < len(x):
        copy(team, x.dtype.type(0)[...], out)
    rows = _rows_in_chunk(depth, width)
    chunks = schedule.of_groups(team, offsets, rows, rows).chunks
    team.launch(
        _multiply_rows(out), len(chunks) * pieces(width, _BAND),
        chunks, offsets, order, depth, width, x, weight, out, _PANEL,
    )  # fmt: skip


def segment_outer(team: Team, x: Array, y: Array, ids: Array, out: Array, padded: bool) -> None:
    size, height, width = out.shape
    offsets, order = grouping.by_index(team, ids, size, padded)
    plan = schedule.of_groups(team, offsets, _rows_in_chunk(height, width), _PART_ROWS)
    partials = team.empty((len(plan.parts), height, width), out.dtype)
    team.launch(
        _add_outer_products(out), len(plan.chunks) * pieces(width, _BAND),
        plan.chunks, offsets, order, height, width, x, y, out, partials, _PANEL, Local(_DEPTH),
    )  # fmt: skip

    def merge(number: int) -> None:
        parts = partials[plan.first_parts[number] : plan.merges[number, END_PLACE]]
        parts.sum(axis=0, dtype=FLOAT64, out=out[plan.merges[number, FIRST_GROUP]])

    team.each(merge, len(plan.merges))


def _rows_in_chunk(depth: int, width: int) -> int:
    return pieces(_MULTIPLICATIONS_A_CHUNK, depth * min(width, _BAND) * _BLOCK_ROWS) * _BLOCK_ROWS


def _for_each_width(function: Callable[..., None]) -> Callable[[Array], Kernel]:
    """The result picks by the array to fill. All widths give the same bits."""
    widths = [n for n in (LANES, LINE_LANES, WIDE_LANES) if 4 * n <= _TILE_BYTES]
    kernels = [Kernel(function, lanes) for lanes in widths]

    def pick(out: Array) -> Kernel:
        fitting = [each for each in kernels if each.lanes * out.itemsize <= _TILE_BYTES]
        return next((each for each in fitting if each.lanes >= out.shape[-1]), fitting[-1])

    return pick


@inline
def _tile(
    a0: Values, a1: Values, a2: Values, a3: Values, a4: Values, a5: Values,
    places: Indices, scattered: bool, depth: int, panel: Values, step: int,
) -> tuple[Vec, Vec, Vec, Vec, Vec, Vec]:  # fmt: skip
    """Six sequences of numbers times `depth` vectors. If `scattered`, they lie at `places`."""
    s0 = s1 = s2 = s3 = s4 = s5 = load(panel, 0, 0)
    for k in range(depth):
        b, at = load(panel + k * step, lanes_of(panel), 0), places[k] if scattered else k
        s0, s1 = multiply_add(b, a0[at], s0), multiply_add(b, a1[at], s1)
        s2, s3 = multiply_add(b, a2[at], s2), multiply_add(b, a3[at], s3)
        s4, s5 = multiply_add(b, a4[at], s4), multiply_add(b, a5[at], s5)
    return s0, s1, s2, s3, s4, s5


@inline
def _put(target: Values, left: int, value: Vec, adding: bool) -> None:
    store(target, left, value + load(target, left, 0) if adding else value)


@_for_each_width
def _multiply_rows(
    work: Work, chunks: Indices, offsets: Indices, order: Indices, depth: int, width: int,
    x: Values, weight: Values, out: Values, panel: Values,
) -> None:  # fmt: skip
    """A thread owns a band of columns in some rows."""
    lanes, bands = lanes_of(x), (width + _BAND - 1) // _BAND
    for number in claims(work):
        chunk, left = chunks + number // bands * FIELDS, number % bands * _BAND
        for group in range(chunk[FIRST_GROUP], chunk[END_GROUP]):
            start, end = places_of(chunk, offsets, 0, group)
            for first in range(start, end, _BLOCK_ROWS):
                last = min(first + _BLOCK_ROWS, end) - 1
                for k in range(0, depth, _DEPTH):
                    terms, a = min(_DEPTH, depth - k), x + k
                    for j in range(left, min(left + _BAND, width), lanes):
                        b, step = weight + ((group * depth + k) * width + j), width
                        if width - j < lanes or last - first >= 4 * _TILE_ROWS:
                            for term in range(terms):
                                vector = load(b + term * width, width - j, 0)
                                store(panel + term * lanes, lanes, vector)
                            b, step = panel, lanes
                        for place in range(first, last + 1, _TILE_ROWS):
                            ahead = place + 2 * _TILE_ROWS
                            for coming in range(ahead, min(ahead + _TILE_ROWS, chunk[END_PLACE])):
                                prefetch(out + (row_at(order, coming) * width + j), lanes)
                                if j == left:
                                    prefetch(a + row_at(order, coming) * depth, terms)
                            r0, r1 = row_at(order, place), row_at(order, min(place + 1, last))
                            r2 = row_at(order, min(place + 2, last))
                            r3 = row_at(order, min(place + 3, last))
                            r4 = row_at(order, min(place + 4, last))
                            r5 = row_at(order, min(place + 5, last))
                            sums = _tile(
                                a + r0 * depth, a + r1 * depth, a + r2 * depth, a + r3 * depth,
                                a + r4 * depth, a + r5 * depth, order, False, terms, b, step,
                            )  # fmt: skip
                            for i in range(min(_TILE_ROWS, last + 1 - place)):
                                target = out + (row_at(order, place + i) * width + j)
                                _put(target, width - j, sums[i], k > 0)


@_for_each_width
def _add_outer_products(
    work: Work, chunks: Indices, offsets: Indices, order: Indices, height: int, width: int,
    x: Values, y: Values, out: Values, partials: Values, panel: Values, places: Indices,
) -> None:  # fmt: skip
    """A thread owns a band of columns in the results of whole groups, or of a part of one."""
    lanes, bands, last = lanes_of(x), (width + _BAND - 1) // _BAND, height - 1
    for number in claims(work):
        chunk, left = chunks + number // bands * FIELDS, number % bands * _BAND
        for group in range(chunk[FIRST_GROUP], chunk[END_GROUP]):
            start, end = places_of(chunk, offsets, 0, group)
            result = out + group * height * width
            if chunk[PART] != WHOLE:
                result = partials + chunk[PART] * height * width
            # An empty group takes one turn, which writes its zeros.
            for first in range(start, max(end, start + 1), _DEPTH):
                terms = min(_DEPTH, end - first)
                for j in range(left, min(left + _BAND, width), lanes):
                    for term in range(terms):
                        row = row_at(order, first + term)
                        places[term] = row * height
                        store(
                            panel + term * lanes, lanes, load(y + (row * width + j), width - j, 0)
                        )
                        if j == left:
                            prefetch(x + row * height, min(height, _BAND))
                    for i in range(0, height, _TILE_ROWS):
                        sums = _tile(
                            x + i, x + min(i + 1, last), x + min(i + 2, last), x + min(i + 3, last),
                            x + min(i + 4, last), x + min(i + 5, last),
                            places, True, terms, panel, lanes,
                        )  # fmt: skip
                        for r in range(min(_TILE_ROWS, height - i)):
                            _put(result + ((i + r) * width + j), width - j, sums[r], first > start)
