"""A map: element-wise work on operands that broadcast, in one pass over memory.

Each back end renders this description in its own way.
"""

from typing import NamedTuple

import numpy as np

from app.tensors import Array, dtype_named

# Terms that are no row of `functions.FUNCTIONS`.
LOAD, CONSTANT, POSITION, CONVERT = "load", "constant", "position", "convert"


class Term(NamedTuple):
    """Loads take the map's inputs in order, and constants its constants."""

    function: str
    dtype: str
    # The numbers of earlier terms.
    operands: tuple[int, ...] = ()
    # Of a load, or of a position in row-major order: whether it varies along each axis.
    varies: tuple[bool, ...] = ()


class Map:
    """It holds no size and no constant's value, so one compiled kernel serves them all."""

    def __init__(self, rank: int, terms: tuple[Term, ...], outputs: tuple[int, ...]) -> None:
        """The rank is at least 1. Each output is a term, and varies along every axis."""
        self.rank, self.terms, self.outputs = rank, terms, outputs
        self.key = repr((rank, [tuple(term) for term in terms], outputs))


def word_of(number: float, dtype: str) -> int:
    """A constant as it is passed: its bytes at the start of an int64."""
    with np.errstate(over="ignore"):
        stored = np.array(number).astype(dtype_named(dtype)).tobytes()
    return int(np.frombuffer(stored.ljust(8, b"\0"), np.int64)[0])


def constant_of(word: int, dtype: str) -> Array:
    return np.array([word], np.int64).view(dtype_named(dtype))[:1].reshape(())
