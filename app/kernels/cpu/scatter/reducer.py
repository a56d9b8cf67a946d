"""The arithmetic of sum, mean, max and min, shared by the row and the lane kernels.

The sources of a position are first folded into a value and a count: their sum and number, or their
extreme and its ties. A minimum is kept mirrored, as a maximum. `finish` then brings in `base`.
"""

from app.kernels.cpu.lang import (
    Values,
    Vec,
    inline,
    like,
    load,
    mirror,
    read_ahead,
    select,
    stream,
    widen,
)
from app.kernels.cpu.team import worth_streaming
from app.kernels.interface import Scatter
from app.tensors import Array

# The bits of a kernel's `rule`. With UNREAD, the sources are only counted.
MEAN, EXTREME, MINIMUM, INCLUDE_SELF, SPLIT_TIES, COUNTING, UNREAD = (1 << bit for bit in range(7))
# `out` and `grad_base` go round the cache.
STREAMING = 1 << 7

_RULES = {"sum": 0, "mean": MEAN, "max": EXTREME, "min": EXTREME | MINIMUM}


def rule_of(job: Scatter) -> int:
    rule = _RULES.get(job.reduce, 0) | INCLUDE_SELF * job.include_self | SPLIT_TIES * job.split_ties
    plain_sum = job.reduce == "sum" and (job.include_self or job.base is None)
    return rule | COUNTING * (not plain_sum) | UNREAD * (not job.reads_values)


def streaming(result: Array | None, run: int) -> int:
    """For a result that is written in runs of this many elements, which must be whole lines."""
    worth_it = result is not None and worth_streaming(result) and run * result.itemsize % 64 == 0
    return STREAMING * worth_it


@inline
def wins(value: Vec, best: Vec) -> Vec:
    """Whether a value ties with the extreme that it took part in. Any NaN does."""
    return (value == best) | (value != value)


@inline
def higher(value: Vec, best: Vec) -> Vec:
    """The greater one, where NaN is greatest."""
    return select(value != value, value, select(value > best, value, best))


@inline
def contest(best: Vec, ties: Vec, value: Vec, weight: Vec) -> tuple[Vec, Vec]:
    """The maximum and its ties, after a value that counts `weight` times."""
    winner = higher(value, best)
    return winner, select(wins(best, winner), ties, 0) + select(wins(value, winner), weight, 0)


@inline
def combine(rule: int, value: Vec, count: Vec, other: Vec, other_count: Vec) -> tuple[Vec, Vec]:
    if rule & EXTREME:
        return contest(value, count, other, other_count)
    return value + other, count + other_count


@inline
def read_positions_ahead(base: Values, grad_out: Values, at: int, count: int) -> None:
    """Of what `finish` reads."""
    if base:
        read_ahead(base + at, count)
    if grad_out:
        read_ahead(grad_out + at, count)


@inline
def finish(
    rule: int, value: Vec, count: Vec, at: int, left: int,
    base: Values, out: Values, grad_out: Values, grad_base: Values,
) -> tuple[Vec, Vec]:  # fmt: skip
    """Write `out` and `grad_base`. Returns the result and each counted source's gradient."""
    own = widen(load(base + at, left, 0)) if base else like(value, 0)
    untouched = count == 0
    own_weight = like(value, 0)
    if rule & INCLUDE_SELF:
        own_weight = like(value, 1)
        if rule & EXTREME:
            contender = mirror(own, rule & MINIMUM != 0)
            value, count = contest(value, count, contender, own_weight)
            own_weight = select(wins(contender, value), own_weight, 0)
        else:
            # Adding nothing would turn -0.0 into 0.0.
            value, count = select(value == 0, own, value + own), count + 1
    result = value / count if rule & MEAN else mirror(value, rule & MINIMUM != 0)
    if rule & COUNTING:
        result = select(untouched, own, result)
        own_weight = select(untouched, 1, own_weight)
    if out:
        stream(out + at, left, result, rule & STREAMING != 0)

    share = like(value, 0)
    if grad_out:
        share = widen(load(grad_out + at, left, 0))
        if rule & MEAN or (rule & EXTREME and rule & SPLIT_TIES):
            share = share / select(untouched, 1, count)
        if grad_base:
            stream(grad_base + at, left, select(own_weight == 0, 0, share), rule & STREAMING != 0)
    return result, share


@inline
def finish_one(
    rule: int, source: Vec, at: int, left: int,
    base: Values, out: Values, grad_out: Values, grad_base: Values,
) -> tuple[Vec, Vec]:  # fmt: skip
    """`finish` for a single source, with the same bits but no float64. Not for a mean with self."""
    # A sum starts from 0.0.
    result, zero = source if rule & EXTREME else source + 0, like(source, 0)
    share = load(grad_out + at, left, 0) if grad_out else zero
    own_share = zero
    if rule & INCLUDE_SELF:
        own, own_share = load(base + at, left, 0) if base else zero, share
        if rule & EXTREME:
            minimum = rule & MINIMUM != 0
            result = mirror(higher(mirror(own, minimum), mirror(source, minimum)), minimum)
            if grad_out:
                if rule & SPLIT_TIES:
                    share = select(wins(own, result) & wins(source, result), share / 2, share)
                own_share = select(wins(own, result), share, 0)
        else:
            result = select(source == 0, own, source + own)
    if out:
        stream(out + at, left, result, rule & STREAMING != 0)
    if grad_base:
        stream(grad_base + at, left, own_share, rule & STREAMING != 0)
    return result, share
