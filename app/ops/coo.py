"""Sparse tensors in coordinate form: their checks, and moving rows between patterns."""

import numpy as np

from app.errors import Code, Problem
from app.graph.core import Kind, Primitive, Value
from app.graph.indexing import scatter
from app.graph.indices import as_int64, class_of, first_where
from app.graph.layout import concat, take_slice
from app.graph.sizes import Dim, Dims, differ, fixed, is_open
from app.kernels.interface import Backend, Classes
from app.ops.checks import wrong_shape
from app.tensors import INT64, MAX_RANK, UINT64, Array, Shape


def check_layout(indices: Value, name: str, values: Value, shape: Value) -> int:
    """Check what can be told without the data, and return the sparse tensor's rank."""
    if indices.rank != 2 or is_open(indices.shape[0]):
        raise wrong_shape("indices", indices.shape, "it must be (sparse dimensions, entries)")
    sparse_rank, count = fixed(indices.shape[0]), indices.shape[1]
    if differ(values.shape[:1], (count,)):
        needed = f"indices has {count} entries, and each needs one row"
        raise wrong_shape(name, values.shape, needed)
    rank = sparse_rank + values.rank - 1
    if rank > MAX_RANK:
        raise wrong_shape("indices", indices.shape, f"a tensor has at most {MAX_RANK} dimensions")
    if differ(shape.shape, (rank,)):
        needed = f"it must list {rank} sizes: {sparse_rank} sparse and {values.rank - 1} dense"
        raise wrong_shape("shape", shape.shape, needed)
    return rank


def _check_inside(backend: Backend, name: str, indices: Array, sizes: Array) -> None:
    exact = indices if indices.dtype == UINT64 else as_int64(backend, indices)
    for dimension, size in enumerate(sizes.tolist()[: len(indices)] if indices.size else ()):
        least, greatest = backend.bounds(exact[dimension])
        if least < 0 or greatest >= size:
            row = backend.fetch(indices[dimension])
            entry = int(((row < 0) | (row >= size)).argmax())
            raise Problem(
                Code.INDEX_OUT_OF_RANGE,
                f"{name}[{dimension}, {entry}] is {row[entry]}, "
                f"but dimension {dimension} has size {size}",
                name,
            )


def _listed(backend: Backend, shape: Array) -> Array:
    """A resident shape is read from its device only once."""
    return backend.memos.recall(shape, "listed", lambda: backend.fetch(shape).copy())


def _sizes(backend: Backend, shape: Array) -> Array:
    sizes = _listed(backend, shape)
    if (sizes < 0).any():
        detail = f"{first_where('shape', sizes, sizes < 0)}, but a size cannot be negative"
        raise Problem(Code.INVALID_VALUE, detail, "shape")
    return sizes


def _duplicates(
    backend: Backend, indices: Array, shape: Array, name: str, values: Shape
) -> Classes | None:
    """Checks the coordinates and the shape too. `values` is the shape of the tensor `name`."""
    sizes = _sizes(backend, shape)
    dense = tuple(sizes.tolist()[len(indices) :])
    if dense != values[1:]:
        raise wrong_shape(name, values, f"shape gives the dense dimensions as {dense}")
    # Any integers are safe to compare, and the same pass finds the bounds for the check.
    classes = backend.duplicates(as_int64(backend, indices))
    _check_inside(backend, "indices", indices, sizes)
    return classes


def _count(backend: Backend, indices: Array, shape: Array, values: Shape) -> int:
    classes = _duplicates(backend, indices, shape, "values", values)
    return int(indices.shape[1]) if classes is None else len(classes.first)


def _all_distinct(backend: Backend, indices: Array, shape: Array, values: Shape) -> Array:
    if (classes := _duplicates(backend, indices, shape, "out", values)) is None:
        return indices
    first, inverse = map(backend.fetch, classes)
    entry = int((first[inverse] != range(len(inverse))).argmax())
    raise Problem(
        Code.INVALID_VALUE,
        f"indices[:, {entry}] repeats indices[:, {first[inverse[entry]]}], but a saved result "
        "has each entry once: send the forward op's out_indices",
        "indices",
    )


def _inside(backend: Backend, indices: Array, shape: Array, name: str) -> Array:
    _check_inside(backend, name, indices, _listed(backend, shape))
    return indices


def _within(backend: Backend, indices: Array, sizes: Shape) -> Array:
    _check_inside(backend, "indices", indices, np.array(sizes))
    return indices


def _rows(backend: Backend, indices: Array, shape: Array, x: Shape) -> int:
    rows, columns = (sizes := _sizes(backend, shape)).tolist()
    if columns != x[0]:
        needed = f"the sparse matrix, of shape {(rows, columns)}, needs it to have {columns} rows"
        raise wrong_shape("x", x, needed)
    _check_inside(backend, "indices", indices, sizes)
    return int(rows)


_ROWS = Primitive("count_rows", _rows, kind=Kind.MEASURES)
_WITHIN = Primitive("coordinates_within", _within, kind=Kind.RETURNS)
_COUNT = Primitive("count_entries", _count, kind=Kind.MEASURES)
_ALL_DISTINCT = Primitive("distinct_coordinates", _all_distinct, kind=Kind.RETURNS)
_INSIDE = Primitive("checked_coordinates", _inside, kind=Kind.RETURNS)


def count_entries(indices: Value, shape: Value, values: Value) -> Dim:
    """The number of distinct coordinates, once they are known to lie inside the shape."""
    return indices.graph.measure(_COUNT, indices, shape, values=values.shape)


def count_rows(indices: Value, shape: Value, x: Value) -> Dim:
    """Of a matrix, once its coordinates are known to lie inside it, and `x` to fit its columns."""
    return indices.graph.measure(_ROWS, indices, shape, x=x.shape)


def within(indices: Value, sizes: Dims) -> Value:
    """The same indices, once they are known to lie inside these sizes."""
    return indices.graph.add(_WITHIN, (indices,), indices.dtype, indices.shape, sizes=sizes)


def all_distinct(indices: Value, shape: Value, out: Value) -> Value:
    """The same indices, once they are known to differ and to lie inside the shape."""
    return indices.graph.add(
        _ALL_DISTINCT, (indices, shape), indices.dtype, indices.shape, values=out.shape
    )


def inside(name: str, indices: Value, shape: Value) -> Value:
    return indices.graph.add(_INSIDE, (indices, shape), indices.dtype, indices.shape, name=name)


def realigned(keys: Value, other_keys: Value, other_values: Value) -> Value:
    """Another sparse tensor's values at the distinct coordinates `keys`; 0 where it has none."""
    count, others = keys.shape[1], other_keys.shape[1]
    classes = class_of(concat([keys.astype(INT64), other_keys.astype(INT64)], axis=1))
    summed = scatter(other_values, take_slice(classes, 0, count, others), count + others)
    return take_slice(summed, 0, 0, count)
