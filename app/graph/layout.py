"""Primitives that only move elements: transposing, slicing, padding and joining."""

import math
from collections.abc import Sequence

from app.graph.core import Gradients, Kind, Node, Primitive, Value
from app.graph.sizes import Dim, Dims, count_of, is_long
from app.kernels.interface import Backend
from app.tensors import Array, DType, Shape


def _transpose(backend: Backend, x: Array, out: Array, order: tuple[int, ...]) -> None:
    backend.copy(x.transpose(order), out)


def _transpose_vjp(node: Node, g: Value) -> Gradients:
    order = node.params["order"]
    return [transpose(g, [order.index(axis) for axis in range(len(order))])]


TRANSPOSE = Primitive("transpose", _transpose, _transpose_vjp)


def moves_elements(shape: Dims, order: Sequence[int]) -> bool:
    long_axes = [axis for axis in order if is_long(shape[axis])]
    return long_axes != sorted(long_axes)


def transpose(x: Value, order: Sequence[int]) -> Value:
    if x.node.primitive is TRANSPOSE:
        x, order = x.node.operand(0), [x.node.params["order"][axis] for axis in order]
    shape = tuple(x.shape[axis] for axis in order)
    if not moves_elements(x.shape, order):
        return x.reshape(shape)
    return x.graph.add(TRANSPOSE, (x,), x.dtype, shape, order=tuple(order))


def _window(whole: Array, axis: int, start: int, step: int, count: int) -> Array:
    step = step if count > 1 else 1
    stop = start + count * step
    return whole[(*[slice(None)] * axis, slice(start, stop if stop >= 0 else None, step))]


def _slice(backend: Backend, x: Array, out: Array, axis: int, start: int, step: int) -> None:
    if out.size:
        backend.copy(_window(x, axis, start, step, out.shape[axis]), out)


def _pad(backend: Backend, x: Array, out: Array, axis: int, start: int, step: int) -> None:
    backend.zero(out)
    if x.size:
        backend.copy(x, _window(out, axis, start, step, x.shape[axis]))


def _slice_vjp(node: Node, g: Value) -> Gradients:
    x, params = node.operand(0), node.params
    axis, start, step = params.get("axis", 0), params["start"], params.get("step", 1)
    return [x.graph.add(PAD, (g,), x.dtype, x.shape, axis=axis, start=start, step=step)]


def _pad_vjp(node: Node, g: Value) -> Gradients:
    axis, start, step = (node.params[name] for name in ("axis", "start", "step"))
    return [take_slice(g, axis, start, node.operand(0).shape[axis], step)]


def _rows(backend: Backend, x: Array, start: int, count: int) -> Array:
    return x[start : start + count]


SLICE = Primitive("slice", _slice, _slice_vjp)
# Neighbouring rows are a view, which shares what is remembered of a resident, such as its sort.
ROW_VIEW = Primitive("row_view", _rows, _slice_vjp, Kind.RETURNS)
PAD = Primitive("pad", _pad, _pad_vjp)


def resized(shape: Dims, axis: int, size: Dim) -> Dims:
    return (*shape[:axis], size, *shape[axis + 1 :])


def take_slice(x: Value, axis: int, start: Dim, count: Dim, step: int = 1) -> Value:
    """`count` places along the axis, which all lie inside it. The step may be negative."""
    if step == 1 and count == x.shape[axis]:
        return x
    shape = resized(x.shape, axis, count)
    if (axis, step) == (0, 1):
        return x.graph.add(ROW_VIEW, (x,), x.dtype, shape, start=start, count=count)
    return x.graph.add(SLICE, (x,), x.dtype, shape, axis=axis, start=start, step=step)


def _concat(backend: Backend, *arrays: Array, axis: int) -> None:
    *parts, out = arrays
    start = 0
    for part in parts:
        if part.size:
            backend.copy(part, _window(out, axis, start, 1, part.shape[axis]))
        start += part.shape[axis]


def _concat_vjp(node: Node, g: Value) -> Gradients:
    axis, gradients = node.params["axis"], []
    start: Dim = 0
    for part in node.inputs:
        gradients.append(take_slice(g, axis, start, part.shape[axis]))
        start = start + part.shape[axis]
    return gradients


CONCAT = Primitive("concat", _concat, _concat_vjp)


def concat(parts: Sequence[Value], axis: int) -> Value:
    first = parts[0]
    shape = resized(first.shape, axis, sum(part.shape[axis] for part in parts))
    return first.graph.add(CONCAT, tuple(parts), first.dtype, shape, axis=axis)


def flattened(x: Value) -> Value:
    return x.reshape((count_of(x.shape),))


def converted(backend: Backend, array: Array, dtype: DType) -> Array:
    """For a primitive's `run`: a contiguous array of this dtype, copied only if it must be."""
    if array.dtype == dtype and array.flags.c_contiguous:
        return array
    result = backend.empty(array.shape, dtype)
    backend.copy(array, result)
    return result


def around(shape: Shape, axis: int) -> Shape:
    """The (outer, n, inner) form that kernels take."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
