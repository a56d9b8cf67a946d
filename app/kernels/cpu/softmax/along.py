"""Softmax over runs of neighbouring elements. Vectors lie along the slice."""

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
    inline,
    kernel,
    like,
    load,
    max_across,
    prefetch,
    store,
    sum_across,
    to_border,
    widen,
)
from app.kernels.cpu.schedule import END_GROUP, FIELDS, FIRST_GROUP, PART, WHOLE, places_of
from app.kernels.cpu.softmax.formulas import (
    GRADIENT,
    LOG,
    PULL,
    RESUME,
    RUN,
    SAVED,
    STREAMING,
    SUMMARY,
    TIES,
    TOP,
    TOTAL,
    absorb,
    emit,
    factors,
    higher,
    neutral,
    origin,
)


@inline
def _top(x: Values, count: int) -> Vec:
    first = second = load(x, 0, -math.inf)
    for i in range(0, count, 2 * LANES):
        first = higher(load(x + i, count - i, -math.inf), first)
        if i + LANES < count:
            second = higher(load(x + (i + LANES), count - i - LANES, -math.inf), second)
    return max_across(higher(first, second))


@inline
def _sums(
    form: int, x: Values, grad_out: Values, count: int, top: Vec, terms: Reals
) -> tuple[Vec, Vec, Vec]:
    zero = like(top, 0)
    total = ties = pull = widen(zero)
    for run in range(0, count, RUN * LANES):
        end = min(run + RUN * LANES, count)
        # The arithmetic here leaves the memory idle, so fetch the next slice meanwhile.
        prefetch(x + (count + run), end - run)
        run_total = run_ties = run_pull = zero
        for i in range(run, end, LANES):
            value = load(x + i, count - i, neutral(form))
            grad = load(grad_out + i, count - i, 0) if form & GRADIENT else zero
            term, run_total, run_ties, run_pull = absorb(
                form, value, grad, top, run_total, run_ties, run_pull
            )
            store(terms + i, LANES, term)
        total += widen(run_total)
        ties += widen(run_ties)
        pull += widen(run_pull)
    return sum_across(total), sum_across(ties), sum_across(pull)


@kernel
def softmax_along(
    work: Work, chunks: Indices, offsets: Indices, length: int, form: int,
    x: Values, grad_out: Values, out: Values, grad_x: Values, summaries: Wides, terms: Reals,
) -> None:  # fmt: skip
    """A thread owns whole slices, or a part of a long one, whose terms fit in `terms`."""
    for number in claims(work):
        chunk = chunks + number * FIELDS
        summary = summaries + chunk[PART] * SUMMARY
        for group in range(chunk[FIRST_GROUP], chunk[END_GROUP]):
            start, end = places_of(chunk, offsets, length, group)
            count = end - start
            values, grads = x + start, grad_out + start

            zero = peak = load(x, 0, 0)
            if form & RESUME:
                peak = like(zero, summary[TOP])
            elif not form & SAVED:
                peak = _top(values, count)
            top = origin(peak)
            total, ties, pull = _sums(form, values, grads, count, top, terms)

            if form & RESUME:
                total = like(total, summary[TOTAL])
                ties, pull = like(total, summary[TIES]), like(total, summary[PULL])
            elif chunk[PART] != WHOLE:
                store(summary + TOP, 1, peak)
                store(summary + TOTAL, 1, total)
                store(summary + TIES, 1, ties)
                store(summary + PULL, 1, pull)
                continue

            wide_scale, wide_log_sum, wide_pull = factors(form, total, ties, pull)
            scale, log_sum = like(zero, wide_scale), like(zero, wide_log_sum)
            mean = like(zero, wide_pull)
            i, step = 0, to_border((out if out else grad_x) + start) if form & STREAMING else LANES
            while i < count:
                left = min(step, count - i)
                value = load(values + i, left, 0) if form & LOG else zero
                grad = load(grads + i, left, 0) if form & GRADIENT else zero
                term = load(terms + i, LANES, 0)
                emit(
                    form, value, term, grad, top, scale, log_sum, mean, out, grad_x, start + i, left
                )
                i, step = i + step, LANES
