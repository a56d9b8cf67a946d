"""A loop: one pass over rows, most often a graph's edges, that keeps its values in registers.

For each row it loads or gathers short vectors, computes on them, and stores the results or reduces
them. With a reduction by group, it goes through the rows group by group. Each back end that fuses
renders this description in its own way.
"""

from typing import Literal, NamedTuple

from app.tensors import Array

# Terms that a map does not have.
REARRANGE, SUM, PRODUCT = "rearrange", "sum", "product"
# In `RowTerm.source`: the row's own place in the array, or the one row that all share.
OWN, SHARED = -1, -2
# In `RowTerm.picks`: a zero.
ZERO = -1


class RowTerm(NamedTuple):
    """A flat vector for each row. The operands of a scalar function have its width.

    Loads and products take the loop's inputs in order, and constants, of width 1, its constants.
    A product multiplies its operand by an input, which is a matrix of (operand's width, width).
    """

    function: str
    dtype: str
    width: int
    operands: tuple[int, ...] = ()
    # Of a load or a position: `OWN`, `SHARED`, or the number of the index that picks the row.
    source: int = SHARED
    # Of a rearrangement: each element's place in its operands, laid end to end.
    # Of a sum: for each element in turn, the places of its terms, which are equally many.
    picks: tuple[int, ...] = ()


class Sink(NamedTuple):
    """What becomes of a term. Sinks take the loop's outputs in order.

    - `store` writes it to the row's own place.
    - `sum`, `mean`, `max` and `min` reduce it over each group of index 0. An empty group gives 0.
      NaN beats every number. With `counts_ties`, a second output counts the rows that tie.
    - `total` and `average` reduce it over all rows.
    - `outer` sums its outer product with a second term over all rows.

    Sums are kept in float64, and every result is then converted to `dtype`.
    """

    kind: Literal["store", "sum", "mean", "max", "min", "total", "average", "outer"]
    terms: tuple[int, ...]
    dtype: str
    counts_ties: bool = False


BY_GROUP = ("sum", "mean", "max", "min")


class Loop:
    """It holds widths but no number of rows, so one compiled kernel serves every graph."""

    def __init__(
        self, terms: tuple[RowTerm, ...], sinks: tuple[Sink, ...], padded: tuple[bool, ...]
    ) -> None:
        """`padded` tells for each index whether it may equal its size, and then reaches nothing."""
        self.terms, self.sinks, self.padded = terms, sinks, padded
        self.grouped = any(sink.kind in BY_GROUP for sink in sinks)
        self.key = repr(([tuple(each) for each in (*terms, *sinks)], padded))


class Index(NamedTuple):
    """An int64 for each row, into `size` places, from 1 to below 2^31. Negative values wrap."""

    values: Array
    size: int
