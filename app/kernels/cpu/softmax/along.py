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
    first_lane,
    inline,
    kernel_in_two_widths,
    lanes_of,
    like,
    load,
    max_across,
    narrow,
    prefetch,
    store,
    sum_across,
    to_border,
    widen,
)
from app.kernels.cpu.schedule import END_GROUP, FIELDS, FIRST_GROUP, PART, WHOLE, places_of
from app.kernels.cpu.softmax.formulas import (
    PULL,
    RESUME,
    RUN,
    STREAMING,
    SUMMARY,
    TIES,
    TOP,
    TOTAL,
    absorb,
    emit,
    factors,
    neutral,
    origin,
    raised_top,
)
from app.kernels.cpu.softmax.short import SHORT, abreast, longest_of
from app.kernels.interface import GRADIENT, LOG, SAVED

_GRADIENT_AHEAD = 512


@inline
def _top(x: Values, count: int) -> float:
    top = load(x, 0, -math.inf)
    for i in range(0, count, lanes_of(x)):
        top = raised_top(load(x + i, count - i, -math.inf), top)
    peak: float = max_across(top)
    return peak


@inline
def _sums(
    form: int, x: Values, grad_out: Values, count: int, top: Vec, terms: Reals
) -> tuple[float, float, float]:
    lanes, zero = lanes_of(x), like(top, 0)
    total = ties = pull = 0.0
    for run in range(0, count, RUN * lanes):
        run_total = run_ties = run_pull = zero
        for i in range(run, min(run + RUN * lanes, count), lanes):
            # The arithmetic here leaves the memory idle, so fetch the next slice meanwhile.
            prefetch(x + (count + i), lanes)
            value = load(x + i, count - i, neutral(form))
            grad = zero
            if form & GRADIENT:
                prefetch(grad_out + (i + _GRADIENT_AHEAD), lanes)
                grad = load(grad_out + i, count - i, 0)
            term, run_total, run_ties, run_pull = absorb(
                form, value, grad, top, run_total, run_ties, run_pull
            )
            store(terms + i, lanes, term)
        total += sum_across(widen(run_total))
        if form & LOG:
            ties += sum_across(run_ties)
        if form & GRADIENT:
            pull += sum_across(widen(run_pull))
    return total, ties, pull


@kernel_in_two_widths
def softmax_along(
    work: Work, chunks: Indices, offsets: Indices, length: int, form: int,
    x: Values, grad_out: Values, out: Values, grad_x: Values, summaries: Wides, terms: Reals,
) -> None:  # fmt: skip
    """A thread owns whole slices, or a part of a long one, whose terms fit in `terms`."""
    lanes, zero = lanes_of(x), load(x, 0, 0)
    for number in claims(work):
        chunk = chunks + number * FIELDS
        summary = summaries + chunk[PART] * SUMMARY
        done = looked_at = chunk[FIRST_GROUP]
        for group in range(chunk[FIRST_GROUP], chunk[END_GROUP]):
            if lanes == LANES and looked_at == group <= chunk[END_GROUP] - lanes:
                looked_at += lanes
                longest = longest_of(chunk, offsets, length, group, lanes)
                if longest <= SHORT:
                    abreast(
                        form, chunk, offsets, length, group, longest, x, grad_out, out, grad_x,
                        terms,
                    )  # fmt: skip
                    done = looked_at
            if group < done:
                continue
            start, end = places_of(chunk, offsets, length, group)
            count = end - start
            values, grads = x + start, grad_out + start

            peak = 0.0
            if form & RESUME:
                peak = summary[TOP]
            elif not form & SAVED:
                peak = _top(values, count)
            top = origin(like(zero, peak))
            total, ties, pull = _sums(form, values, grads, count, top, terms)
            if form & RESUME:
                total, ties, pull = summary[TOTAL], summary[TIES], summary[PULL]
            elif chunk[PART] != WHOLE:
                summary[TOP], summary[TOTAL], summary[TIES], summary[PULL] = peak, total, ties, pull
                continue

            found = factors(form, narrow(total), narrow(ties), narrow(pull))
            scale, log_sum = like(zero, first_lane(found[0])), like(zero, first_lane(found[1]))
            mean = like(zero, first_lane(found[2]))
            i, step = 0, to_border((out if out else grad_x) + start) if form & STREAMING else lanes
            while i < count:
                left = min(step, count - i)
                emit(
                    form,
                    load(values + i, left, 0) if form & LOG else zero,
                    load(terms + i, lanes, 0),
                    load(grads + i, left, 0) if form & GRADIENT else zero,
                    top, scale, log_sum, mean, out, grad_x, start + i, left,
                )  # fmt: skip
                i, step = i + step, lanes
