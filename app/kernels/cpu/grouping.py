"""Putting rows with equal keys together, by stable counting sorts."""

from typing import NamedTuple

import numpy as np

from app.kernels.cpu.gather import gather
from app.kernels.cpu.indices import survey, wrapped
from app.kernels.cpu.lang import Indices, Work, claims, kernel, prefetch
from app.kernels.cpu.scanning import row_at, scan
from app.kernels.cpu.team import CHUNK, Team
from app.tensors import Array, pieces

_DIGIT_BITS = 11
_AHEAD = 16


class Groups(NamedTuple):
    """Group g is the rows `order[offsets[g]:offsets[g + 1]]`; with no order, that range itself."""

    offsets: Array
    order: Array | None


def taken(team: Team, values: Array, order: Array) -> Array:
    """`values[order]` for 1-D arrays."""
    out = team.empty(order.shape, values.dtype)
    gather(team, values.reshape(1, -1, 1), order.reshape(1, -1, 1), out.reshape(1, -1, 1))
    return out


def by_index(team: Team, index: Array, size: int, padded: bool) -> Groups:
    """One group, perhaps empty, for each of `size` positions. Raises `OutOfRange`."""

    def derive() -> Groups:
        positions, ascending = wrapped(team, index, size, padded)
        offsets, order = by_position(team, positions, size + padded, ascending)
        return Groups(offsets[: size + 1], order)

    return team.memos.recall(index, ("by index", size, padded), derive, is_index=True)


def by_position(team: Team, positions: Array, count: int, ascending: bool) -> Groups:
    if not ascending:
        return _counting_sort(team, positions, None, count, 0, 0, -1)
    offsets = team.empty((count + 1,))
    team.launch(
        _find_offsets, positions.size // CHUNK + 1, positions, positions.size, count, offsets
    )
    return Groups(offsets, None)


def by_keys(team: Team, keys: Array, known: Groups | None = None) -> Groups:
    """A group for each distinct column of `keys` (k, n), n > 0, in lexicographic order.

    A caller that has come by the answer gives it as `known`, for whoever asks next.
    """
    tag = ("by keys", keys.shape)
    return team.memos.recall(keys, tag, lambda: known or _by_keys(team, keys), is_index=True)


def _by_keys(team: Team, keys: Array) -> Groups:
    rank, order = len(keys), None
    while (found := scan(team, keys, order, rank)) is None:
        for key in keys[::-1]:
            offsets, order = _sort_by(team, key, order)
        if rank == 1 and offsets is not None:
            return Groups(offsets[np.append(True, offsets[1:] != offsets[:-1])], order)
    return Groups(found.offsets, order)


def _sort_by(team: Team, key: Array, order: Array | None) -> tuple[Array | None, Array | None]:
    """Refine `order` by one key. The offsets of its values come too, if one pass was enough."""
    least, greatest, _ = survey(team, key)
    spread = greatest - least + 1
    if spread <= max(2 * key.size, 1 << _DIGIT_BITS):
        return _counting_sort(team, key, order, spread, least, 0, -1)
    for shift in range(0, (spread - 1).bit_length(), _DIGIT_BITS):
        digits = min(1 << _DIGIT_BITS, 1 << 64 - shift)
        order = _counting_sort(team, key, order, digits, least, shift, digits - 1).order
    return None, order


def _counting_sort(
    team: Team, key: Array, order: Array | None, buckets: int, least: int, shift: int, mask: int
) -> Groups:
    """A stable sort gives one answer, so here the blocks may follow the thread count."""
    count = key.size
    if order is not None:
        key = taken(team, key, order)
    blocks = max(min(team.threads, count // max(buckets, CHUNK)), 1)
    cursors = team.empty((blocks, buckets))
    offsets, sorted_order = team.empty((buckets + 1,)), team.empty((count,))
    shared = (key, count, pieces(count, blocks), least, shift, mask, cursors, buckets)
    team.launch(_count_digits, blocks, *shared)
    team.launch(_accumulate_counts, 1, cursors, blocks, buckets, offsets)
    team.launch(_place_rows, blocks, *shared, order, sorted_order)
    return Groups(offsets, sorted_order)


@kernel
def _find_offsets(work: Work, ids: Indices, count: int, groups: int, offsets: Indices) -> None:
    """A thread owns the offsets that fall in its run of sorted ids."""
    for chunk in claims(work):
        start, stop = chunk * CHUNK, min((chunk + 1) * CHUNK, count)
        first = ids[start - 1] + 1 if start else 0
        last = ids[stop - 1] if (chunk + 1) * CHUNK <= count else groups
        while start < stop and ids[start] < first:
            start += 1
        # Three passes with no branch on the data are quicker than one with.
        for group in range(first, last + 1):
            offsets[group] = stop
        for i in range(stop - 1, start - 1, -1):
            offsets[ids[i]] = i
        following = stop
        for group in range(last, first - 1, -1):
            following = offsets[group] = min(offsets[group], following)


@kernel
def _count_digits(
    work: Work, key: Indices, count: int, block_size: int,
    least: int, shift: int, mask: int, cursors: Indices, buckets: int,
) -> None:  # fmt: skip
    for block in claims(work):
        counts = cursors + block * buckets
        for bucket in range(buckets):
            counts[bucket] = 0
        stop = min((block + 1) * block_size, count)
        for i in range(block * block_size, stop):
            if buckets > CHUNK and i + 2 * _AHEAD < stop:
                prefetch(counts + ((key[i + 2 * _AHEAD] - least) >> shift & mask), 1)
            counts[(key[i] - least) >> shift & mask] += 1


@kernel
def _accumulate_counts(
    work: Work, cursors: Indices, blocks: int, buckets: int, offsets: Indices
) -> None:
    total = 0
    for bucket in range(buckets):
        offsets[bucket] = total
        for block in range(blocks):
            count = cursors[block * buckets + bucket]
            cursors[block * buckets + bucket] = total
            total += count
    offsets[buckets] = total


@kernel
def _place_rows(
    work: Work, key: Indices, count: int, block_size: int, least: int, shift: int, mask: int,
    cursors: Indices, buckets: int, order: Indices, sorted_order: Indices,
) -> None:  # fmt: skip
    for block in claims(work):
        cursor = cursors + block * buckets
        stop = min((block + 1) * block_size, count)
        for i in range(block * block_size, stop):
            if i + 2 * _AHEAD < stop:
                prefetch(cursor + ((key[i + 2 * _AHEAD] - least) >> shift & mask), 1)
                prefetch(sorted_order + cursor[(key[i + _AHEAD] - least) >> shift & mask], 1)
            digit = (key[i] - least) >> shift & mask
            sorted_order[cursor[digit]] = row_at(order, i)
            cursor[digit] += 1
