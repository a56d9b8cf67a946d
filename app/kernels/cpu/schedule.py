"""Cutting groups of rows into chunks of about equal work.

Small groups share a chunk, and a long one is split into parts. The cuts follow from the input
alone, and parts merge in order, so that no result depends on the number of threads.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from app.kernels.cpu.lang import Indices, Work, inline, kernel
from app.kernels.cpu.team import Team
from app.tensors import Array, pieces

# A chunk is a row of these: a range of groups, a range of places, and its number among the parts.
FIRST_GROUP, END_GROUP, FIRST_PLACE, END_PLACE, PART = range(5)
FIELDS = 5
WHOLE = -1


class Schedule(NamedTuple):
    chunks: Array
    # The chunks that are parts of split groups, and for each such group a chunk whose places are
    # the numbers of its parts.
    parts: Array
    merges: Array
    longest: int
    rows_in_parts: int

    @property
    def first_parts(self) -> Array:
        return self.merges[:, FIRST_PLACE]

    @property
    def part_counts(self) -> Array:
        return self.merges[:, END_PLACE] - self.merges[:, FIRST_PLACE]


def of_groups(team: Team, offsets: Array, chunk_rows: int, part_rows: int) -> Schedule:
    tag = ("schedule", chunk_rows, part_rows)
    return team.memos.recall(offsets, tag, lambda: _of_groups(team, offsets, chunk_rows, part_rows))


def _of_groups(team: Team, offsets: Array, chunk_rows: int, part_rows: int) -> Schedule:
    groups, rows = len(offsets) - 1, int(offsets[-1])
    split = 2 * pieces(rows, part_rows)
    most = 2 * split + (rows + groups) // chunk_rows + 1
    table, counts = team.empty((most + 2 * split, FIELDS)), np.zeros(5, np.int64)
    lists = table[:most], table[most : most + split], table[most + split :]
    team.launch(_cut, 1, offsets, groups, chunk_rows, part_rows, *lists, counts)
    chunks, parts, merges, longest, rows_in_parts = counts.tolist()
    return Schedule(lists[0][:chunks], lists[1][:parts], lists[2][:merges], longest, rows_in_parts)


def of_one_chunk(groups: int, rows: int) -> Schedule:
    chunks = np.array([[0, groups, 0, rows, WHOLE]])
    return Schedule(chunks, chunks[:0], chunks[:0], rows, 0)


# Making one takes longer than a small softmax.
@lru_cache(maxsize=32)
def of_equal_groups(groups: int, length: int, chunk_rows: int, part_rows: int) -> Schedule:
    if length <= part_rows:
        step = max(chunk_rows // length, 1)
        first = np.arange(0, groups, step)
        end = np.minimum(first + step, groups)
        columns = [first, end, first * length, end * length, np.full_like(first, WHOLE)]
        chunks = np.stack(columns, axis=1)
        return Schedule(chunks, chunks[:0], chunks[:0], length, 0)
    each = pieces(length, part_rows)
    part = np.arange(groups * each)
    group, size = part // each, pieces(length, each)
    start = group * length + part % each * size
    columns = [group, group + 1, start, np.minimum(start + size, (group + 1) * length), part]
    parts = np.stack(columns, axis=1)
    merges = parts[::each].copy()
    merges[:, FIRST_PLACE], merges[:, END_PLACE] = part[::each], part[::each] + each
    return Schedule(parts, parts, merges, length, groups * length)


@inline
def places_of(chunk: Indices, offsets: Indices, length: int, group: int) -> tuple[int, int]:
    """The places of a group that lie in this chunk. With no offsets, groups have one length."""
    start = offsets[group] if offsets else group * length
    end = offsets[group + 1] if offsets else start + length
    return max(start, chunk[FIRST_PLACE]), min(end, chunk[END_PLACE])


@inline
def _append(
    chunks: Indices, used: Indices, group: int, end_group: int, place: int, end: int, part: int
) -> None:
    chunk = chunks + used[0] * FIELDS
    chunk[FIRST_GROUP], chunk[END_GROUP] = group, end_group
    chunk[FIRST_PLACE], chunk[END_PLACE], chunk[PART] = place, end, part
    used[0] += 1


@kernel
def _cut(
    work: Work, offsets: Indices, groups: int, chunk_rows: int, part_rows: int,
    chunks: Indices, parts: Indices, merges: Indices, counts: Indices,
) -> None:  # fmt: skip
    """`counts` gets the lengths of the three lists, and the other fields of a `Schedule`."""
    first = longest = 0
    for group in range(groups):
        start, end = offsets[group], offsets[group + 1]
        longest = max(longest, end - start)
        if end - start > part_rows:
            if first < group:
                _append(chunks, counts, first, group, offsets[first], start, WHOLE)
            first_part = counts[1]
            for place in range(start, end, part_rows):
                stop, part = min(place + part_rows, end), counts[1]
                _append(chunks, counts, group, group + 1, place, stop, part)
                _append(parts, counts + 1, group, group + 1, place, stop, part)
            _append(merges, counts + 2, group, group + 1, first_part, counts[1], first_part)
            counts[4] += end - start
            first = group + 1
        # A group costs about a row even when it is empty.
        elif end - offsets[first] + group + 1 - first >= chunk_rows or group + 1 == groups:
            _append(chunks, counts, first, group + 1, offsets[first], end, WHOLE)
            first = group + 1
    counts[3] = longest
