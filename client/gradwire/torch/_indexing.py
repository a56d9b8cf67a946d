"""Rows for operators that read or write at an index."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import torch

from gradwire.torch._elementwise import scaled
from gradwire.torch._layout import cut
from gradwire.torch._rows import Builder, Size, Unsupported, Value, is_full_of, row
from gradwire.torch._steps import Step

_REDUCERS = {"amax": "max", "amin": "min", "add": "sum", "multiply": "prod"}


def _alike_off(axis: int, *tensors: Value) -> bool:
    return len({x.shape[:axis] + x.shape[axis + 1 :] for x in tensors}) == 1


def _vector(b: Builder, index: Value) -> Step:
    return index.step if index.rank == 1 else b.reshape(index, [-1])


@row("index_select")
def _index_select(b: Builder, x: Value, dim: int, index: Value) -> Step:
    return b.take(x, b.not_negative(_vector(b, index)), x.axis(dim))


@row("gather")
def _gather(b: Builder, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Step:
    axis = x.axis(dim)
    if (vector := index.vector_along(axis)) and _alike_off(axis, x, index):
        return b.take(x, b.not_negative(vector), axis)
    return b.add("gather", {"x": x, "index": b.not_negative(index)}, axis=axis)


@row("embedding")
def _embedding(
    b: Builder, weight: Value, indices: Value, padding_idx: int = -1,
    scale_grad_by_freq: bool = False, sparse: bool = False,
) -> Step:  # fmt: skip
    if scale_grad_by_freq:
        raise Unsupported("with scale_grad_by_freq")
    rows = b.take(weight, b.not_negative(indices))
    if padding_idx < 0:
        return rows
    padded = b.reshape(b.binary("equal", indices, padding_idx), [*b.dims(indices), 1])
    return b.where(padded, b.unary("stop_gradient", rows), rows)


def _scattered(
    b: Builder, x: Any, index: Any, src: Any, axis: int, how: str = "assign", own: bool = True
) -> Any:
    """`own` is `include_self`. The server's scatter takes no booleans."""
    dtype = torch.int64 if b.dtype == torch.bool else b.dtype
    inputs = {"x": b.cast(x, dtype), "index": index, "src": b.cast(src, dtype)}
    out = b.add("scatter", inputs, axis=axis, reduce=how, include_self=own)
    if how == "assign" and dtype.is_floating_point and isinstance(src, Value | Step):
        # PyTorch gives a place's gradient to all that write there, and not only to the last.
        sums = b.add("scatter", inputs, axis=axis, reduce="sum", include_self=False)
        out = b.add("saved", {"x": sums, "value": out})
    return b.cast(out)


def _by_slices(
    b: Builder, x: Value, axis: int, index: Step, src: Any, how: str, own: bool = True
) -> Any:
    """Rows that are pooled become a `segment_reduce`, which fuses with what makes them."""
    zeros = is_full_of(x.step, 0)
    if axis == 0 and x.rank and x.dtype != torch.bool and isinstance(src, Value | Step):
        count = x.step.params["shape"][0] if zeros else b.size(x, 0)
        if how == "sum" and own:
            sums = b.segments(src, index, count)
            return sums if zeros else b.binary("add", x, sums)
        if zeros and not own and how in ("sum", "mean", "max", "min"):
            return b.segments(src, index, count, how)
    return _scattered(b, x, b.not_negative(index), src, axis, how, own)


@row("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_reduce.two")
def _scatter(
    b: Builder, x: Value, dim: int, index: Value, src: Any, reduce: str = "assign",
    include_self: bool = True,
) -> Any:  # fmt: skip
    axis, how = x.axis(dim), _REDUCERS.get(reduce, reduce)
    fits = not isinstance(src, Value) or src.shape == index.shape
    if fits and _alike_off(axis, x, index) and (vector := index.vector_along(axis)):
        rows = b.full(b.dims(index), src) if isinstance(src, Step) else src
        return _by_slices(b, x, axis, vector, rows, how, include_self)
    return _scattered(b, x, b.not_negative(index), src, axis, how, include_self)


@row("scatter_add")
def _scatter_add(b: Builder, x: Value, dim: int, index: Value, src: Value) -> Any:
    return _scatter(b, x, dim, index, src, "sum")


@row("index_add")
def _index_add(b: Builder, x: Value, dim: int, index: Value, src: Value, alpha: Any = 1) -> Any:
    return _by_slices(b, x, x.axis(dim), _vector(b, index), scaled(b, src, alpha), "sum")


@row("index_reduce")
def _index_reduce(
    b: Builder, x: Value, dim: int, index: Value, src: Value, reduce: str, include_self: bool = True
) -> Any:
    how = _REDUCERS.get(reduce, reduce)
    return _by_slices(b, x, x.axis(dim), _vector(b, index), src, how, include_self)


