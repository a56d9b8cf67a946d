"""Launches loops, each as a kernel generated for it, and merges their partial results."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from app.kernels.cpu import grouping, schedule
from app.kernels.cpu.indices import wrapped
from app.kernels.cpu.team import Team, worth_streaming
from app.kernels.llvm.access import CACHE_LINE
from app.kernels.llvm.loops import AHEAD, source_of
from app.kernels.loops import BY_GROUP, PRODUCT, Index, Loop, Sink
from app.kernels.memos import address_of
from app.tensors import FLOAT64, Array, pieces

# The work of one chunk, in elements of terms. It takes some 50 microseconds.
_CHUNK_WORK = 1 << 20
# What any row costs, in the same unit.
_ROW_WORK = 32
# Short enough that a float64 sum does not drift, and that a cancel is soon seen.
_PART_ROWS = 4096
_INT32 = np.dtype(np.int32)


class _Groups(NamedTuple):
    offsets: Array
    # Each place's row, unless they are the same.
    order: Array | None
    plan: schedule.Schedule


@lru_cache(maxsize=1024)
def _chunk_rows(kernel: Loop) -> int:
    if any(sink.kind == "outer" for sink in kernel.sinks):
        # Each chunk has a whole matrix as its partial result.
        return 4 * _PART_ROWS
    terms = kernel.terms
    products = (t.width * terms[t.operands[0]].width for t in terms if t.function == PRODUCT)
    work = sum(term.width for term in terms) + sum(products) + _ROW_WORK
    # A power of two, so that loops over one index often share a schedule.
    return max(1 << (_CHUNK_WORK // work).bit_length(), 256)


def _narrowed(team: Team, values: Array) -> Array:
    """As int32, with spare entries for the prefetch."""
    result = team.empty((values.size + AHEAD,), _INT32)
    result[: values.size] = values
    result[values.size :] = 0
    return result


def _groups(team: Team, index: Index, padded: bool, chunk_rows: int) -> _Groups:
    """With `padded`, the rows that reach nothing form one more group."""

    def sort() -> tuple[Array, Array | None]:
        positions, ascending = wrapped(team, index.values, index.size, padded)
        offsets, order = grouping.by_position(team, positions, index.size + padded, ascending)
        return offsets, None if order is None else _narrowed(team, order)

    offsets, order = team.memos.recall(index.values, ("loop", index.size, padded), sort, True)
    return _Groups(
        offsets, order, schedule.of_groups(team, offsets, chunk_rows, max(chunk_rows, _PART_ROWS))
    )


def _by_place(team: Team, index: Index, padded: bool, order: Array | None) -> Array:
    """Read through the order, each entry would cost the kernel one more cache miss."""

    def derive() -> Array:
        positions = wrapped(team, index.values, index.size, padded)[0]
        return _narrowed(team, positions if order is None else positions.take(order[:-AHEAD]))

    also = () if order is None else (order,)
    return team.memos.recall(index.values, ("by place", index.size, padded), derive, also=also)


def run(
    team: Team, kernel: Loop, rows: int, constants: Sequence[int], indices: Sequence[Index],
    inputs: Sequence[Array], outputs: Sequence[Array],
) -> None:  # fmt: skip
    chunk_rows = _chunk_rows(kernel)
    groups = _groups(team, indices[0], kernel.padded[0], chunk_rows) if kernel.grouped else None
    order = groups.order if groups else None
    chunks = len(groups.plan.chunks) if groups else pieces(rows, chunk_rows)
    # These must live until the kernel has ended.
    lists = [
        _by_place(team, index, padded, order) if number or not groups else groups.offsets
        for number, (index, padded) in enumerate(zip(indices, kernel.padded, strict=True))
    ]
    results = list(_results(team, kernel, outputs, chunks, len(groups.plan.parts) if groups else 0))

    stored = [own[0] for sink, own, _ in results if sink.kind == "store"]
    streaming = any(map(worth_streaming, stored)) and not any(
        address_of(x) % CACHE_LINE for x in stored
    )
    words = [streaming, order is not None, rows, chunk_rows]
    tables = (
        (groups.plan.chunks, groups.offsets, groups.offsets if order is None else order)
        if groups
        else (None,) * 3
    )
    words += (*map(_address, tables), *constants)
    for places, index in zip(lists, indices, strict=True):
        words += (address_of(places), index.size)
    words += map(address_of, inputs)
    for _, own, partials in results:
        words += map(_address, (*own, partials))
    team.launch_generated(kernel, source_of, chunks, words)

    for sink, own, partials in results:
        if partials is not None and sink.kind in BY_GROUP:
            assert groups is not None
            _merge(sink, groups, partials, own)
        elif partials is not None:
            total = np.add.reduce(partials, axis=0)
            own[0].reshape(-1)[...] = total / rows if sink.kind == "average" else total


def _address(array: Array | None) -> int:
    return 0 if array is None else address_of(array)


def _results(
    team: Team, kernel: Loop, outputs: Sequence[Array], chunks: int, parts: int
) -> Iterator[tuple[Sink, list[Array], Array | None]]:
    """Each sink with its outputs, and room for its partial results if it has any."""
    for sink in kernel.sinks:
        count = 1 + sink.counts_ties
        own, outputs = list(outputs[:count]), outputs[count:]
        if sink.kind == "store" or (sink.kind in BY_GROUP and not parts):
            partials = None
        elif sink.kind in BY_GROUP:
            partials = team.empty((parts, count, kernel.terms[sink.terms[0]].width), FLOAT64)
        else:
            partials = team.empty((chunks, own[0].size), FLOAT64)
        yield sink, own, partials


def _merge(sink: Sink, groups: _Groups, partials: Array, outputs: list[Array]) -> None:
    """The parts of each split group, in order."""
    plan, values = groups.plan, partials[:, 0]
    split = plan.merges[:, schedule.FIRST_GROUP]
    combine = {"max": np.maximum, "min": np.minimum}.get(sink.kind, np.add)
    merged = [combine.reduceat(values, plan.first_parts)]
    if sink.kind == "mean":
        merged[0] /= (groups.offsets[split + 1] - groups.offsets[split])[:, None]
    if sink.counts_ties:
        wins = (values == np.repeat(merged[0], plan.part_counts, axis=0)) | np.isnan(values)
        merged.append(np.add.reduceat(partials[:, 1] * wins, plan.first_parts))
    real = split < len(outputs[0])
    for output, rows in zip(outputs, merged, strict=False):
        output.reshape(len(output), -1)[split[real]] = rows[real]
