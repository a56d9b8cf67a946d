"""The arithmetic of softmax and its gradient, shared by both kernels.

A slice is summed up by four numbers: `top`, its maximum; `total` and `ties`, which add up to the
sum of exp(x - top); and `pull`, the sum over `grad_out` that the gradient needs. The log form
counts the terms that are exactly 1 in `ties`, so that `log1p` sees the small ones whole.
"""

import math

import numpy as np

from app.kernels.cpu.lang import (
    Values,
    Vec,
    any_lane,
    exp,
    exp_difference,
    inline,
    like,
    log1p,
    select,
    stream,
)
from app.kernels.cpu.schedule import Schedule
from app.kernels.interface import GRADIENT, LOG, SAVED, ZERO_MASKED
from app.tensors import Array

# More bits for a kernel's `form`. With RESUME the summaries of split slices are given.
STREAMING, RESUME = 16, 32

TOP, TOTAL, TIES, PULL = range(4)
SUMMARY = 4

# Terms are added in the input's precision this many at a time, and those sums in float64.
RUN = 16
# Up to here seven terms give expm1 to the last bit of float64.
_NEAR_ZERO = 1 / 64


def merged(summaries: Array, schedule: Schedule, form: int) -> Array:
    """Give each part (parts, SUMMARY, width) the summary of its whole slice."""
    first, counts = schedule.first_parts, schedule.part_counts
    tops = summaries[:, TOP]
    top = np.repeat(np.maximum.reduceat(tops, first), counts, axis=0)
    lower = tops != top
    weight = np.exp(np.where(lower, tops - top, 0))
    summaries[:, TOTAL] = (summaries[:, TOTAL] + lower * summaries[:, TIES]) * weight
    summaries[:, TIES] *= ~lower
    if not form & LOG:
        summaries[:, PULL] = np.where(weight == 0, 0, summaries[:, PULL] * weight)
    whole = np.repeat(np.add.reduceat(summaries, first), counts, axis=0)
    whole[:, TOP] = top
    return whole


@inline
def neutral(form: int) -> float:
    """A value of `x` that adds nothing to its slice."""
    return 0.0 if form & (SAVED | LOG) == SAVED else -math.inf


@inline
def raised_top(value: Vec, top: Vec) -> Vec:
    """Passes over NaN, which spoils the slice through `total` anyway."""
    return select(value > top, value, top)


@inline
def origin(top: Vec) -> Vec:
    """What to subtract. A slice that is masked wholly then has terms of 0, not NaN."""
    return select(top == -math.inf, 0, top)


@inline
def term_of(form: int, value: Vec, top: Vec) -> Vec:
    """A value's share of its slice, before it is scaled."""
    if form & SAVED:
        return exp(value) if form & LOG else value
    return exp_difference(value, top)


@inline
def tally(
    form: int, value: Vec, term: Vec, grad: Vec, top: Vec, total: Vec, ties: Vec, pull: Vec
) -> tuple[Vec, Vec, Vec]:
    """The three sums with one more value."""
    if form & LOG:
        if form & SAVED:
            # Here `total` only tells whether anything is not masked.
            return select(value == -math.inf, total, 1), ties, pull + grad
        at_top = value - top == 0
        return total + select(at_top, 0, term), ties + select(at_top, term, 0), pull + grad
    if form & GRADIENT:
        pull += select(term == 0, 0, term * grad)
    return total + term, ties, pull


@inline
def absorb(
    form: int, value: Vec, grad: Vec, top: Vec, total: Vec, ties: Vec, pull: Vec
) -> tuple[Vec, Vec, Vec, Vec]:
    """One value's term, and the three sums with it."""
    term = term_of(form, value, top)
    total, ties, pull = tally(form, value, term, grad, top, total, ties, pull)
    return term, total, ties, pull


@inline
def factors(form: int, total: Vec, ties: Vec, pull: Vec) -> tuple[Vec, Vec, Vec]:
    """From a summary in float64: what scales the terms, the log of their sum, and the pull.

    A scale of 0 marks a slice that is masked wholly under `masked=zero`.
    """
    whole = total + ties
    zero = like(whole, 0)
    if form & SAVED:
        if form & LOG and form & ZERO_MASKED:
            return select(whole == 0, zero, 1), zero, pull
        return zero + 1, zero, pull
    if_masked = 0.0 if form & ZERO_MASKED else math.nan
    scale = select(whole == 0, if_masked, 1 / whole)
    if form & LOG:
        return scale, select(whole > 0, log1p(total + (ties - 1)), scale), pull
    return scale, zero, pull / whole if form & GRADIENT else pull


@inline
def _small_expm1(value: Vec) -> Vec:
    series = like(value, 1)
    for power in range(7, 1, -1):
        series = 1 + series * (value * (1 / power))
    return series * value


@inline
def emit(
    form: int, value: Vec, term: Vec, grad: Vec, top: Vec, scale: Vec, log_sum: Vec, pull: Vec,
    out: Values, grad_x: Values, at: int, count: int,
) -> None:  # fmt: skip
    probability = term * scale
    streaming = form & STREAMING != 0
    logarithm = (value - top) - log_sum
    if out:
        stream(out + at, count, logarithm if form & LOG else probability, streaming)
    if form & GRADIENT:
        if form & LOG:
            result = select(scale == 0, 0, grad - select(probability == 0, 0, probability * pull))
            # Near a probability of 1 that cancels, but the logarithm still has all its digits.
            if any_lane(logarithm > -_NEAR_ZERO):
                near_one = (logarithm > -_NEAR_ZERO) & (logarithm < _NEAR_ZERO) & (pull - pull == 0)
                result = select(near_one, (grad - pull) - pull * _small_expm1(logarithm), result)
        else:
            result = select(probability == 0, 0, probability * (grad - pull))
        stream(grad_x + at, count, result, streaming)
