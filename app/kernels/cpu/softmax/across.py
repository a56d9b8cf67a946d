"""Softmax down the columns of groups of rows. Vectors lie across the slices."""

import math

from app.kernels.cpu.lang import (
    Indices,
    Reals,
    Values,
    Wides,
    Work,
    claims,
    kernel_in_two_widths,
    lanes_of,
    like,
    load,
    prefetch,
    store,
    widen,
)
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
from app.kernels.cpu.softmax.formulas import (
    PULL,
    RESUME,
    RUN,
    SUMMARY,
    TIES,
    TOP,
    TOTAL,
    absorb,
    emit,
    factors,
    origin,
    raised_top,
)
from app.kernels.interface import GRADIENT, LOG, SAVED

_ELEMENTS_AHEAD = 512
_MOST_ROWS_AHEAD = 48


@kernel_in_two_widths
def softmax_across(
    work: Work, chunks: Indices, offsets: Indices, length: int, form: int,
    x: Values, grad_out: Values, out: Values, grad_x: Values, summaries: Wides,
    order: Indices, width: int, tile: int, pitch: int,
    values: Reals, grads: Reals, terms: Reals, columns: Reals,
) -> None:  # fmt: skip
    """A thread owns a tile of columns in whole groups, or in a part of a long one.

    The tile is copied into rows `pitch` apart, so that memory is read and written row by row, once,
    however far apart the rows lie. `columns` holds four numbers for each column.
    """
    tiles = (width + tile - 1) // tile
    tops, scales, log_sums, pulls = (
        columns,
        columns + pitch,
        columns + 2 * pitch,
        columns + 3 * pitch,
    )
    ahead = min(_ELEMENTS_AHEAD // tile + 1, _MOST_ROWS_AHEAD)
    lanes, zero = lanes_of(x), load(x, 0, 0)
    for number in claims(work):
        chunk = chunks + number // tiles * FIELDS
        left = number % tiles * tile
        span = min(tile, width - left)
        summary = summaries + (chunk[PART] * SUMMARY * width + left)
        for group in range(chunk[FIRST_GROUP], chunk[END_GROUP]):
            start, end = places_of(chunk, offsets, length, group)
            rows = end - start

            for row in range(rows):
                if start + row + ahead < chunk[END_PLACE]:
                    coming = row_at(order, start + row + ahead) * width + left
                    prefetch(x + coming, span)
                    if form & GRADIENT:
                        prefetch(grad_out + coming, span)
                at = row_at(order, start + row) * width + left
                for j in range(0, span, lanes):
                    store(values + (row * pitch + j), lanes, load(x + (at + j), span - j, 0))
                    if form & GRADIENT:
                        grad = load(grad_out + (at + j), span - j, 0)
                        store(grads + (row * pitch + j), lanes, grad)

            for j in range(0, span, lanes):
                peak = zero
                if form & RESUME:
                    peak = like(zero, load(summary + (TOP * width + j), span - j, 0))
                elif not form & SAVED:
                    peak = like(zero, -math.inf)
                    for row in range(rows):
                        peak = raised_top(load(values + (row * pitch + j), lanes, 0), peak)
                top = origin(peak)

                total = ties = pull = widen(zero)
                for run in range(0, rows, RUN):
                    run_total = run_ties = run_pull = zero
                    for row in range(run, min(run + RUN, rows)):
                        value = load(values + (row * pitch + j), lanes, 0)
                        grad = (
                            load(grads + (row * pitch + j), lanes, 0) if form & GRADIENT else zero
                        )
                        term, run_total, run_ties, run_pull = absorb(
                            form, value, grad, top, run_total, run_ties, run_pull
                        )
                        store(terms + (row * pitch + j), lanes, term)
                    total += widen(run_total)
                    ties += widen(run_ties)
                    pull += widen(run_pull)

                if form & RESUME:
                    total = load(summary + (TOTAL * width + j), span - j, 0)
                    ties = load(summary + (TIES * width + j), span - j, 0)
                    pull = load(summary + (PULL * width + j), span - j, 0)
                elif chunk[PART] != WHOLE:
                    store(summary + (TOP * width + j), span - j, peak)
                    store(summary + (TOTAL * width + j), span - j, total)
                    store(summary + (TIES * width + j), span - j, ties)
                    store(summary + (PULL * width + j), span - j, pull)
                scale, log_sum, pull = factors(form, total, ties, pull)
                store(tops + j, lanes, top)
                store(scales + j, lanes, scale)
                store(log_sums + j, lanes, log_sum)
                store(pulls + j, lanes, pull)

            if chunk[PART] != WHOLE and not form & RESUME:
                continue
            for row in range(rows):
                at = row_at(order, start + row) * width + left
                for j in range(0, span, lanes):
                    here = row * pitch + j
                    emit(
                        form,
                        load(values + here, lanes, 0) if form & LOG else zero,
                        load(terms + here, lanes, 0),
                        load(grads + here, lanes, 0) if form & GRADIENT else zero,
                        load(tops + j, lanes, 0), load(scales + j, lanes, 0),
                        load(log_sums + j, lanes, 0), load(pulls + j, lanes, 0),
                        out, grad_x, at + j, span - j,
                    )  # fmt: skip
