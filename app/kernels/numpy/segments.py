"""The leaders of each segment, and products with a weight for each."""

from collections.abc import Iterator

import numpy as np

from app.tensors import Array, is_float


def _members(ids: Array, size: int) -> Iterator[tuple[int, Array]]:
    """Each segment that has rows, with those in order."""
    order = np.argsort(ids, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(ids[order])) + 1):
        if ids[rows[0]] < size:
            yield ids[rows[0]], rows


def top_rows(x: Array, ids: Array, out: Array, smallest: bool) -> None:
    rising = x if smallest else -x if is_float(x.dtype) else ~x
    is_number = ~np.isnan(x)
    out[...] = len(x)
    for segment, rows in _members(ids, len(out)):
        leaders = rows[np.lexsort((rising[rows], is_number[rows]), axis=0)][: out.shape[1]]
        out[segment, : len(leaders)] = leaders


def segment_matmul(x: Array, ids: Array, weight: Array, out: Array) -> None:
    out[...] = 0
    for segment, rows in _members(ids, len(weight)):
        out[rows] = x[rows].astype(np.float64) @ weight[segment]


def segment_outer(x: Array, y: Array, ids: Array, out: Array) -> None:
    out[...] = 0
    for segment, rows in _members(ids, len(out)):
        out[segment] = x[rows].T.astype(np.float64) @ y[rows]
