"""Sparse tensors in coordinate form: their checks, and moving rows between patterns."""

import numpy as np

from app.errors import Code, Problem
from app.kernels.interface import Backend, Scatter
from app.ops.checks import as_int64, first_where, wrong_shape
from app.ops.record import Specs
from app.tensors import INT64, MAX_RANK, Array


def check_layout(specs: Specs, indices: str, values: str) -> int:
    """Check what can be told without the data, and return the sparse tensor's rank."""
    coordinates, entries, shape = specs[indices], specs[values], specs["shape"]
    if coordinates.rank != 2:
        raise wrong_shape(indices, coordinates.shape, "it must be (sparse dimensions, entries)")
    sparse_rank, count = coordinates.shape
    if entries.shape[:1] != (count,):
        needed = f"{indices} has {count} entries, and each needs one row"
        raise wrong_shape(values, entries.shape, needed)
    rank = sparse_rank + entries.rank - 1
    if rank > MAX_RANK:
        raise wrong_shape(indices, coordinates.shape, f"a tensor has at most {MAX_RANK} dimensions")
    if shape.shape != (rank,):
        needed = f"it must list {rank} sizes: {sparse_rank} sparse and {entries.rank - 1} dense"
        raise wrong_shape("shape", shape.shape, needed)
    return rank


def check_sizes(shape: Array, name: str, values: Array) -> None:
    if (shape < 0).any():
        detail = f"{first_where('shape', shape, shape < 0)}, but a size cannot be negative"
        raise Problem(Code.INVALID_VALUE, detail, "shape")
    dense = tuple(shape.tolist()[len(shape) + 1 - values.ndim :])
    if dense != values.shape[1:]:
        raise wrong_shape(name, values.shape, f"shape gives the dense dimensions as {dense}")


def coordinates(backend: Backend, name: str, indices: Array, shape: Array) -> Array:
    """The indices as int64 keys, once each is known to lie inside the shape."""
    keys = as_int64(backend, indices)
    check_inside(backend, name, indices, keys, shape)
    return keys


def check_inside(backend: Backend, name: str, indices: Array, keys: Array, shape: Array) -> None:
    exact = indices if indices.dtype == np.uint64 else keys
    for dimension, size in enumerate(shape.tolist()[: len(indices)] if indices.size else ()):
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


def without_row(backend: Backend, keys: Array, row: int) -> Array:
    if row == 0:
        return keys[1:]
    if row == len(keys) - 1:
        return keys[:-1]

    def derive() -> Array:
        rest = backend.empty((len(keys) - 1, keys.shape[1]), INT64)
        backend.copy(keys[:row], rest[:row])
        backend.copy(keys[row + 1 :], rest[row:])
        return rest

    return backend.memos.recall(keys, ("without row", row, keys.shape), derive, is_index=True)


def distinct(backend: Backend, keys: Array, first: Array) -> Array:
    """The columns of `keys` at `first`, which are the first of each class of duplicates."""

    def derive() -> Array:
        columns = backend.empty((len(keys), len(first)), INT64)
        take_columns(backend, keys, first, columns)
        return columns

    return backend.memos.recall(keys, ("distinct", keys.shape), derive, is_index=True)


def take_columns(backend: Backend, matrix: Array, columns: Array, out: Array) -> None:
    backend.gather(matrix[:, :, None], columns.reshape(1, -1, 1), out[:, :, None])


def take_rows(backend: Backend, rows: Array, picks: Array, out: Array) -> None:
    if out.size:
        backend.gather(_flat_rows(rows), picks.reshape(1, -1, 1), _flat_rows(out))


def summed_rows(backend: Backend, rows: Array, targets: Array, count: int) -> Array:
    """`count` rows, each the sum of the rows that have it as their target."""
    out = backend.empty((count, *rows.shape[1:]), rows.dtype)
    if out.size:
        src = rows.reshape(1, len(rows), out.size // count)
        backend.scatter(Scatter("sum", count, targets.reshape(1, -1, 1), src, _flat_rows(out)))
    return out


def realigned(backend: Backend, keys: Array, other_keys: Array, other_values: Array) -> Array:
    """Another sparse tensor's values at the distinct coordinates `keys`; 0 where it has none."""
    count, total = keys.shape[1], keys.shape[1] + other_keys.shape[1]
    both = backend.empty((len(keys), total), INT64)
    backend.copy(keys, both[:, :count])
    backend.copy(other_keys, both[:, count:])
    classes = backend.duplicates(both)
    if classes is None:
        return summed_rows(backend, other_values[:0], backend.empty((0,), INT64), count)
    return summed_rows(backend, other_values, classes.inverse[count:], len(classes.first))[:count]


def _flat_rows(array: Array) -> Array:
    return array.reshape(1, len(array), -1)
