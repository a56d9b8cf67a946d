"""Rows that are grouped into segments: how ids and offsets become positions, and what needs those.

Padding rows get a segment of their own, just past the last one. So the usual gathers and scatters
serve them too, and that segment is cut from the result.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from app.errors import Code, Problem
from app.graph.core import Gradients, Kind, Node, Primitive, Value
from app.graph.indexing import GATHER, SUM, Along, Reducer, gather, scatter
from app.graph.indices import as_int64, first_where
from app.graph.layout import take_slice, transpose
from app.graph.sizes import Dim, count_of
from app.kernels.interface import Backend
from app.tensors import INT64, UINT64, Array, is_float

IDS, OFFSETS = "segment_ids", "offsets"


class Segments(NamedTuple):
    # Each is known to lie from 0 to below `count`, or with `padded` to be at most that.
    ids: Value
    count: Dim  # type: ignore[assignment]
    padded: bool = False

    def reduced(self, rows: Value, reducer: Reducer = SUM, base: Value | None = None) -> Value:
        """A row for each segment, and one more for the padding."""
        return scatter(rows, self.ids, self.count + self.padded, reducer=reducer, base=base)

    def spread(self, pooled: Value) -> Value:
        """For each row, its segment's row of what `reduced` gave."""
        return gather(pooled, self.ids)

    def without_padding(self, pooled: Value) -> Value:
        return take_slice(pooled, 0, 0, self.count) if self.padded else pooled

    def filled(self, rows: Value, value: float) -> Value:
        """With this value, and the gradient 0, in the padding rows."""
        if not self.padded:
            return rows
        kept = (self.ids < self.count).reshape((rows.shape[0], *[1] * (rows.rank - 1)))
        return kept.select(rows.widened(), value, "where").narrowed(rows.dtype)


def _bounds(backend: Backend, ids: Array, ignore: int | None) -> tuple[int, int]:
    """Of the ids that are not ignored."""
    exact = ids if ids.dtype == UINT64 else as_int64(backend, ids)
    least, greatest = backend.bounds(exact) if ids.size else (0, -1)
    if ignore not in (least, greatest):
        return least, greatest

    def derive() -> tuple[int, int]:
        kept = (values := backend.fetch(ids))[values != ignore]
        return (int(kept.min()), int(kept.max())) if kept.size else (0, -1)

    return backend.memos.recall(ids, ("bounds without", ignore), derive)


def _count(
    backend: Backend, ids: Array, ignore: int | None, given: int | None = None, limit: str = ""
) -> int:
    """The number of segments, once each id is known to name one."""
    least, greatest = _bounds(backend, ids, ignore)
    count = greatest + 1 if given is None else given
    if least >= 0 and greatest < count:
        return count
    ids = backend.fetch(ids)
    if least < 0:
        fault = first_where(IDS, ids, (ids < 0) & (ids != ignore))
        fault += ", but ids start at 0 (ignore_index skips padding; compact=true takes any id)"
    else:
        fault = f"{first_where(IDS, ids, (ids >= count) & (ids != ignore))}, but {limit} {count}"
    raise Problem(Code.INDEX_OUT_OF_RANGE, fault, IDS)


def _checked(backend: Backend, ids: Array, count: int, limit: str) -> Array:
    _count(backend, ids, None, count, limit)
    return ids


def _padded(backend: Backend, ids: Array, count: int, limit: str, ignore: int) -> Array:
    _count(backend, ids, ignore, count, limit)
    if not ids.size:
        return as_int64(backend, ids)
    if count >> 62:
        raise Problem(Code.RESULT_TOO_LARGE, f"{count} segments are more than any result has", IDS)
    derive = partial(backend.locate, ids, (count,), 0, ids.shape, ignore)
    return backend.memos.recall(ids, ("padded", count, ignore), derive, is_index=True)


