"""Message passing: weighted sums of gathered rows, and their dot products with the target's row.

Each gathered row is read once for both, and asked for early. Products and sums are in float64.
"""

from functools import partial

import numpy as np

from app.kernels.cpu import grouping, schedule
from app.kernels.cpu.lang import (
    LINE_LANES,
    Indices,
    Local,
    Values,
    Vec,
    Wides,
    Work,
    claims,
    inline,
    kernel_on_lines,
    load,
    multiply_add,
    prefetch,
    store,
    sum_across,
    widen,
)
from app.kernels.cpu.scanning import row_at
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
from app.kernels.cpu.team import Team, rows_in_chunk
from app.kernels.interface import Messages
from app.tensors import FLOAT64, pieces

# Short enough that a float64 sum does not drift.
_PART_EDGES = 2048
# The edges whose rows are summed in registers, one vector of columns after another.
_BAND = 8
_AHEAD = 16
# A power of two that holds a band and the edges ahead of it.
_RING = 32
# The processor follows more weights than this by itself.
_PREFETCHED_HEADS = 64


def pass_messages(team: Team, job: Messages) -> None:
    rows, heads, depth = job.x.shape
    width = heads * depth
    offsets, order = grouping.by_index(team, job.targets, job.size, padded=False)
    plan = schedule.of_groups(team, offsets, rows_in_chunk(width // 4 + 4), _PART_EDGES)
    sources = job.sources
    if order is not None:
        # Read through the order, each would cost the kernel one more cache miss.
        in_order = partial(grouping.taken, team, sources, order)
        sources = team.memos.recall(sources, "in order", in_order, also=(order,))
    partials = team.empty((len(plan.parts), width), FLOAT64)
    weight_step = heads if job.weight is not None and len(job.weight) > 1 else 0
    # Heads of one element lie side by side in a vector, as one run.
    runs, length = (heads, depth) if depth > 1 else (1, heads)
    team.launch(
        _pass_messages, len(plan.chunks), plan.chunks, offsets, order, sources, job.x, rows,
        job.weight, weight_step, job.out, partials, job.partner, job.products, heads, runs, length,
        Local(_RING), Local(_RING), Local(runs * pieces(length, LINE_LANES) * LINE_LANES),
        Local(LINE_LANES),
    )  # fmt: skip
    if job.out is not None and len(plan.parts):
        split = plan.merges[:, FIRST_GROUP]
        job.out.reshape(-1, width)[split] = np.add.reduceat(partials, plan.first_parts)


@inline
def _gathered(columns: Values, starts: Indices, place: int, left: int) -> Vec:
    """A vector of the row at `place`. The same columns of a later row are fetched meanwhile."""
    coming = columns + starts[place + _AHEAD & _RING - 1]
    prefetch(coming, 1)
    if left < LINE_LANES:
        prefetch(coming + (left - 1), 1)
    return widen(load(columns + starts[place & _RING - 1], left, 0))


@kernel_on_lines
def _pass_messages(
    work: Work, chunks: Indices, offsets: Indices, order: Indices, sources: Indices,
    x: Values, rows: int, weight: Values, weight_step: int, out: Values, partials: Wides,
    partner: Values, products: Values, heads: int, runs: int, length: int,
    edges: Indices, starts: Indices, sums: Wides, dots: Wides,
) -> None:  # fmt: skip
    """A thread owns whole targets, or a part of a busy one's edges, whose sums go to `partials`.

    `sources` goes by place. `edges` and `starts` are rings with the coming places' edges, and where
    their rows start. Near a chunk's end `starts` holds junk ahead, which is only ever prefetched.
    """
    width, zero = runs * length, load(sums, 0, 0)
    for number in claims(work):
        chunk = chunks + number * FIELDS
        staged, limit = chunk[FIRST_PLACE], chunk[END_PLACE]
        for group in range(chunk[FIRST_GROUP], chunk[END_GROUP]):
            start, end = places_of(chunk, offsets, 0, group)
            for first in range(start, max(end, start + 1), _BAND):
                last = min(first + _BAND, end)
                while staged < min(last + _AHEAD, limit):
                    edge = row_at(order, staged)
                    if order:
                        prefetch(weight + edge * weight_step, min(weight_step, _PREFETCHED_HEADS))
                        if products:
                            prefetch(products + edge * heads, min(heads, _PREFETCHED_HEADS))
                    slot, source = staged & _RING - 1, sources[staged]
                    edges[slot], starts[slot] = edge, (source + (source >> 63 & rows)) * width
                    staged += 1

                held = sums
                for run in range(runs):
                    for j in range(0, length, LINE_LANES):
                        column, left = run * length + j, min(length - j, LINE_LANES)
                        total = load(held, LINE_LANES, 0) if first > start else zero
                        own = zero
                        if products:
                            own = widen(load(partner + (group * width + column), left, 0))

                        # One loop for each kind of work, as a branch inside would slow them all.
                        if runs < heads:
                            for place in range(first, last):
                                value = _gathered(x + column, starts, place, left)
                                edge = edges[place & _RING - 1]
                                if out:
                                    factors = load(weight + (edge * weight_step + j), left, 0)
                                    total = multiply_add(value, factors, total)
                                if products:
                                    store(products + (edge * heads + j), left, value * own)
                        elif products:
                            for place in range(first, last):
                                value = _gathered(x + column, starts, place, left)
                                edge = edges[place & _RING - 1]
                                if out:
                                    factor = weight[edge * weight_step + run]
                                    total = multiply_add(value, factor, total)
                                dot = sum_across(value * own)
                                if j > 0:
                                    dot += dots[place - first]
                                if j + left < length:
                                    dots[place - first] = dot
                                else:
                                    products[edge * heads + run] = dot
                        else:
                            for place in range(first, last):
                                value = _gathered(x + column, starts, place, left)
                                factor = weight[edges[place & _RING - 1] * weight_step + run]
                                total = multiply_add(value, factor, total)

                        if last < end:
                            store(held, LINE_LANES, total)
                        elif chunk[PART] != WHOLE:
                            store(partials + (chunk[PART] * width + column), left, total)
                        elif out:
                            store(out + (group * width + column), left, total)
                        held = held + LINE_LANES
