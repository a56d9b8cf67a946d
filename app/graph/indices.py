"""Primitives on indices alone: checking them, and finding the equal ones. None has a gradient."""

from functools import partial

import numpy as np

from app.errors import Code, Problem
from app.graph.core import Kind, Primitive, Value
from app.graph.layout import converted
from app.graph.sizes import Dim, Dims, Size
from app.kernels.interface import Backend
from app.tensors import INT64, UINT64, Array, Shape

_IDS = "segment_ids"


def as_int64(backend: Backend, integers: Array) -> Array:
    """uint64 values past 2^63 turn negative, but stay distinct."""
    if integers.dtype == INT64:
        return integers
    derive = partial(converted, backend, integers, INT64)
    return backend.memos.recall(integers, "int64", derive, is_index=True).reshape(integers.shape)


def first_where(name: str, values: Array, bad: Array) -> str:
    """The first offending element, as in `index[3, 1] is 7`."""
    where = np.unravel_index(int(bad.argmax()), values.shape)
    subscript = f"[{', '.join(map(str, where))}]" if where else ""
    return f"{name}{subscript} is {values[where]}"


def check_index(
    backend: Backend, index: Array, size: int, axis: int, ignore: int | None = None
) -> None:
    if index.size == 0:
        return
    least, greatest = backend.bounds(index)
    if -size <= least and greatest < size:
        return
    index = backend.fetch(index)
    bad = (index < -size) | (index >= size)
    if ignore is not None:
        bad &= index != ignore
    if bad.any():
        detail = f"{first_where('index', index, bad)}, but axis {axis} of x has size {size}"
        raise Problem(Code.INDEX_OUT_OF_RANGE, detail, "index")


def _locate(
    backend: Backend, index: Array, laid_out: Shape, space: Shape, axis: int, shape: Shape,
    ignore: int | None, named_axis: int,
) -> Array:  # fmt: skip
    check_index(backend, index, space[axis], named_axis, ignore)
    if 0 in shape:
        return backend.empty(shape, INT64)
    return backend.locate(index.reshape(laid_out), space, axis, shape, ignore)


_LOCATE = Primitive("locate", _locate, kind=Kind.RETURNS)


def locate(
    index: Value, laid_out: Dims, space: Dims, axis: int, shape: Dims,
    ignore: int | None, named_axis: int,
) -> Value:  # fmt: skip
    """`Backend.locate`, for the index in the shape `laid_out`. Errors speak of `named_axis`."""
    return index.graph.add(
        _LOCATE, (index,), INT64, shape, laid_out=laid_out, space=space, axis=axis, shape=shape,
        ignore=ignore, named_axis=named_axis,
    )  # fmt: skip


def _segment_count(backend: Backend, ids: Array, given: int | None = None) -> int:
    """The number of segments, once each id is known to name one."""
    exact = ids if ids.dtype == UINT64 else as_int64(backend, ids)
    least, greatest = backend.bounds(exact) if ids.size else (0, -1)
    count = greatest + 1 if given is None else given
    if least >= 0 and greatest < count:
        return count
    ids = backend.fetch(ids)
    if least < 0:
        fault = f"{first_where(_IDS, ids, ids < 0)}, but ids start at 0 (compact=true takes any)"
    else:
        fault = f"{first_where(_IDS, ids, ids >= count)}, but num_segments is {count}"
    raise Problem(Code.INDEX_OUT_OF_RANGE, fault, _IDS)


def _checked_ids(backend: Backend, ids: Array, count: int) -> Array:
    _segment_count(backend, ids, count)
    return ids


SEGMENT_COUNT = Primitive("segment_count", _segment_count, kind=Kind.MEASURES)
CHECKED_IDS = Primitive("checked_ids", _checked_ids, kind=Kind.RETURNS)


def segments(ids: Value, count: Dim | None) -> tuple[Value, Dim]:
    """Ids that are known to lie from 0 to below the count, which is by default the least such."""
    if count is None:
        return ids, ids.graph.measure(SEGMENT_COUNT, ids)
    return ids.graph.add(CHECKED_IDS, (ids,), ids.dtype, ids.shape, count=count), count


def _rank(backend: Backend, ids: Array) -> tuple[Array, ...]:
    classes, counts = backend.rank(ids)
    return (*classes, counts)


_RANK = Primitive("rank", _rank, kind=Kind.RETURNS)
_RANK_COUNT = Primitive("rank_count", lambda *args: len(_rank(*args)[0]), kind=Kind.MEASURES)


def ranked(ids: Value) -> tuple[Value, ...]:
    """For the distinct ids in sorted order: the first row of each, each row's rank, and counts."""
    count: Size = ids.graph.measure(_RANK_COUNT, ids)
    results = (INT64, (count,)), (INT64, ids.shape), (INT64, (count,))
    return ids.graph.node(_RANK, (ids,), results, {}).results


def key_rows(backend: Backend, keys: Array, without: int | None) -> Array:
    """Ids (n,) or coordinates (k, n) as the int64 matrix that kernels take, less one row."""
    keys = as_int64(backend, keys if keys.ndim == 2 else keys[None])
    if without is None:
        return keys
    if without in (0, len(keys) - 1):
        return keys[1:] if without == 0 else keys[:-1]

    def derive() -> Array:
        rest = backend.empty((len(keys) - 1, keys.shape[1]), INT64)
        backend.copy(keys[:without], rest[:without])
        backend.copy(keys[without + 1 :], rest[without:])
        return rest

    return backend.memos.recall(keys, ("without row", without, keys.shape), derive, is_index=True)


def _classes(backend: Backend, keys: Array, without: int | None) -> tuple[Array, Array]:
    if (found := backend.duplicates(key_rows(backend, keys, without))) is not None:
        return found
    rows = backend.upload(np.arange(keys.shape[-1]))
    return rows, rows


_CLASS_OF = Primitive("class_of", lambda *args, **kw: _classes(*args, **kw)[1], kind=Kind.RETURNS)
_FIRSTS = Primitive(
    "firsts", lambda backend, keys: _classes(backend, keys, None)[0], kind=Kind.RETURNS
)


def class_of(keys: Value, without: int | None = None) -> Value:
    """For each column of `keys`, the number of its class of equal ones, by first occurrence."""
    return keys.graph.add(_CLASS_OF, (keys,), INT64, keys.shape[-1:], without=without)


def firsts(keys: Value, count: Dim) -> Value:
    """The first column of each of the `count` classes."""
    return keys.graph.add(_FIRSTS, (keys,), INT64, (count,))