# Fusion relies on these two: all of their operand's ids name segments, and stay as they are.
SEGMENT_COUNT = Primitive("segment_count", _count, kind=Kind.MEASURES)
CHECKED_IDS = Primitive("checked_ids", _checked, kind=Kind.RETURNS)
_PADDED_COUNT = Primitive("padded_count", _count, kind=Kind.MEASURES)
_PADDED_IDS = Primitive("padded_ids", _padded, kind=Kind.RETURNS)


def by_ids(
    ids: Value, count: Dim | None, ignore: int | None = None, limit: str = "num_segments is"
) -> Segments:
    """The count is by default the least that will do. `limit` names it in an error."""
    graph = ids.graph
    if ignore is not None:
        count = graph.measure(_PADDED_COUNT, ids, ignore=ignore) if count is None else count
        params = {"count": count, "limit": limit, "ignore": ignore}
        return Segments(graph.add(_PADDED_IDS, (ids,), INT64, ids.shape, **params), count, True)
    if count is None:
        return Segments(ids, graph.measure(SEGMENT_COUNT, ids, ignore=None))
    checked = graph.add(CHECKED_IDS, (ids,), ids.dtype, ids.shape, count=count, limit=limit)
    return Segments(checked, count)


def _check_offsets(offsets: Array, rows: int) -> None:
    if offsets[0] != 0:
        fault = f"{OFFSETS}[0] is {offsets[0]}, but must be 0"
    elif (falls := offsets[1:] < offsets[:-1]).any():
        at = int(falls.argmax()) + 1
        fault = (
            f"{OFFSETS}[{at}] is {offsets[at]}, but must not be below {offsets[at - 1]} before it"
        )
    elif offsets[-1] != rows:
        fault = f"{OFFSETS}[{len(offsets) - 1}] is {offsets[-1]}, "
        fault += f"but the last one must be the number of rows of x, {rows}"
    else:
        return
    raise Problem(Code.INVALID_VALUE, fault, OFFSETS)


def _labels(backend: Backend, offsets: Array, rows: int) -> Array:
    def derive() -> Array:
        _check_offsets(backend.fetch(offsets), rows)
        ids = backend.empty((rows,), INT64)
        if rows:
            backend.label_rows(as_int64(backend, offsets), ids)
        return ids

    return backend.memos.recall(offsets, ("labels", rows), derive, is_index=True)


_LABELS = Primitive("label_rows", _labels, kind=Kind.RETURNS)


def ids_from(offsets: Value, rows: Dim) -> Value:
    return offsets.graph.add(_LABELS, (offsets,), INT64, (rows,), rows=rows)


def _rank(backend: Backend, ids: Array, ignore: int | None) -> tuple[Array, ...]:
    (first, ranks), counts = backend.rank(ids)
    if ignore is None or not ids.size:
        return first, ranks, counts

    def derive() -> tuple[Array, ...]:
        rows = backend.fetch(first)
        kept = backend.fetch(ids)[rows] != ignore
        renumbered = backend.upload(np.where(kept, kept.cumsum() - 1, kept.sum()))
        moved, column = backend.empty(ids.shape, INT64), (1, -1, 1)
        backend.gather(renumbered.reshape(column), ranks.reshape(column), moved.reshape(column))
        return backend.upload(rows[kept]), moved, backend.upload(backend.fetch(counts)[kept])

    return backend.memos.recall(ids, ("rank without", ignore), derive, is_index=True)


_RANK = Primitive("rank", _rank, kind=Kind.RETURNS)
_RANK_COUNT = Primitive("rank_count", lambda *a, **kw: len(_rank(*a, **kw)[0]), kind=Kind.MEASURES)


def by_rank(ids: Value, ignore: int | None = None) -> tuple[Segments, Value, Value]:
    """A segment for each distinct id, in sorted order; those ids; and how many rows each has."""
    count = ids.graph.measure(_RANK_COUNT, ids, ignore=ignore)
    results = (INT64, (count,)), (INT64, ids.shape), (INT64, (count,))
    first, ranks, counts = ids.graph.node(_RANK, (ids,), results, {"ignore": ignore}).results
    return Segments(ranks, count, ignore is not None), gather(ids, first), counts


