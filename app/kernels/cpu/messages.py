"""Message passing: weighted sums of gathered rows, and the dot products of each edge's two rows.

Products and sums are in float64. Both kernels mostly wait for rows, so they ask for them early.
"""

import numpy as np

from app.kernels.cpu import grouping, schedule
from app.kernels.cpu.grouping import row_at
from app.kernels.cpu.lang import (
    LANES,
    Indices,
    Local,
    Values,
    Wides,
    Work,
    claims,
    inline,
    kernel,
    load,
    multiply_add,
    prefetch,
    store,
    sum_across,
    widen,
)
from app.kernels.cpu.schedule import (
    END_GROUP,
    END_PLACE,
    FIELDS,
    FIRST_GROUP,
    PART,
    WHOLE,
    places_of,
)
from app.kernels.cpu.team import Team, rows_in_chunk
from app.kernels.interface import Edges
from app.tensors import FLOAT64, Array, pieces

# Short enough that a float64 sum does not drift.
_PART_EDGES = 2048
_EDGES_AHEAD = 16
# The processor follows a longer row by itself.
_PREFETCHED_COLUMNS = 128


def pool(team: Team, x: Array, edges: Edges, weight: Array, out: Array) -> None:
    size, heads, depth = out.shape
    width = heads * depth
    offsets, order = grouping.by_index(team, edges.targets, size, padded=False)
    plan = schedule.of_groups(team, offsets, rows_in_chunk(max(width, LANES)), _PART_EDGES)
    partials = team.empty((len(plan.parts), width), FLOAT64)
    team.launch(
        _pool, len(plan.chunks), plan.chunks, offsets, order, edges.sources, x, len(x), weight,
        heads if len(weight) > 1 else 0, heads, depth, out, partials,
        Local(heads * _pitch_of(depth) + 2 * LANES),
    )  # fmt: skip
    if len(plan.parts):
        split = plan.parts[plan.first_parts, FIRST_GROUP]
        out.reshape(size, width)[split] = np.add.reduceat(partials, plan.first_parts)


def products(team: Team, x: Array, edges: Edges, y: Array, out: Array) -> None:
    _, heads, depth = x.shape
    per_chunk = rows_in_chunk(max(heads * depth, LANES))
    team.launch(
        _products, pieces(len(out), per_chunk), x, len(x), edges.sources, y, len(y), edges.targets,
        out, len(out), per_chunk, heads, depth,
    )  # fmt: skip


def _pitch_of(depth: int) -> int:
    """The room for one head's sums: whole vectors, unless each head is a lane."""
    return (depth + LANES - 1) // LANES * LANES if depth > 1 else 1


_pitch = inline(_pitch_of)


@inline
def _row(rows: Values, count: int, width: int, index: int) -> Values:
    return rows + (index + (index >> 63 & count)) * width


@inline
def _add_message(sums: Wides, row: Values, weights: Values, heads: int, depth: int) -> None:
    if depth > 1:
        for head in range(heads):
            factor, into, part = weights[head], sums + head * _pitch(depth), row + head * depth
            for j in range(0, depth, LANES):
                value = widen(load(part + j, depth - j, 0))
                store(into + j, LANES, multiply_add(value, factor, load(into + j, LANES, 0)))
    else:
        for j in range(0, heads, LANES):
            value, factors = widen(load(row + j, heads - j, 0)), load(weights + j, heads - j, 0)
            store(sums + j, LANES, multiply_add(value, factors, load(sums + j, LANES, 0)))


@kernel
def _pool(
    work: Work, chunks: Indices, offsets: Indices, order: Indices, sources: Indices,
    x: Values, rows: int, weight: Values, weight_step: int, heads: int, depth: int,
    out: Values, partials: Wides, sums: Wides,
) -> None:  # fmt: skip
    """A thread owns whole targets, or a part of a busy one's edges, whose sums go to `partials`."""
    width = heads * depth
    lead = min(width, _PREFETCHED_COLUMNS)
    runs, length = (heads, depth) if depth > 1 else (1, heads)
    for number in claims(work):
        chunk = chunks + number * FIELDS
        last = chunk[END_PLACE] - 1
        for group in range(chunk[FIRST_GROUP], chunk[END_GROUP]):
            for j in range(0, heads * _pitch(depth), LANES):
                store(sums + j, LANES, 0)
            start, end = places_of(chunk, offsets, 0, group)
            for place in range(start, end):
                if order:
                    distant = order[min(place + 2 * _EDGES_AHEAD, last)]
                    prefetch(sources + distant, 1)
                    prefetch(weight + distant * weight_step, min(heads, _PREFETCHED_COLUMNS))
                coming = sources[row_at(order, min(place + _EDGES_AHEAD, last))]
                prefetch(_row(x, rows, width, coming), lead)
                edge = row_at(order, place)
                row = _row(x, rows, width, sources[edge])
                _add_message(sums, row, weight + edge * weight_step, heads, depth)

            for run in range(runs):
                for j in range(0, length, LANES):
                    total, at = load(sums + (run * _pitch(depth) + j), LANES, 0), run * length + j
                    if chunk[PART] == WHOLE:
                        store(out + (group * width + at), length - j, total)
                    else:
                        store(partials + (chunk[PART] * width + at), length - j, total)


@kernel
def _products(
    work: Work, x: Values, x_rows: int, sources: Indices, y: Values, y_rows: int, targets: Indices,
    out: Values, count: int, per_chunk: int, heads: int, depth: int,
) -> None:  # fmt: skip
    """A thread owns edges."""
    width = heads * depth
    lead = min(width, _PREFETCHED_COLUMNS)
    for chunk in claims(work):
        for edge in range(chunk * per_chunk, min((chunk + 1) * per_chunk, count)):
            coming = min(edge + _EDGES_AHEAD, count - 1)
            prefetch(_row(x, x_rows, width, sources[coming]), lead)
            if targets[coming] != targets[max(coming - 1, 0)]:
                prefetch(_row(y, y_rows, width, targets[coming]), lead)
            a, b = _row(x, x_rows, width, sources[edge]), _row(y, y_rows, width, targets[edge])
            into = out + edge * heads
            if depth == 1:
                for j in range(0, heads, LANES):
                    store(
                        into + j, heads - j, load(a + j, heads - j, 0) * load(b + j, heads - j, 0)
                    )
                continue
            for head in range(heads):
                total, end = widen(load(x, 0, 0)), (head + 1) * depth
                for j in range(head * depth, end, LANES):
                    value = widen(load(a + j, end - j, 0))
                    total = multiply_add(value, load(b + j, end - j, 0), total)
                into[head] = sum_across(total)
