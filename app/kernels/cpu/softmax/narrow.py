"""Softmax down the columns of groups of rows, where a row fits in one vector."""

import math

from app.kernels.cpu.lang import (
    LANES,
    Indices,
    Reals,
    Values,
    Vec,
    Wides,
    Work,
    claims,
    in_wide_vectors,
    inline,
    kernel,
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
    emit,
    factors,
    origin,
    raised_top,
    tally,
    term_of,
)
from app.kernels.interface import GRADIENT, LOG, SAVED

# Short groups are gathered up to this many rows, so that `exp` can take several rows at once.
BATCH_ROWS = 128


@inline
def _find_terms(
    form: int, x: Values, grad_out: Values, order: Indices, width: int, coming: int, limit: int,
    rows: int, values: Reals, tops: Reals, terms: Reals,
) -> None:  # fmt: skip
    """The arithmetic here leaves the memory idle, so the rows from `coming` on are fetched."""
    wide_values, wide_tops = in_wide_vectors(values), in_wide_vectors(tops)
    lanes, count = lanes_of(wide_values), rows * LANES
    for first in range(0, rows, lanes // LANES):
        i = first * LANES
        for row in range(lanes // LANES):
            at = row_at(order, min(coming + first + row, limit - 1)) * width
            prefetch(x + at, 1)
            prefetch((grad_out if form & GRADIENT else x) + at, 1)
        value, top = load(wide_values + i, count - i, 0), load(wide_tops + i, count - i, 0)
        store(in_wide_vectors(terms) + i, lanes, term_of(form, value, top))


@inline
def _finish(
    form: int, chunk: Indices, offsets: Indices, length: int, first: int, following: int,
    grad_out: Values, out: Values, grad_x: Values, summary: Wides, order: Indices, width: int,
    size: int, values: Reals, tops: Reals, terms: Reals, peak: Vec,
) -> None:  # fmt: skip
    """Sums the terms of a batch's groups, and writes their results or a part's summary."""
    zero, base = like(peak, 0), places_of(chunk, offsets, length, first)[0]
    limit = chunk[END_PLACE] * width
    for group in range(first, following):
        start, end = places_of(chunk, offsets, length, group)
        top = load(tops + (start - base) * LANES, LANES, 0)
        total = ties = pull = widen(zero)
        for run in range(start, end, RUN):
            run_total = run_ties = run_pull = zero
            for place in range(run, min(run + RUN, end)):
                at, here = row_at(order, place) * width, (place - base) * LANES
                run_total, run_ties, run_pull = tally(
                    form, load(values + here, LANES, 0), load(terms + here, LANES, 0),
                    load(grad_out + at, size - at, 0) if form & GRADIENT else zero,
                    top, run_total, run_ties, run_pull,
                )  # fmt: skip
            total += widen(run_total)
            ties += widen(run_ties)
            pull += widen(run_pull)

        if form & RESUME:
            total = load(summary + TOTAL * width, width, 0)
            ties = load(summary + TIES * width, width, 0)
            pull = load(summary + PULL * width, width, 0)
        elif chunk[PART] != WHOLE:
            store(summary + TOP * width, width, peak)
            store(summary + TOTAL * width, width, total)
            store(summary + TIES * width, width, ties)
            store(summary + PULL * width, width, pull)
            continue

        found = factors(form, total, ties, pull)
        scale, log_sum, mean = like(zero, found[0]), like(zero, found[1]), like(zero, found[2])
        for place in range(start, end):
            at, here = row_at(order, place) * width, (place - base) * LANES
            emit(
                form, load(values + here, LANES, 0), load(terms + here, LANES, 0),
                load(grad_out + at, size - at, 0) if form & GRADIENT else zero,
                top, scale, log_sum, mean, out, grad_x, at, width if order else limit - at,
            )  # fmt: skip


@kernel
def softmax_narrow(
    work: Work, chunks: Indices, offsets: Indices, length: int, form: int,
    x: Values, grad_out: Values, out: Values, grad_x: Values, summaries: Wides,
    order: Indices, width: int, size: int, values: Reals, tops: Reals, terms: Reals,
) -> None:  # fmt: skip
    """A thread owns whole groups, or a part of a long one.

    Masked accesses are slow, so spare lanes run on into the next rows. What they write there is
    overwritten in turn, which holds only while the rows come in order.
    """
    zero = load(x, 0, 0)
    for number in claims(work):
        chunk = chunks + number * FIELDS
        summary, limit = summaries + chunk[PART] * SUMMARY * width, chunk[END_PLACE]
        following, peak = chunk[FIRST_GROUP], zero
        while following < chunk[END_GROUP]:
            first = following
            base = stop = places_of(chunk, offsets, length, first)[0]
            while following < chunk[END_GROUP]:
                start, end = places_of(chunk, offsets, length, following)
                if following > first and end - base > BATCH_ROWS:
                    break
                peak = like(zero, -math.inf)
                for place in range(start, end):
                    at = row_at(order, place) * width
                    value = load(x + at, size - at, 0)
                    store(values + (place - base) * LANES, LANES, value)
                    peak = raised_top(value, peak)
                if form & RESUME:
                    peak = like(zero, load(summary + TOP * width, width, 0))
                elif form & SAVED:
                    peak = zero
                for place in range(start, end):
                    store(tops + (place - base) * LANES, LANES, origin(peak))
                following, stop = following + 1, end
            _find_terms(
                form, x, grad_out, order, width, stop, limit, stop - base, values, tops, terms
            )

            # With these bits known to the compiler, it drops their tests from the loops over rows.
            rest = (
                chunk, offsets, length, first, following, grad_out, out, grad_x, summary,
                order, width, size, values, tops, terms, peak,
            )  # fmt: skip
            if form & LOG:
                _finish(form | LOG, *rest)
            elif form & GRADIENT:
                _finish(form & ~LOG | GRADIENT, *rest)
            else:
                _finish(form & ~(LOG | GRADIENT), *rest)
