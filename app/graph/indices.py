"""Primitives on indices alone: checking them, and finding the equal ones. None has a gradient."""

from functools import partial

import numpy as np

from app.errors import Code, Problem
from app.graph.core import Kind, Primitive, Value
from app.graph.layout import converted
from app.graph.sizes import Dim, Dims
from app.kernels.interface import Backend
from app.tensors import INT64, Array, Shape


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
