"""Softmax over several short slices at once, each in a lane of its own.

A vector along such a slice would be mostly empty, and would wait for its sums across the lanes.
"""

import math

from app.kernels.cpu.lang import (
    Indices,
    Reals,
    Values,
    Vec,
    inline,
    lanes_of,
    like,
    load,
    store,
    widen,
)
from app.kernels.cpu.schedule import places_of
from app.kernels.cpu.softmax.formulas import (
    STREAMING,
    absorb,
    emit,
    factors,
    neutral,
    origin,
    raised_top,
)
from app.kernels.interface import GRADIENT, SAVED

# For longer slices of uneven length, the copying costs as much as it saves.
SHORT = 8
# The vectors that `abreast` needs: values, gradients and terms.
HELD_VECTORS = 3 * SHORT


@inline
def longest_of(chunk: Indices, offsets: Indices, length: int, first: int, count: int) -> int:
    longest = 0
    for group in range(first, first + count):
        start, end = places_of(chunk, offsets, length, group)
        longest = max(longest, end - start)
    return longest


@inline
def _sums(
    form: int, values: Reals, grads: Reals, terms: Reals, longest: int, top: Vec
) -> tuple[Vec, Vec, Vec]:
    """In float64 and in the order of `sum_across`, so that a slice has the same bits anywhere."""
    lanes, zero = lanes_of(values), like(top, 0)
    ties, total, pull = zero, widen(zero), widen(zero)
    for half in range(min(2, longest)):
        half_total = half_pull = widen(zero)
        for pair in range(half, min(4, longest), 2):
            pair_total = pair_pull = widen(zero)
            for i in range(pair * lanes, longest * lanes, 4 * lanes):
                value, grad = load(values + i, lanes, 0), load(grads + i, lanes, 0)
                term, weight, ties, pulled = absorb(form, value, grad, top, zero, ties, zero)
                pair_total, pair_pull = pair_total + widen(weight), pair_pull + widen(pulled)
                store(terms + i, lanes, term)
            half_total, half_pull = half_total + pair_total, half_pull + pair_pull
        total, pull = total + half_total, pull + half_pull
    return total, widen(ties), pull


@inline
def abreast(
    form: int, chunk: Indices, offsets: Indices, length: int, first: int, longest: int,
    x: Values, grad_out: Values, out: Values, grad_x: Values, held: Reals,
) -> None:  # fmt: skip
    """As many whole slices from `first` on as there are lanes."""
    lanes, zero = lanes_of(x), load(x, 0, 0)
    size = longest * lanes
    values, grads, terms = held, held + size, held + 2 * size
    for i in range(0, size, lanes):
        store(values + i, lanes, like(zero, neutral(form)))
        store(grads + i, lanes, zero)
    for lane in range(lanes):
        start, end = places_of(chunk, offsets, length, first + lane)
        for i in range(start, end):
            at = (i - start) * lanes + lane
            values[at] = x[i]
            if form & GRADIENT:
                grads[at] = grad_out[i]

    top = like(zero, -math.inf)
    for i in range(0, 0 if form & SAVED else size, lanes):
        top = raised_top(load(values + i, lanes, 0), top)
    top = origin(top)
    total, ties, pull = _sums(form, values, grads, terms, longest, top)
    found = factors(form, total, ties, pull)
    scale, log_sum, mean = like(zero, found[0]), like(zero, found[1]), like(zero, found[2])
    for i in range(0, size, lanes):
        emit(
            form & ~STREAMING, load(values + i, lanes, 0), load(terms + i, lanes, 0),
            load(grads + i, lanes, 0), top, scale, log_sum, mean, values, grads, i, lanes,
        )  # fmt: skip

    for lane in range(lanes):
        start, end = places_of(chunk, offsets, length, first + lane)
        for i in range(start, end):
            at = (i - start) * lanes + lane
            if out:
                out[i] = values[at]
            if form & GRADIENT:
                grad_x[i] = grads[at]
