"""Checking and wrapping index values."""

from typing import NamedTuple

import numpy as np

from app.kernels.cpu.copying import copy
from app.kernels.cpu.lang import FLAG, Indices, Work, below, claims, inline, kernel, read_ahead
from app.kernels.cpu.team import CHUNK, Team
from app.kernels.interface import OutOfRange
from app.tensors import Array, pieces

# The elements that are prefetched at once.
_RUN = 256


class Survey(NamedTuple):
    least: int
    greatest: int
    ascending: bool


def survey(team: Team, index: Array, known: Survey | None = None) -> Survey:
    """One pass over an int64 array that is not empty, unless a caller gave the answer `known`."""
    return team.memos.recall(index, "survey", lambda: known or _surveyed(team, index))


def _surveyed(team: Team, index: Array) -> Survey:
    chunks = pieces(index.size, CHUNK)
    extremes = np.empty((chunks, 2), np.int64)
    descends = team.launch(_survey, chunks, index, index.size, extremes)
    found = extremes.ravel().tolist()
    return Survey(min(found), max(found), not descends)


@kernel
def _survey(work: Work, index: Indices, count: int, extremes: Indices) -> None:
    for chunk in claims(work):
        start = chunk * CHUNK
        least = greatest = index[start]
        descents = 0
        for first in range(start, min(start + CHUNK, count), _RUN):
            read_ahead(index + first, _RUN)
            for i in range(max(first, 1), min(first + _RUN, count)):
                least = min(least, index[i])
                greatest = max(greatest, index[i])
                descents += index[i] < index[i - 1]
        extremes[2 * chunk] = least
        extremes[2 * chunk + 1] = greatest
        if descents:
            work[FLAG] = 1


def wrapped(team: Team, index: Array, size: int, padded: bool) -> tuple[Array, bool]:
    """The index as a flat array with no negative value, and whether it is sorted."""
    index = index.reshape(-1)
    if index.size == 0:
        return index, True
    least, greatest, ascending = survey(team, index)
    if least < -size or greatest >= size + padded:
        raise OutOfRange
    if least >= 0:
        return index, ascending

    def wrap() -> Array:
        positions = team.empty(index.shape)
        copy(team, index, positions)
        np.add(positions, size, out=positions, where=index < 0)
        return positions

    return team.memos.recall(index, ("wrapped", size), wrap), False


@inline
def resolve(work: Work, index: int, size: int, padded: bool) -> int:
    """The position that an index means, or `size` for none. A bad index also raises the flag.

    Checking each index where it is used saves a whole pass over an index as large as the data.
    """
    position = index + (index >> 63 & size)
    if below(position, size):
        return position
    if not (padded and index == size):
        work[FLAG] = 1
    return size
