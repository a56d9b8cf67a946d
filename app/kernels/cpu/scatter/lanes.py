"""Sum, mean, max and min element by element, along the last axis.

A lane is one row of `src` with its row of the result. A thread owns whole lanes, so it needs no
sort and no atomics. Its working arrays have one more slot than the lane, for ignored indices.
"""

import math

from app.kernels.cpu.indices import resolve
from app.kernels.cpu.lang import (
    LANES,
    Indices,
    Values,
    Wides,
    Work,
    claims,
    inline,
    is_double,
    kernel,
    like,
    load,
    lowest,
    mirror,
    read_ahead,
    select,
    store,
)
from app.kernels.cpu.scatter.reducer import (
    COUNTING,
    EXTREME,
    MINIMUM,
    UNREAD,
    contest,
    finish,
    read_positions_ahead,
    wins,
)


@inline
def _add_lane(
    work: Work, picks: Indices, source: Values, count: int, size: int, padded: bool,
    counting: bool, totals: Wides, counts: Wides, lost: Wides,
) -> None:  # fmt: skip
    for i in range(count):
        if i % LANES == 0:
            read_ahead(picks + i, 1)
            read_ahead(source + i, 1)
        position = resolve(work, picks[i], size, padded)
        before = totals[position]
        after = before + source[i]
        totals[position] = after
        if counting:
            counts[position] += 1
        # float64 has no wider type to be summed in, so what each addition drops is kept.
        if is_double(source):
            added = after - before
            lost[position] += (before - (after - added)) + (source[i] - added)
    if is_double(source):
        for position in range(size):
            if math.isfinite(lost[position]):
                totals[position] += lost[position]


@kernel
def fold_lanes(
    work: Work, lanes: int, per_chunk: int, size: int, count: int,
    index: Indices, index_step: int, padded: bool, rule: int,
    src: Values, base: Values, out: Values, grad_out: Values, grad_base: Values, grad_src: Values,
    values: Wides, counts: Wides, lost: Wides,
) -> None:  # fmt: skip
    extreme, counted = rule & EXTREME != 0, rule & (COUNTING | UNREAD) != 0
    none = load(counts, 0, 0)
    for chunk in claims(work):
        for lane in range(chunk * per_chunk, min((chunk + 1) * per_chunk, lanes)):
            picks, source = index + lane * index_step, src + lane * count
            for j in range(0, size + 1, LANES):
                store(values + j, LANES, lowest(src) if extreme else 0)
                if counted:
                    store(counts + j, LANES, 0)
                if is_double(src):
                    store(lost + j, LANES, 0)

            if extreme:
                for i in range(count):
                    position = resolve(work, picks[i], size, padded)
                    best = values[position]
                    contender = like(best, mirror(source[i], rule & MINIMUM != 0))
                    values[position], counts[position] = contest(
                        best, counts[position], contender, like(best, 1)
                    )
            elif rule & UNREAD:
                for i in range(count):
                    counts[resolve(work, picks[i], size, padded)] += 1
            else:
                counting = rule & COUNTING != 0
                _add_lane(work, picks, source, count, size, padded, counting, values, counts, lost)

            # From here `values` holds the results, and `counts` their sources' gradients.
            for j in range(0, size, LANES):
                read_positions_ahead(base, grad_out, lane * size + j, 1)
                result, share = finish(
                    rule, load(values + j, LANES, 0),
                    load(counts + j, LANES, 0) if counted else none,
                    lane * size + j, size - j, base, out, grad_out, grad_base,
                )  # fmt: skip
                if grad_src:
                    store(values + j, LANES, result)
                    store(counts + j, LANES, share)

            if grad_src:
                counts[size] = 0
                target = grad_src + lane * count
                for i in range(count):
                    if i % LANES == 0:
                        read_ahead(target + i, 1)
                    position = resolve(work, picks[i], size, padded)
                    if extreme:
                        won = wins(like(values[0], source[i]), values[position])
                        target[i] = select(won, counts[position], 0)
                    else:
                        target[i] = counts[position]
