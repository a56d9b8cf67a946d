"""Sum, mean, max and min of whole rows: group them, fold each group, hand gradients back."""

from app.kernels.cpu import grouping, indices, schedule
from app.kernels.cpu.gather import gather
from app.kernels.cpu.lang import (
    LANES,
    Indices,
    Local,
    Values,
    Vec,
    Wides,
    Work,
    claims,
    inline,
    kernel_in_two_widths,
    lanes_of,
    like,
    load,
    lowest,
    mirror,
    prefetch,
    read_ahead,
    select,
    store,
    stream,
    widen,
)
from app.kernels.cpu.scanning import row_at
from app.kernels.cpu.scatter.reducer import (
    EXTREME,
    INCLUDE_SELF,
    MEAN,
    MINIMUM,
    UNREAD,
    combine,
    contest,
    finish,
    finish_one,
    higher,
    read_positions_ahead,
    rule_of,
    streaming,
    wins,
)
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
from app.kernels.cpu.team import Team, rows_in_chunk, worth_streaming
from app.kernels.interface import Scatter
from app.tensors import FLOAT64, INT64, Array, is_float, pieces

_TILE = 1024
# A group is gone through again for each vector of its rows, so it must stay in the cache.
_WIDEST_HANDED_BACK = 256
# Short enough that a float64 sum does not drift.
_PART_ROWS = 2048
_BAND_ROWS = 16
_PREFETCHED_COLUMNS = 64
_ROWS_AHEAD = 64


def reduce_rows(team: Team, job: Scatter) -> None:
    outer, count, width = job.src.shape
    rule, dtype = rule_of(job), job.src.dtype
    offsets, order = grouping.by_index(team, job.index, job.size, job.padded)
    tile = min(width, _TILE)
    plan = schedule.of_groups(team, offsets, rows_in_chunk(tile), _PART_ROWS)

    fold_rows = _fold_rows(width)
    # Gradients go back while a group is in the cache, unless one thread would be left with many.
    whole_vectors = width % fold_rows.lanes == 0 and width <= _WIDEST_HANDED_BACK
    at_once = whole_vectors and not job.padded and plan.rows_in_parts <= count // 8
    grad_src = job.grad_src if at_once else None
    out, shares = job.out, None
    if job.grad_src is not None and job.reduce != "sum" and not at_once:
        shares = team.empty((outer, job.size, width), dtype)
        if out is None and rule & EXTREME:
            out = team.empty(shares.shape, dtype)
    rule |= streaming(out, width) if shares is None else 0
    bypass = bool(
        streaming(grad_src, 2 * width if order is None and width == LANES else fold_rows.lanes)
    )
    partials = team.empty((outer, len(plan.parts), 2, width), FLOAT64 if is_float(dtype) else INT64)
    held = Local(tile + fold_rows.lanes)

    def fold(chunks: Array, merging: bool) -> None:
        team.launch(
            fold_rows, outer * len(chunks) * pieces(width, tile), chunks, len(chunks),
            offsets, order, rule, job.size, count, width, job.src, job.base, out,
            job.grad_out, job.grad_base, shares, partials, len(plan.parts), merging, held, held,
            grad_src, bypass,
        )  # fmt: skip

    fold(plan.chunks, merging=False)
    if len(plan.parts):
        fold(plan.merges, merging=True)

    if job.grad_src is None or job.grad_out is None or at_once:
        return
    if rule & EXTREME:
        positions, _ = indices.wrapped(team, job.index, job.size, job.padded)
        per_chunk, reward = rows_in_chunk(width), _reward_winners(width)
        team.launch(
            reward, pieces(outer * count, per_chunk), positions, job.src, out, shares,
            job.grad_src, outer * count, job.size, count, width, per_chunk,
            worth_streaming(job.grad_src) and width % reward.lanes == 0,
        )  # fmt: skip
    else:
        gather(
            team, job.grad_out if shares is None else shares, job.index, job.grad_src, job.padded
        )


@inline
def _row(source: Values, order: Indices, place: int, limit: int, width: int, left: int) -> Vec:
    """A vector of the row at `place`. The same columns of a later row are fetched meanwhile."""
    coming = min(place + _ROWS_AHEAD, limit - 1)
    prefetch(source + row_at(order, coming) * width, lanes_of(source))
    return load(source + row_at(order, place) * width, left, 0)


@inline
def _fold_band(
    rule: int, source: Values, order: Indices, start: int, end: int, limit: int, width: int,
    left: int, counting_ties: bool, value: Vec, count: Vec,
) -> tuple[Vec, Vec]:  # fmt: skip
    """Fold one vector of some rows, in registers, into a value and a count."""
    if not rule & EXTREME:
        for place in range(start, start if rule & UNREAD else end):
            value += widen(_row(source, order, place, limit, width, left))
        return value, count + (end - start)
    minimum = rule & MINIMUM != 0
    best = load(source, 0, lowest(source))
    for place in range(start, end):
        best = higher(mirror(_row(source, order, place, limit, width, left), minimum), best)
    ties = like(best, 1)
    if counting_ties:
        ties, extreme = like(best, 0), mirror(best, minimum)
        for place in range(start, end):
            contender = load(source + row_at(order, place) * width, left, 0)
            ties += select(wins(contender, extreme), like(best, 1), 0)
    return contest(value, count, widen(best), widen(ties))


