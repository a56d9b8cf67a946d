"""One pass over keys that finds their order, their bounds, and where equal ones begin."""

from typing import NamedTuple

import numpy as np

from app.kernels.cpu.lang import (
    FLAG,
    Bytes,
    Indices,
    Local,
    Work,
    claims,
    inline,
    kernel,
    read_ahead,
)
from app.kernels.cpu.team import CHUNK, Team
from app.tensors import Array, pieces

# Small enough to be prefetched at once.
_BLOCK = 1 << 8
_STARTS, _REPEATS, _BOUNDS = range(3)


class Scan(NamedTuple):
    # Where each run of columns with equal leading keys begins, and then their number.
    offsets: Array
    # Whether two neighbours are equal in all keys.
    repeats: bool
    # The least and the greatest of each key.
    bounds: list[tuple[int, int]]


@inline
def row_at(order: Indices, place: int) -> int:
    return order[place] if order else place


def scan(team: Team, keys: Array, order: Array | None, leading: int) -> Scan | None:
    """For `keys` (k, n), n > 0. None if they are not in lexicographic order."""
    rank, count = keys.shape
    chunks = pieces(count, CHUNK)
    starts, notes = team.empty((count + 1,)), np.zeros((chunks, _BOUNDS + 2 * rank), np.int64)
    marks = Local(_BLOCK)
    if team.launch(_scan, chunks, keys, rank, leading, count, order, starts, notes, marks):
        return None
    found = notes[:, _STARTS].tolist()
    runs = [starts[n * CHUNK + (n == 0) :][:size] for n, size in enumerate(found)]
    offsets = np.concatenate([[0], *runs, [count]], out=team.empty((sum(found) + 2,)))
    least, greatest = notes[:, _BOUNDS::2].min(axis=0), notes[:, _BOUNDS + 1 :: 2].max(axis=0)
    bounds = list(zip(least.tolist(), greatest.tolist(), strict=True))
    return Scan(offsets, bool(notes[:, _REPEATS].any()), bounds)


@inline
def _compare(
    key: Indices, order: Indices, first: int, count: int, marks: Bytes, bounds: Indices
) -> int:
    """Marks the places where this key changes. Gives the number where it is the first to fall."""
    least, greatest, descents = bounds[0], bounds[1], 0
    for i in range(count):
        previous, current = key[row_at(order, first + i - 1)], key[row_at(order, first + i)]
        least, greatest = min(least, current), max(greatest, current)
        descents += (marks[i] == 0) & (current < previous)
        marks[i] = (marks[i] != 0) | (current != previous)
    bounds[0], bounds[1] = least, greatest
    return descents


@kernel
def _scan(
    work: Work, keys: Indices, rank: int, leading: int, count: int, order: Indices,
    starts: Indices, notes: Indices, marks: Bytes,
) -> None:  # fmt: skip
    """A chunk lists its starts from its own first place on. All stop once one sees a descent."""
    for chunk in claims(work):
        begin, stop = max(chunk * CHUNK, 1), min((chunk + 1) * CHUNK, count)
        note, listed, found = notes + chunk * (_BOUNDS + 2 * rank), starts + begin, 0
        for row in range(rank):
            bounds = note + (_BOUNDS + 2 * row)
            bounds[0] = bounds[1] = keys[row * count + row_at(order, 0)]
        for first in range(begin, stop, _BLOCK):
            if work[FLAG]:
                break
            size = min(_BLOCK, stop - first)
            for i in range(size):
                marks[i] = 0
            for row in range(rank):
                key, bounds = keys + row * count, note + (_BOUNDS + 2 * row)
                read_ahead(key + first, 0 if order else size)
                if _compare(key, order, first, size, marks, bounds):
                    work[FLAG] = 1
                if row + 1 == leading:
                    for i in range(size):
                        listed[found] = first + i
                        found += marks[i]
            changes = 0
            for i in range(size):
                changes += marks[i]
            note[_REPEATS] |= changes < size
        note[_STARTS] = found
