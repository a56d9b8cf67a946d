"""A loop's indices in the form that its kernel reads: grouped, checked, wrapped, and 32 bits wide.

What is made here lasts for the call, and longer where the index is a resident's.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar

import numpy as np

from app.kernels.cpu import grouping, schedule
from app.kernels.cpu.indices import resolve, wrapped
from app.kernels.cpu.lang import Indices, Words, Work, claims, kernel
from app.kernels.cpu.team import CHUNK, Team
from app.kernels.interface import OutOfRange
from app.kernels.llvm.loops import AHEAD
from app.kernels.loops import Index
from app.memory import host_address
from app.tensors import Array, pieces

Derived = TypeVar("Derived")

# Enough for a few graphs, each by source and by target.
_MOST_HELD = 16
_UINT32 = np.dtype(np.uint32)


class Groups(NamedTuple):
    offsets: Array
    # Each place's row, unless they are the same.
    order: Array | None
    plan: schedule.Schedule


def _for_the_call(
    team: Team, index: Index, tag: Hashable, derive: Callable[[], Derived]
) -> Derived:
    """The index is held too, so that no other can take its address."""
    key = host_address(index.values), index.values.size, index.size, tag
    if key not in team.derived:
        if len(team.derived) >= _MOST_HELD:
            del team.derived[next(iter(team.derived))]
        team.derived[key] = derive(), index
    derived: Derived = team.derived[key][0]
    return derived


def grouped(team: Team, index: Index, padded: bool, chunk_rows: int, part_rows: int) -> Groups:
    """With `padded`, the rows that reach nothing form one more group."""
    values, size = index
    count = size + padded

    def in_one_chunk() -> Groups:
        offsets, order = team.empty((count + 1,)), team.empty((values.size + AHEAD,), _UINT32)
        if team.launch(_sort, 1, values, values.size, size, padded, offsets, order):
            raise OutOfRange
        return Groups(offsets, order, schedule.of_one_chunk(count, values.size))

    def sort() -> tuple[Array, Array | None]:
        positions, ascending = wrapped(team, values, size, padded)
        offsets, order = grouping.by_position(team, positions, count, ascending)
        return offsets, None if order is None else _listed(
            team, Index(order, order.size), False, None
        )

    if values.size + count <= chunk_rows:
        return _for_the_call(team, index, ("small", padded), in_one_chunk)
    tag = ("loop", size, padded)
    offsets, order = _for_the_call(
        team, index, tag, lambda: team.memos.recall(values, tag, sort, True)
    )
    return Groups(offsets, order, schedule.of_groups(team, offsets, chunk_rows, part_rows))


def by_place(team: Team, index: Index, padded: bool, order: Array | None) -> Array:
    """Read through the order, each entry would cost the kernel one more cache miss."""

    def derive() -> tuple[Array, Array | None]:
        if index.values.size <= CHUNK // 8:
            return _listed(team, index, padded, order), order
        tag, also = ("by place", index.size, padded), () if order is None else (order,)
        return team.memos.recall(
            index.values, tag, lambda: _listed(team, index, padded, order), also=also
        ), order

    return _for_the_call(team, index, (padded, id(order)), derive)[0]


def _listed(team: Team, index: Index, padded: bool, order: Array | None) -> Array:
    count = index.values.size
    listed = team.empty((count + AHEAD,), _UINT32)
    if team.launch(
        _list, pieces(count, CHUNK), index.values, count, index.size, padded, order, listed
    ):
        raise OutOfRange
    return listed


@kernel
def _list(
    work: Work, index: Indices, count: int, size: int, padded: bool, order: Words, listed: Words
) -> None:
    for chunk in claims(work):
        for place in range(chunk * CHUNK, min((chunk + 1) * CHUNK, count)):
            row = np.int64(order[place]) if order else place
            listed[place] = resolve(work, index[row], size, padded)
        for spare in range(AHEAD if chunk == 0 else 0):
            listed[count + spare] = 0


@kernel
def _sort(
    work: Work, index: Indices, count: int, size: int, padded: bool, offsets: Indices, order: Words
) -> None:
    """A whole counting sort in one launch, as a few edges take less time than a launch does."""
    last = size + padded
    for group in range(last + 1):
        offsets[group] = 0
    for row in range(count):
        offsets[resolve(work, index[row], size, padded)] += 1
    for group in range(last):
        offsets[group + 1] += offsets[group]
    for row in range(count - 1, -1, -1):
        group = resolve(work, index[row], size, padded)
        offsets[group] -= 1
        order[offsets[group]] = row
    for spare in range(AHEAD):
        order[count + spare] = 0