@inline
def _hand_back(
    rule: int, source: Values, grad_src: Values, order: Indices, start: int, end: int, width: int,
    result: Vec, share: Vec, bypass: bool,
) -> None:  # fmt: skip
    """One whole vector of the gradient of each row of a group."""
    lanes, zero = lanes_of(source), load(source, 0, 0)
    extreme, grad = like(zero, result), like(zero, share)
    for place in range(start, end):
        at = row_at(order, place) * width
        won = grad
        if rule & EXTREME:
            won = select(wins(load(source + at, lanes, 0), extreme), grad, 0)
        stream(grad_src + at, lanes, won, bypass)


@kernel_in_two_widths
def _fold_rows(
    work: Work, chunks: Indices, chunk_count: int, offsets: Indices, order: Indices,
    rule: int, size: int, rows: int, width: int, src: Values, base: Values, out: Values,
    grad_out: Values, grad_base: Values, shares: Values, partials: Wides, parts: int, merging: bool,
    values: Wides, counts: Wides, grad_src: Values, bypass: bool,
) -> None:  # fmt: skip
    """A thread owns a tile of columns in whole groups, or in a part of a long one.

    A part leaves its value and count in `partials`. When `merging`, a chunk's places are those.
    """
    lanes, tiles = lanes_of(src), (width + _TILE - 1) // _TILE
    # Rows wider than a vector go a few at a time, so that memory is read almost in order.
    band = _PART_ROWS if (width <= lanes or rule & UNREAD) and not rule & EXTREME else _BAND_ROWS
    has_shortcut = not (merging or (rule & MEAN != 0 and rule & INCLUDE_SELF != 0))
    for number in claims(work):
        left = number % tiles * _TILE
        span = min(_TILE, width - left)
        chunk = chunks + number // tiles % chunk_count * FIELDS
        plane = number // tiles // chunk_count
        source = src + (plane * rows * width + left)
        partial = partials + (plane * parts * 2 * width + left)
        for group in range(chunk[FIRST_GROUP], chunk[END_GROUP]):
            start, end = places_of(chunk, offsets, 0, group)
            if width <= _PREFETCHED_COLUMNS:
                read_positions_ahead(base, grad_out, (plane * size + group) * width, width)
            if order:
                read_ahead(order + start, min(end - start, _ROWS_AHEAD))
            if has_shortcut and end - start == 1 and chunk[PART] == WHOLE:
                for j in range(0, span, lanes):
                    at, row = (plane * size + group) * width + left + j, load(src, 0, 0)
                    if not rule & UNREAD:
                        row = _row(source + j, order, start, chunk[END_PLACE], width, span - j)
                    alone, grad = finish_one(
                        rule, row, at, span - j, base, out, grad_out, grad_base
                    )
                    if shares:
                        store(shares + at, span - j, grad)
                    elif grad_src:
                        _hand_back(
                            rule, source + j, grad_src + (plane * rows * width + left + j),
                            order, start, end, width, alone, grad, bypass,
                        )  # fmt: skip
                continue
            step = band
            if merging:
                start, end, step = chunk[FIRST_PLACE], chunk[END_PLACE], 1
            for first in range(start, max(end, start + 1), step):
                last = min(first + step, end)
                for j in range(0, span, lanes):
                    count = load(counts, 0, 0)
                    value = like(count, lowest(src) if rule & EXTREME else 0)
                    if first > start:
                        value, count = load(values + j, lanes, 0), load(counts + j, lanes, 0)
                    if merging:
                        other = load(partial + (2 * first * width + j), span - j, 0)
                        weight = load(partial + ((2 * first + 1) * width + j), span - j, 0)
                        value, count = combine(rule, value, count, other, weight)
                    elif first < last:
                        value, count = _fold_band(
                            rule, source + j, order, first, last, chunk[END_PLACE], width,
                            span - j, bool(grad_out), value, count,
                        )  # fmt: skip

                    if last < end:
                        store(values + j, lanes, value)
                        store(counts + j, lanes, count)
                    elif chunk[PART] != WHOLE and not merging:
                        store(partial + (2 * chunk[PART] * width + j), span - j, value)
                        store(partial + ((2 * chunk[PART] + 1) * width + j), span - j, count)
                    else:
                        at = (plane * size + group) * width + left + j
                        result, share = finish(
                            rule, value, count, at, span - j, base, out, grad_out, grad_base
                        )
                        if shares:
                            store(shares + at, span - j, share)
                        elif grad_src:
                            _hand_back(
                                rule, source + j, grad_src + (plane * rows * width + left + j),
                                order, offsets[group], offsets[group + 1], width, result, share,
                                bypass,
                            )  # fmt: skip


@kernel_in_two_widths
def _reward_winners(
    work: Work, positions: Indices, src: Values, out: Values, shares: Values, grad_src: Values,
    rows: int, size: int, count: int, width: int, per_chunk: int, bypass: bool,
) -> None:  # fmt: skip
    """The gradient of max and min. A thread owns rows of `grad_src`."""
    lanes, lead = lanes_of(src), min(width, _PREFETCHED_COLUMNS)
    for chunk in claims(work):
        start = chunk * per_chunk
        plane, i = start // count, start % count
        for row in range(start, min(start + per_chunk, rows)):
            if i + _ROWS_AHEAD < count:
                coming = (plane * size + positions[i + _ROWS_AHEAD]) * width
                prefetch(out + coming, lead)
                prefetch(shares + coming, lead)
            at, here = (plane * size + positions[i]) * width, row * width
            for j in range(0, width, lanes):
                value = load(src + (here + j), width - j, 0)
                won = wins(value, load(out + (at + j), width - j, 0))
                grad = select(won, load(shares + (at + j), width - j, 0), 0)
                stream(grad_src + (here + j), width - j, grad, bypass)
            i += 1
            if i == count:
                plane, i = plane + 1, 0