@row("slice_scatter")
def _slice_scatter(
    b: Builder, x: Value, src: Value, dim: int = 0, start: Any = None, end: Any = None,
    step: int = 1,
) -> Any:  # fmt: skip
    places = Value(b.arange(b.size(x, dim)), (x.shape[dim],))
    chosen = cut(b, places, 0, start, end, step)
    return b.cast(src) if chosen is places else _scattered(b, x, chosen, src, x.axis(dim))


@row("select_scatter")
def _select_scatter(b: Builder, x: Value, src: Value, dim: int, index: Size) -> Any:
    axis, sizes = x.axis(dim), b.dims(src)
    src_with_axis = b.reshape(src, [*sizes[:axis], 1, *sizes[axis:]])
    return _scattered(b, x, b.full([1], index, torch.int64), src_with_axis, axis)


class _Addressed(NamedTuple):
    """`x[indices]` is `take(x, places, axis)`, once the indexed axes of x are merged into one."""

    x: Step
    places: Step
    rank_of_places: int
    axis: int
    # The axes of the original in their order here, and their sizes.
    order: list[int]
    sizes: list[Size]
    # How many of them were merged.
    merged: int


def _addressed(b: Builder, x: Value, indices: Sequence[Value | None]) -> _Addressed:
    sizes, axes, parts, rank, axis = b.dims(x), list[int](), list[tuple[Step, Size]](), 0, 0
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        span = index.rank if index is not None and is_mask else 1
        if index is not None:
            if not span:
                raise Unsupported("with a single boolean as the index")
            places = index.step
            if is_mask:
                places = _places_of(b, index.step)
            parts.append((places, b.product(sizes[axis : axis + span])))
            axes, rank = [*axes, *range(axis, axis + span)], max(rank, 1 if is_mask else index.rank)
        axis += span

    order, first, source = list(range(x.rank)), axes[0], x.step
    if axes != order[first : first + len(axes)]:
        # As in NumPy, what indices pick that lie apart comes first.
        order, first = axes + [other for other in order if other not in axes], 0
        source, sizes = b.unary("transpose", x, axes=order), [sizes[other] for other in order]
    if len(axes) > 1:
        merged = b.product(sizes[first : first + len(axes)])
        source = b.reshape(source, [*sizes[:first], merged, *sizes[first + len(axes) :]])
    if len(parts) > 1:
        # This wraps negative indices, and refuses one that would run over into the next row.
        parts = [(b.take(b.arange(size), places), size) for places, size in parts]
    places = reduce(
        lambda high, low: b.binary("add", b.binary("multiply", high, low[1]), low[0]),
        parts[1:],
        parts[0][0],
    )
    return _Addressed(source, places, rank, first, order, sizes, len(axes))


@row("index.Tensor _unsafe_index.Tensor")
def _index(b: Builder, x: Value, indices: Sequence[Value | None]) -> Step:
    at = _addressed(b, x, indices)
    return b.take(at.x, at.places, at.axis)


@row("index_put _unsafe_index_put")
def _index_put(
    b: Builder, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False
) -> Any:
    mask, *others = indices
    if mask is not None and mask.dtype == torch.bool and not (others or values.rank or accumulate):
        rows = b.reshape(mask, b.dims(mask) + [1] * (x.rank - mask.rank))
        return b.where(rows, b.cast(values), x)
    at = _addressed(b, x, indices)
    before, after = at.sizes[: at.axis], at.sizes[at.axis + at.merged :]
    counts = [b.unary("size", at.places, axis=axis) for axis in range(at.rank_of_places)]
    picked = [*before, *counts, *after]
    # PyTorch lets the values have further leading axes of size 1.
    given = b.reshape(values, b.dims(values)[max(values.rank - len(picked), 0) :])
    src = b.reshape(b.full(picked, given), [*before, b.product(counts), *after])
    how = "sum" if accumulate else "assign"
    out = b.reshape(_scattered(b, at.x, b.reshape(at.places, [-1]), src, at.axis, how), at.sizes)
    back = [at.order.index(axis) for axis in range(x.rank)]
    return out if back == sorted(back) else b.unary("transpose", out, axes=back)


@row("masked_select")
def _masked_select(b: Builder, x: Value, mask: Value) -> Step:
    if mask.shape == x.shape:
        return _index(b, x, [mask])
    both = b.where(mask, x, x)
    sizes = [b.unary("size", both, axis=axis) for axis in range(max(x.rank, mask.rank))]
    return b.take(b.reshape(both, [-1]), _places_of(b, b.full(sizes, mask, torch.bool)))


def _places_of(b: Builder, mask: Step) -> Step:
    return b.unary("reshape", b.unary("nonzero", b.reshape(mask, [-1])), shape=[-1])


@row("masked_scatter")
def _masked_scatter(b: Builder, x: Value, mask: Value, source: Value) -> Step:
    if b.shape != x.shape:
        raise Unsupported("with a mask that is larger than the tensor")
    places = _places_of(b, b.full(b.dims(x), mask, torch.bool))
    src = b.take(b.reshape(source, [-1]), b.arange(b.unary("size", places, axis=0)))
    return b.reshape(_scattered(b, b.reshape(x, [-1]), places, src, 0), b.dims(x))


