"""Launches loops, each as a kernel generated for it. Outer products go through cuBLAS."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from app.cache import WeighedCache
from app.kernels.cuda import grouping
from app.kernels.cuda.gpu import Gpu, OnGpu
from app.kernels.cuda.loop_source import Rendered, render
from app.kernels.cuda.modules import BLOCK, INDICES, WARP
from app.kernels.cuda.products import matmul
from app.kernels.cuda.totals import total
from app.kernels.interface import OutOfRange
from app.kernels.loops import BY_GROUP, Index, Loop, Sink
from app.tensors import FLOAT64, pieces

# With a sum over all rows, each warp leaves a row of partial sums. These many still fill a GPU.
_MOST_SUMMING_BLOCKS = 1024
# The factors of outer products that are stored at a time, in elements.
_BLOCK_ELEMENTS = 1 << 23
_PACK_BYTES = 16

# By the length of their text.
_RENDERED: WeighedCache[Rendered] = WeighedCache(1 << 26)


class _Groups(NamedTuple):
    """Each place's group, each group's first place, and each place's row (None: the same)."""

    keys: OnGpu
    offsets: OnGpu
    order: OnGpu | None


class _Operands(NamedTuple):
    constants: Sequence[int]
    indices: Sequence[Index]
    inputs: Sequence[OnGpu]


def run(
    gpu: Gpu, kernel: Loop, rows: int, constants: Sequence[int], indices: Sequence[Index],
    inputs: Sequence[OnGpu], outputs: Sequence[OnGpu],
) -> None:  # fmt: skip
    operands, left = _Operands(constants, indices, inputs), iter(outputs)
    results = [(sink, [next(left) for _ in range(1 + sink.counts_ties)]) for sink in kernel.sinks]
    if plain := [each for each in results if each[0].kind != "outer"]:
        _launch(gpu, kernel, range(rows), operands, plain)
    if outers := [(sink, own[0]) for sink, own in results if sink.kind == "outer"]:
        _outer_products(gpu, kernel, rows, operands, outers)


def _outer_products(
    gpu: Gpu, kernel: Loop, rows: int, operands: _Operands, outers: Sequence[tuple[Sink, OnGpu]]
) -> None:
    """The factors of a block of rows are stored as float64, and then multiplied."""
    terms = {number: kernel.terms[number] for sink, _ in outers for number in sink.terms}
    step = min(pieces(_BLOCK_ELEMENTS, sum(term.width for term in terms.values())), rows)
    factors = {n: gpu.empty((step, t.width), FLOAT64) for n, t in terms.items()}
    stores = [(Sink("store", (n,), "float64"), [factors[n]]) for n in terms]
    starts = range(0, rows, step)
    partials = [gpu.empty((len(starts), *out.shape), FLOAT64) for _, out in outers]
    for block, start in enumerate(starts):
        span = range(start, min(start + step, rows))
        _launch(gpu, kernel, span, operands, stores)
        for (sink, _), products in zip(outers, partials, strict=True):
            left, right = (factors[number][: len(span)] for number in sink.terms)
            matmul(gpu, left.T, right, products[block])
    for (_, out), products in zip(outers, partials, strict=True):
        total(gpu, products.reshape(1, len(starts), out.size), out)


def _launch(
    gpu: Gpu, kernel: Loop, span: range, operands: _Operands,
    results: Sequence[tuple[Sink, Sequence[OnGpu]]],
) -> None:  # fmt: skip
    """A store writes the first row of `span` to the first row of its output."""
    constants, indices, inputs = operands
    sinks = tuple(sink for sink, _ in results)
    arrays = (*inputs, *(array for _, own in results for array in own))
    module, part, row_work = _rendered(
        kernel, sinks, not any(x.address % _PACK_BYTES for x in arrays)
    )
    tasks = cuts = pieces(len(span), part)
    groups = None
    if any(sink.kind in BY_GROUP for sink in sinks):
        groups = _groups(gpu, indices[0], kernel.padded[0])
        tasks += indices[0].size + kernel.padded[0]
    blocks = pieces(tasks * WARP, BLOCK)
    if any(sink.kind in ("total", "average") for sink in sinks):
        blocks = min(blocks, _MOST_SUMMING_BLOCKS)

    lists: list[object] = []
    by = indices[0] if groups and groups.order is not None else None
    for number, (index, padded) in enumerate(zip(indices, kernel.padded, strict=True)):
        needed = number > 0 or groups is None
        lists += (_positions(gpu, index, padded, by, groups) if needed else None, index.size)
    written: list[OnGpu] = []
    totals = []
    for sink, own in results:
        width = kernel.terms[sink.terms[0]].width
        if sink.kind == "store":
            written += own
        elif sink.kind in BY_GROUP:
            # An extreme comes with its count of ties.
            words = 2 if sink.kind in ("max", "min") else 1
            written += (*own, gpu.empty((2 * cuts, width, words)))
        else:
            written.append(gpu.empty((1, blocks * BLOCK // WARP, width), FLOAT64))
            totals.append((written[-1], own[0], len(span) if sink.kind == "average" else 1))

    gpu.launch(
        module, "loop", blocks * BLOCK, span.start, span.stop, tasks, *(groups or (None,) * 3),
        *constants, *lists, *inputs, *written, work=len(span) * row_work,
    )  # fmt: skip
    if groups and len(span) > part:
        size = indices[0].size
        gpu.launch(module, "merge_parts", cuts * BLOCK, cuts, *groups[:2], size, *written)
    for partials, out, divisor in totals:
        total(gpu, partials, out, divisor)


def _rendered(kernel: Loop, sinks: tuple[Sink, ...], aligned: bool) -> Rendered:
    key = kernel.key, sinks, aligned
    if (known := _RENDERED.get(key)) is None:
        known = render(kernel, sinks, aligned)
        _RENDERED.put(key, known, len(known.module.text or ""))
    return known


def _groups(gpu: Gpu, index: Index, padded: bool) -> _Groups:
    """With `padded`, the rows that reach nothing form one more group."""
    _, keys, order = grouping.by_index(
        gpu, index.values.reshape(1, index.values.size, 1), index.size, padded
    )

    def derive() -> OnGpu:
        offsets = gpu.empty((index.size + padded + 1,))
        gpu.launch(INDICES, "find_offsets", offsets.size, keys, keys.size, offsets, offsets.size)
        return offsets

    offsets = gpu.resources.memos.recall(index.values, ("offsets", index.size, padded), derive)
    return _Groups(keys, offsets, order)


def _positions(
    gpu: Gpu, index: Index, padded: bool, by: Index | None, groups: _Groups | None
) -> OnGpu:
    """As int32, in the order of the groups, which are those of `by` if they have an order."""

    def derive() -> OnGpu:
        values, order = index.values, groups and groups.order
        positions, fault = gpu.empty((values.size,), np.dtype(np.int32)), gpu.zeros(1)
        gpu.launch(
            INDICES, "find_positions", values.size, values, order, positions, values.size,
            index.size, padded, fault,
        )  # fmt: skip
        if gpu.fetch(fault)[0]:
            raise OutOfRange
        return positions

    tag = "positions", index.size, padded, by and by.size
    return gpu.resources.memos.recall(index.values, tag, derive, also=(by.values,) if by else ())