def _top_rows(
    backend: Backend, x: Array, ids: Array, out: Array, smallest: bool, padded: bool
) -> None:
    if x.size and out.size:
        backend.top_rows(x, as_int64(backend, ids), out, smallest, padded)
    else:
        backend.zero(out)


_TOP_ROWS = Primitive("top_rows", _top_rows)


def top_rows(x: Value, segments: Segments, k: Dim = 1, smallest: bool = False) -> Value:
    """`Backend.top_rows`, of any numbers. The other axes of `x` become one."""
    keys = x.widened() if is_float(x.dtype) else x.astype(INT64)
    if x.dtype == UINT64:
        keys = keys + -(1 << 63)
    keys = keys.reshape((x.shape[0], width := count_of(x.shape[1:])))
    shape, params = (segments.count, k, width), {"smallest": smallest, "padded": segments.padded}
    return x.graph.add(_TOP_ROWS, (keys, segments.ids), INT64, shape, **params)


def _pick(backend: Backend, x: Array, rows: Array, ids: Array, out: Array, padded: bool) -> None:
    assert GATHER.run is not None
    GATHER.run(backend, x, rows, out, Along(by_slices=False, padded=True))


def _pick_vjp(node: Node, g: Value) -> Gradients:
    """Each row looks up whether it was picked, which is quicker than a scatter of elements."""
    (x, rows, ids), along = node.inputs, Along(padded=node.params["padded"])
    own = x.graph.positions((x.shape[0], *[1] * (x.rank - 1)), INT64)
    return [gather(rows, ids, along).equals(own).select(gather(g.widened(), ids, along), 0)]


_PICK = Primitive("pick_rows", _pick, _pick_vjp)


def first_extreme(x: Value, segments: Segments, smallest: bool) -> Value:
    """The maximum or minimum of each segment, whose gradient goes to its first row alone."""
    shape = (segments.count, *x.shape[1:])
    rows = top_rows(x, segments, 1, smallest).reshape(shape)
    return x.graph.add(_PICK, (x, rows, segments.ids), x.dtype, shape, padded=segments.padded)


def _matmul(
    backend: Backend, x: Array, weight: Array, ids: Array, out: Array, padded: bool
) -> None:
    if x.size and weight.size:
        backend.segment_matmul(x, as_int64(backend, ids), weight, out, padded)
    else:
        backend.zero(out)


def _outer(backend: Backend, x: Array, y: Array, ids: Array, out: Array, padded: bool) -> None:
    if x.size and out.size:
        backend.segment_outer(x, y, as_int64(backend, ids), out, padded)
    else:
        backend.zero(out)


def _matmul_vjp(node: Node, g: Value) -> Gradients:
    x, weight, ids = node.inputs
    segments = Segments(ids, weight.shape[0], node.params["padded"])
    return [segment_matmul(g, transpose(weight, (0, 2, 1)), segments), _outer_of(x, g, segments)]


def _outer_vjp(node: Node, g: Value) -> Gradients:
    x, y, ids = node.inputs
    segments = Segments(ids, g.shape[0], node.params["padded"])
    return [segment_matmul(y, transpose(g, (0, 2, 1)), segments), segment_matmul(x, g, segments)]


# The derivatives of each of these two are made of both.
SEGMENT_MATMUL = Primitive("segment_matmul", _matmul, _matmul_vjp)
_OUTER = Primitive("segment_outer", _outer, _outer_vjp)


def segment_matmul(x: Value, weight: Value, segments: Segments) -> Value:
    """For float32 or float64. A padding row is 0."""
    operands, shape = (x, weight, segments.ids), (x.shape[0], weight.shape[2])
    return x.graph.add(SEGMENT_MATMUL, operands, x.dtype, shape, padded=segments.padded)


def _outer_of(x: Value, y: Value, segments: Segments) -> Value:
    shape = (segments.count, x.shape[1], y.shape[1])
    return x.graph.add(_OUTER, (x, y, segments.ids), x.dtype, shape, padded=segments.padded)
