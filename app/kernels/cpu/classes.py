"""Finding duplicate coordinates, and ranking ids."""

import secrets

import numpy as np

from app.kernels.cpu import grouping, indices, schedule
from app.kernels.cpu.grouping import Groups
from app.kernels.cpu.indices import Survey
from app.kernels.cpu.lang import FLAG, Indices, Local, Work, claims, kernel
from app.kernels.cpu.scanning import row_at, scan
from app.kernels.cpu.schedule import END_GROUP, FIELDS, FIRST_GROUP
from app.kernels.cpu.team import CHUNK, Team
from app.kernels.interface import Classes
from app.tensors import Array

# Secret, so that no request can be built to collide. Results do not depend on it.
_HASH_FACTOR = secrets.randbits(63) | 1


def duplicates(team: Team, keys: Array) -> Classes | None:
    rank, count = keys.shape
    if count < 2:
        return None
    if rank == 0:
        team.memory.require(8 * count)
        return Classes(np.zeros(1, np.int64), np.zeros(count, np.int64))
    if (found := scan(team, keys, None, rank - 1)) is not None:
        # A sparse op asks for these next.
        grouping.by_keys(team, keys[:-1], known=Groups(found.offsets, None))
        for row, bounds in enumerate(found.bounds):
            indices.survey(team, keys[row], known=Survey(*bounds, ascending=row == 0))
        if not found.repeats:
            return None

    offsets, order = grouping.by_keys(team, keys[:-1])
    chunks = schedule.of_groups(team, offsets, CHUNK, count).chunks
    table = Local(4 * int(np.diff(offsets).max()))
    leaders = team.empty((count,))
    if not team.launch(
        _find_leaders, len(chunks), chunks, offsets, order, keys[-1], _HASH_FACTOR, table, leaders
    ):
        return None
    first, used = team.empty((count,)), np.zeros(1, np.int64)
    team.launch(_number_classes, 1, leaders, count, first, used)
    return Classes(first[: used[0]], leaders)


def rank(team: Team, keys: Array) -> tuple[Classes, Array]:
    """For int64 keys, at least one."""
    offsets, order = grouping.by_keys(team, keys.reshape(1, -1))
    label_rows(team, Groups(offsets, order), inverse := team.empty(keys.shape))
    first = offsets[:-1] if order is None else grouping.taken(team, order, offsets[:-1])
    return Classes(first, inverse), np.diff(offsets)


def label_rows(team: Team, groups: Groups, labels: Array) -> None:
    chunks = schedule.of_groups(team, groups.offsets, CHUNK, labels.size).chunks
    team.launch(_label_rows, len(chunks), chunks, *groups, labels)


@kernel
def _find_leaders(
    work: Work, chunks: Indices, offsets: Indices, order: Indices, key: Indices,
    hash_factor: int, table: Indices, leaders: Indices,
) -> None:  # fmt: skip
    """For each row, the first row of its group with the same key. Flags any duplicate.

    A thread owns whole groups, and hashes each in a table of its size, which stays in the cache.
    """
    for number in claims(work):
        chunk = chunks + number * FIELDS
        found = False
        for group in range(chunk[FIRST_GROUP], chunk[END_GROUP]):
            start, end = offsets[group], offsets[group + 1]
            bits = 1
            while 1 << bits < 2 * (end - start):
                bits += 1
            mask = (1 << bits) - 1
            for slot in range(mask + 1):
                table[slot] = -1
            for place in range(start, end):
                row = row_at(order, place)
                mixed = key[row] * hash_factor
                slot = ((mixed ^ mixed >> 32) * hash_factor) >> (64 - bits) & mask
                while table[slot] >= 0 and key[table[slot]] != key[row]:
                    slot = (slot + 1) & mask
                if table[slot] < 0:
                    table[slot] = row
                else:
                    found = True
                leaders[row] = table[slot]
        if found:
            work[FLAG] = 1


@kernel
def _number_classes(
    work: Work, leaders: Indices, count: int, first: Indices, used: Indices
) -> None:
    """Turn each row's leader into its class number, in place: a leader precedes its followers."""
    classes = 0
    for row in range(count):
        if leaders[row] == row:
            first[classes] = row
            leaders[row] = classes
            classes += 1
        else:
            leaders[row] = leaders[leaders[row]]
    used[0] = classes


@kernel
def _label_rows(
    work: Work, chunks: Indices, offsets: Indices, order: Indices, labels: Indices
) -> None:
    for number in claims(work):
        chunk = chunks + number * FIELDS
        for group in range(chunk[FIRST_GROUP], chunk[END_GROUP]):
            for place in range(offsets[group], offsets[group + 1]):
                labels[row_at(order, place)] = group
