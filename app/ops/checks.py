"""Checks and conversions that several ops share."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from app.errors import Code, Problem
from app.kernels.interface import Backend
from app.ops.record import GRAD_OUT
from app.tensors import INT64, Array, DType, Shape, TensorSpec


def axis_of(axis: int, rank: int, tensor: str, parameter: str = "axis") -> int:
    """The axis counted from the front. A 0-d tensor counts as one element on one axis."""
    count = max(rank, 1)
    if not -count <= axis < count:
        raise Problem(
            Code.INVALID_PARAMETER,
            f"{parameter} is {axis}, but {tensor} has {rank} dimensions: "
            f"it must be from {-count} to {count - 1}",
            parameter,
        )
    return axis % count


def distinct_axes(axes: Sequence[int], rank: int, tensor: str) -> tuple[int, ...]:
    """The parameter `axes`, counted from the front."""
    counted = tuple(axis_of(axis, rank, tensor, "axes") for axis in axes)
    for axis in counted:
        if counted.count(axis) > 1:
            detail = f"axes is {tuple(axes)}, which names axis {axis} of {tensor} more than once"
            raise Problem(Code.INVALID_PARAMETER, detail, "axes")
    return counted


def wrong_shape(name: str, shape: Shape, needed: str) -> Problem:
    return Problem(Code.INVALID_SHAPE, f"{name} has shape {shape}, but {needed}", name)


def check_grad_out(shape: Shape, out: TensorSpec, name: str = GRAD_OUT) -> None:
    """It has the shape of `out`, as far as that is known, or is one number."""
    fits = len(shape) == out.rank and all(
        needed in (None, size) for size, needed in zip(shape, out.sizes, strict=True)
    )
    if shape and not fits:
        sizes = str(out.sizes).replace("None", "any")
        like = name.removeprefix("grad_")
        raise wrong_shape(name, shape, f"it must be one number, or {sizes} like {like}")


def first_where(name: str, values: Array, bad: Array) -> str:
    """The first offending element, as in `index[3, 1] is 7`."""
    where = np.unravel_index(int(bad.argmax()), values.shape)
    subscript = f"[{', '.join(map(str, where))}]" if where else ""
    return f"{name}{subscript} is {values[where]}"


def check_index(backend: Backend, index: Array, size: int, axis: int, ignore: int | None) -> None:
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


def segment_count(backend: Backend, ids: Array, given: int | None) -> int:
    """The number of segments, once each id is known to name one."""
    least, greatest = backend.bounds(ids) if ids.size else (0, -1)
    count = greatest + 1 if given is None else given
    if least >= 0 and greatest < count:
        return count
    ids, name = backend.fetch(ids), "segment_ids"
    if least < 0:
        fault = f"{first_where(name, ids, ids < 0)}, but ids start at 0 (compact=true takes any)"
    else:
        fault = f"{first_where(name, ids, ids >= count)}, but num_segments is {count}"
    raise Problem(Code.INDEX_OUT_OF_RANGE, fault, name)


def converted(backend: Backend, array: Array, dtype: DType, shape: Shape | None = None) -> Array:
    """A contiguous array of this dtype, stretched to `shape`. A copy only where it must be."""
    shape = array.shape if shape is None else shape
    if array.dtype == dtype and array.shape == shape and array.flags.c_contiguous:
        return array
    result = backend.empty(shape, dtype)
    backend.copy(array, result)
    return result


def as_int64(backend: Backend, integers: Array) -> Array:
    """uint64 values past 2^63 turn negative, but stay distinct."""
    if integers.dtype == INT64:
        return converted(backend, integers, INT64)
    derive = partial(converted, backend, integers, INT64)
    return backend.memos.recall(integers, "int64", derive, is_index=True).reshape(integers.shape)


def fill_with_zeros(backend: Backend, *results: Array | None) -> None:
    for result in results:
        if result is not None:
            backend.zero(result)