@row("unfold")
def _unfold(b: Builder, x: Value, dimension: int, size: Size, step: int) -> Step:
    axis, length = x.axis(dimension), b.full((), b.size(x, dimension), torch.int64)
    end = b.binary("add", b.binary("subtract", length, size), 1)
    starts = b.add("arange", {}, stop=end, step=step, dtype=torch.int64)
    windows = b.take(x, b.binary("add", b.reshape(starts, [-1, 1]), b.arange(size)), axis)
    order = [*range(axis + 1), *range(axis + 2, x.rank + 1), axis + 1]
    return b.unary("transpose", windows, axes=order)


@row("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    b: Builder, weight: Value, indices: Value, offsets: Value, scale_grad_by_freq: bool = False,
    mode: int = 0, sparse: bool = False, per_sample_weights: Value | None = None,
    include_last_offset: bool = False, padding_idx: int = -1,
) -> tuple[Any, ...]:  # fmt: skip
    if padding_idx >= 0:
        raise Unsupported("with padding_idx")
    rows = _embedding(b, weight, indices, scale_grad_by_freq=scale_grad_by_freq)
    if per_sample_weights is not None:
        rows = b.binary("multiply", rows, b.reshape(per_sample_weights, [-1, 1]))
    end = b.full([1], b.size(indices, 0), offsets.dtype)
    pointers = offsets if include_last_offset else b.add("concat", {"a": offsets, "b": end})
    how: dict[str, Any] = {
        "reduce": ("sum", "mean", "max")[mode],
        "ties": "first" if mode == 2 else None,
    }
    return b.add("segment_reduce", {"x": rows, "offsets": pointers}, **how), None, None, None


@row("bincount")
def _bincount(b: Builder, x: Value, weights: Value | None = None, minlength: Size = 0) -> Step:
    ends = b.binary("add", b.cast(x, torch.int64), 1), b.full([1], minlength, torch.int64)
    count = b.unary("max", b.add("concat", dict(zip("ab", ends, strict=True))))
    return b.segments(b.full(b.dims(x), 1) if weights is None else b.cast(weights), x, count)


@row("nonzero")
def _nonzero(b: Builder, x: Value) -> Step:
    return b.unary("transpose", b.unary("nonzero", x))


@row("diagonal")
def _diagonal(b: Builder, x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Step:
    pair = [x.axis(dim1), x.axis(dim2)]
    rest = [axis for axis in range(x.rank) if axis not in pair]
    rows = b.unary("transpose", x, axes=rest + pair)
    for axis, skipped in ((-2, max(-offset, 0)), (-1, max(offset, 0))):
        rows = b.unary("slice", rows, axis=axis, start=skipped)
    height, width = (b.unary("size", rows, axis=axis) for axis in (-2, -1))
    flat = b.reshape(rows, [*(b.size(x, axis) for axis in rest), b.product([height, width])])
    steps = b.arange(b.binary("minimum", height, width))
    return b.take(flat, b.binary("multiply", steps, b.binary("add", width, 1)), len(rest))


@row("repeat_interleave.Tensor")
def _repeat_interleave(b: Builder, repeats: Value, output_size: Size | None = None) -> Any:
    """Each place gets the number of runs that have ended by then."""
    total = b.unary("sum", b.cast(repeats, torch.int64))
    if output_size is not None:
        b.conditions[b.binary("equal", total, output_size)] = "output_size must be the total"
    b.not_negative(repeats)
    count = total if output_size is None else output_size
    ones, ends = b.full(b.dims(repeats), 1), b.unary("cumsum", repeats, axis=0)
    ended = b.segments(ones, ends, b.binary("add", b.full((), count, torch.int64), 1))
    return b.cast(b.unary("slice", b.unary("cumsum", ended, axis=0), stop=count))


def _triangle(side: str, b: Builder, rows: Size, columns: Size, offset: Size = 0) -> Any:
    diagonal = b.reshape(b.binary("add", b.arange(rows), offset), [-1, 1])
    return b.cast(b.unary("nonzero", b.binary(side, b.arange(columns), diagonal)))


row("triu_indices")(partial(_triangle, "greater_equal"))
row("tril_indices")(partial(_triangle, "less_equal"))


@row("bucketize.Tensor")
def _bucketize(
    b: Builder, x: Value, boundaries: Value, out_int32: bool = False, right: bool = False
) -> Any:
    """Counts the boundaries that a value is not below, so that NaN comes last."""
    dtype = torch.promote_types(x.dtype, boundaries.dtype)
    values = b.reshape(b.cast(x, dtype), [*b.dims(x), 1])
    below = b.binary("less" if right else "less_equal", values, b.cast(boundaries, dtype))
    return b.cast(b.unary("sum", b.unary("logical_not", below), axis=-1))
