"""Softmax over single elements with unsorted keys, by tables that have a place for every key.

With several elements for each key, three passes in the elements' own order beat a sort.
"""

import math

from app.kernels.cpu.lang import (
    LANES,
    Indices,
    Local,
    Reals,
    Values,
    Wides,
    Work,
    claims,
    first_lane,
    inline,
    kernel,
    load,
    narrow,
    prefetch,
    read_ahead,
    store,
)
from app.kernels.cpu.softmax.formulas import STREAMING, absorb, emit, factors, term_of
from app.kernels.cpu.team import CHUNK, Team, worth_streaming
from app.kernels.interface import GRADIENT, LOG, SAVED, Softmax
from app.tensors import FLOAT32, FLOAT64, Array, pieces

# Tables for more keys leave the second-level cache, so their entries are prefetched.
_CACHED_KEYS, _AHEAD = 1 << 17, 96
# Each block of elements has tables of its own, so that no sum depends on the number of threads.
_MOST_BLOCKS, _ELEMENTS_FOR_A_KEY = 64, 4
_BATCH = 256
# The sums of a key: its total and its pull, and in the log form its ties.
_FIELDS = (2, 3)


def blocks_for(job: Softmax, span: int) -> int:
    """0 unless tables suit these keys. A long float64 sum would drift in one."""
    blocks = min(len(job.x) // max(_ELEMENTS_FOR_A_KEY * span, CHUNK), _MOST_BLOCKS)
    return blocks // 2 * 2 if job.x.dtype != FLOAT64 else 0


def normalise(team: Team, job: Softmax, keys: Array, least: int, span: int, blocks: int) -> None:
    count, form = len(job.x), job.form | STREAMING * worth_streaming(job.x)
    shared, batch = (form, keys, least, span, count, job.x, job.grad_out), Local(4 * _BATCH)
    tops = team.empty((blocks, span), FLOAT32)
    sums = team.empty((blocks, span, _FIELDS[form & LOG]), FLOAT64)
    team.launch(_find_tops, blocks, *shared, pieces(count, blocks), tops)
    top = tops.max(axis=0)
    # A slice that is masked wholly then has terms of 0, not NaN.
    top[top == -math.inf] = 0
    team.launch(_add_up, blocks, *shared, pieces(count, blocks), top, sums, batch)
    table = team.empty((span, 4), FLOAT32)
    team.launch(
        _find_factors, pieces(span, 16 * _BATCH), form, job.x, span, blocks, top, sums, table
    )
    team.launch(_write, pieces(count, CHUNK), *shared, table, job.out, job.grad_x, batch)


@inline
def _fetch_entry(
    table: Reals, width: int, keys: Indices, least: int, span: int, count: int, at: int
) -> None:
    if span > _CACHED_KEYS:
        prefetch(table + width * (keys[min(at + _AHEAD, count - 1)] - least), 1)


@inline
def _read_ahead(form: int, keys: Indices, x: Values, grad_out: Values, at: int) -> None:
    read_ahead(keys + at, 1)
    read_ahead(x + at, 1)
    if form & GRADIENT:
        read_ahead(grad_out + at, 1)


@kernel
def _find_tops(
    work: Work, form: int, keys: Indices, least: int, span: int, count: int,
    x: Values, grad_out: Values, size: int, tops: Reals,
) -> None:  # fmt: skip
    for block in claims(work):
        top = tops + block * span
        for key in range(span):
            top[key] = -math.inf
        for i in range(block * size, 0 if form & SAVED else min((block + 1) * size, count)):
            if i % LANES == 0:
                _read_ahead(0, keys, x, grad_out, i)
            _fetch_entry(top, 1, keys, least, span, count, i)
            key, value = keys[i] - least, x[i]
            top[key] = value if value > top[key] else top[key]


@kernel
def _add_up(
    work: Work, form: int, keys: Indices, least: int, span: int, count: int,
    x: Values, grad_out: Values, size: int, top: Reals, sums: Wides, batch: Reals,
) -> None:  # fmt: skip
    zero, fields = load(x, 0, 0), _FIELDS[form & LOG]
    for block in claims(work):
        own, stop = sums + block * span * fields, min((block + 1) * size, count)
        for place in range(fields * span):
            own[place] = 0
        for start in range(block * size, stop, _BATCH):
            length = min(_BATCH, stop - start)
            for i in range(length):
                key = keys[start + i] - least
                prefetch(own + key * fields, 1)
                _fetch_entry(top, 1, keys, least, span, count, start + i)
                batch[i] = top[key]
            for i in range(0, length, LANES):
                _read_ahead(form, keys, x, grad_out, start + i)
                value, peak = load(x + (start + i), length - i, 0), load(batch + i, length - i, 0)
                grad = load(grad_out + (start + i), length - i, 0) if form & GRADIENT else zero
                _, total, ties, pull = absorb(form, value, grad, peak, zero, zero, zero)
                store(batch + i, LANES, total)
                store(batch + (_BATCH + i), LANES, ties)
                store(batch + (2 * _BATCH + i), LANES, pull)
            for i in range(length):
                entry = own + (keys[start + i] - least) * fields
                entry[0] += batch[i]
                entry[1] += batch[2 * _BATCH + i]
                if form & LOG:
                    entry[2] += batch[_BATCH + i]


@kernel
def _find_factors(
    work: Work, form: int, x: Values, span: int, blocks: int, top: Reals, sums: Wides, table: Reals
) -> None:
    for chunk in claims(work):
        for key in range(chunk * 16 * _BATCH, min((chunk + 1) * 16 * _BATCH, span)):
            total = ties = pull = 0.0
            for block in range(blocks):
                entry = sums + (block * span + key) * _FIELDS[form & LOG]
                total, pull = total + entry[0], pull + entry[1]
                ties += entry[2] if form & LOG else 0.0
            scale, log_sum, mean = factors(form, narrow(total), narrow(ties), narrow(pull))
            row = table + 4 * key
            row[0], row[1] = top[key], first_lane(scale)
            row[2], row[3] = first_lane(log_sum), first_lane(mean)


@kernel
def _write(
    work: Work, form: int, keys: Indices, least: int, span: int, count: int,
    x: Values, grad_out: Values, table: Reals, out: Values, grad_x: Values, batch: Reals,
) -> None:  # fmt: skip
    zero = load(x, 0, 0)
    for chunk in claims(work):
        stop = min((chunk + 1) * CHUNK, count)
        for start in range(chunk * CHUNK, stop, _BATCH):
            length = min(_BATCH, stop - start)
            for i in range(length):
                _fetch_entry(table, 4, keys, least, span, count, start + i)
                row = table + 4 * (keys[start + i] - least)
                for field in range(4):
                    batch[field * _BATCH + i] = row[field]
            for i in range(0, length, LANES):
                at, left, held = start + i, length - i, batch + i
                _read_ahead(form, keys, x, grad_out, at)
                value, top = load(x + at, left, 0), load(held, left, 0)
                emit(
                    form, value, term_of(form, value, top),
                    load(grad_out + at, left, 0) if form & GRADIENT else zero, top,
                    load(held + _BATCH, left, 0), load(held + 2 * _BATCH, left, 0),
                    load(held + 3 * _BATCH, left, 0), out, grad_x, at, left,
                )  # fmt: skip
