"""Sum, mean, max and min of whole rows: group them, fold each group, hand gradients back."""

from app.kernels.cpu import grouping, indices, schedule
from app.kernels.cpu.gather import gather
from app.kernels.cpu.grouping import row_at
from app.kernels.cpu.lang import (
    LANES,
    Indices,
    Local,
    Reals,
    Values,
    Wides,
    Work,
    claims,
    inline,
    kernel,
    like,
    load,
    lowest,
    mirror,
    prefetch,
    select,
    store,
    stream,
    widen,
)
from app.kernels.cpu.scatter.reducer import EXTREME, MINIMUM, contest, finish, rule_of, wins
from app.kernels.cpu.schedule import (
    END_GROUP,
    END_PLACE,
    FIELDS,
    FIRST_GROUP,
    FIRST_PLACE,
    PART,
    WHOLE,
    places_of,
)
from app.kernels.cpu.team import Team, pieces, rows_in_chunk, worth_streaming
from app.kernels.interface import Scatter
from app.tensors import FLOAT64, INT64, Array, is_float

_TILE = 1024
# Short enough that ties count exactly in float32, and that a float64 sum does not drift.
_PART_ROWS = 2048
_BYTES_AHEAD = 2048
_ROWS_AHEAD = 16


def reduce_rows(team: Team, job: Scatter) -> None:
    outer, count, width = job.src.shape
    rule, dtype = rule_of(job), job.src.dtype
    positions, ascending = indices.wrapped(team, job.index, job.size, job.padded)
    offsets, order = grouping.by_position(team, positions, job.size + job.padded, ascending)
    tile = min(width, _TILE)
    plan = schedule.of_groups(team, offsets[: job.size + 1], rows_in_chunk(tile), _PART_ROWS)

    out, shares = job.out, None
    if job.grad_src is not None and job.reduce != "sum":
        shares = team.empty((outer, job.size, width), dtype)
        if out is None and rule & EXTREME:
            out = team.empty(shares.shape, dtype)
    partials = team.empty((outer, len(plan.parts), 2, width), FLOAT64 if is_float(dtype) else INT64)
    held = Local(tile + LANES)

    def fold(chunks: Array, merging: bool) -> None:
        team.launch(
            _fold_rows, outer * len(chunks) * pieces(width, tile), chunks, len(chunks),
            offsets, order, rule, job.size, count, width, job.src, job.base, out,
            job.grad_out, job.grad_base, shares, partials, len(plan.parts), merging,
            held, held, held, held,
        )  # fmt: skip

    fold(plan.chunks, merging=False)
    if len(plan.parts):
        merges = plan.parts[plan.first_parts]
        merges[:, FIRST_PLACE] = plan.first_parts
        merges[:, END_PLACE] = plan.first_parts + plan.part_counts
        fold(merges, merging=True)

    if job.grad_src is None or job.grad_out is None:
        return
    if rule & EXTREME:
        per_chunk = rows_in_chunk(width)
        team.launch(
            _reward_winners, pieces(outer * count, per_chunk), positions, job.src, out, shares,
            job.grad_src, outer * count, job.size, count, width, per_chunk,
            worth_streaming(job.grad_src) and width % LANES == 0,
        )  # fmt: skip
    else:
        gather(
            team, job.grad_out if shares is None else shares, job.index, job.grad_src, job.padded
        )


@inline
def _add_row(row: Values, span: int, totals: Wides) -> None:
    for j in range(0, span, LANES):
        store(totals + j, LANES, load(totals + j, LANES, 0) + widen(load(row + j, span - j, 0)))


@inline
def _contest_row(row: Values, span: int, minimum: bool, bests: Reals, ties: Reals) -> None:
    for j in range(0, span, LANES):
        value = mirror(load(row + j, span - j, 0), minimum)
        best, tied = load(bests + j, LANES, 0), load(ties + j, LANES, 0)
        best, tied = contest(best, tied, value, like(value, 1))
        store(bests + j, LANES, best)
        store(ties + j, LANES, tied)


@inline
def _merge_part(
    rule: int, part: Wides, width: int, span: int, values: Wides, counts: Wides
) -> None:
    for j in range(0, span, LANES):
        value, count = load(values + j, LANES, 0), load(counts + j, LANES, 0)
        other, weight = load(part + j, span - j, 0), load(part + (width + j), span - j, 0)
        if rule & EXTREME:
            value, count = contest(value, count, other, weight)
        else:
            value, count = value + other, count + weight
        store(values + j, LANES, value)
        store(counts + j, LANES, count)


@kernel
def _fold_rows(
    work: Work, chunks: Indices, chunk_count: int, offsets: Indices, order: Indices,
    rule: int, size: int, rows: int, width: int, src: Values, base: Values, out: Values,
    grad_out: Values, grad_base: Values, shares: Values, partials: Wides, parts: int, merging: bool,
    values: Wides, counts: Wides, bests: Reals, ties: Reals,
) -> None:  # fmt: skip
    """A thread owns a tile of columns in whole groups, or in a part of a long one.

    A part leaves its value and count in `partials`. When `merging`, a chunk's places are those.
    """
    tiles = (width + _TILE - 1) // _TILE
    extreme = rule & EXTREME != 0
    for number in claims(work):
        left = number % tiles * _TILE
        span = min(_TILE, width - left)
        chunk = chunks + number // tiles % chunk_count * FIELDS
        plane = number // tiles // chunk_count
        source = src + (plane * rows * width + left)
        partial = partials + (plane * parts * 2 * width + left)
        lead = min(span, _BYTES_AHEAD // _ROWS_AHEAD)
        for group in range(chunk[FIRST_GROUP], chunk[END_GROUP]):
            start, end = places_of(chunk, offsets, 0, group)
            if merging:
                for j in range(0, span, LANES):
                    store(values + j, LANES, lowest(src) if extreme else 0)
                    store(counts + j, LANES, 0)
                for part in range(chunk[FIRST_PLACE], chunk[END_PLACE]):
                    _merge_part(rule, partial + part * 2 * width, width, span, values, counts)
            else:
                for j in range(0, span, LANES):
                    if extreme:
                        store(bests + j, LANES, lowest(src))
                        store(ties + j, LANES, 0)
                    else:
                        store(values + j, LANES, 0)
                for place in range(start, end):
                    if place + _ROWS_AHEAD < chunk[END_PLACE]:
                        prefetch(source + row_at(order, place + _ROWS_AHEAD) * width, lead)
                    row = source + row_at(order, place) * width
                    if extreme:
                        _contest_row(row, span, rule & MINIMUM != 0, bests, ties)
                    else:
                        _add_row(row, span, values)

            for j in range(0, span, LANES):
                if merging:
                    value, count = load(values + j, LANES, 0), load(counts + j, LANES, 0)
                elif extreme:
                    value, count = widen(load(bests + j, LANES, 0)), widen(load(ties + j, LANES, 0))
                else:
                    value = load(values + j, LANES, 0)
                    count = like(value, end - start)
                if chunk[PART] != WHOLE and not merging:
                    store(partial + (chunk[PART] * 2 * width + j), span - j, value)
                    store(partial + ((chunk[PART] * 2 + 1) * width + j), span - j, count)
                    continue
                at = (plane * size + group) * width + left + j
                _, share = finish(rule, value, count, at, span - j, base, out, grad_out, grad_base)
                if shares:
                    store(shares + at, span - j, share)


@kernel
def _reward_winners(
    work: Work, positions: Indices, src: Values, out: Values, shares: Values, grad_src: Values,
    rows: int, size: int, count: int, width: int, per_chunk: int, streaming: bool,
) -> None:  # fmt: skip
    """The gradient of max and min. A thread owns rows of `grad_src`."""
    lead = min(width, _BYTES_AHEAD // _ROWS_AHEAD)
    for chunk in claims(work):
        start = chunk * per_chunk
        plane, i = start // count, start % count
        for row in range(start, min(start + per_chunk, rows)):
            if i + _ROWS_AHEAD < count:
                coming = (plane * size + positions[i + _ROWS_AHEAD]) * width
                prefetch(out + coming, lead)
                prefetch(shares + coming, lead)
            at, here = (plane * size + positions[i]) * width, row * width
            for j in range(0, width, LANES):
                value = load(src + (here + j), width - j, 0)
                won = wins(value, load(out + (at + j), width - j, 0))
                grad = select(won, load(shares + (at + j), width - j, 0), 0)
                stream(grad_src + (here + j), width - j, grad, streaming)
            i += 1
            if i == count:
                plane, i = plane + 1, 0
