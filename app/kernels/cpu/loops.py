"""Launches loops, each as a kernel generated for it, and merges their partial results."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from app.kernels.cpu import edges, schedule
from app.kernels.cpu.team import Team, worth_streaming
from app.kernels.llvm.access import CACHE_LINE
from app.kernels.llvm.loops import source_of
from app.kernels.loops import BY_GROUP, PRODUCT, Index, Loop, Sink
from app.memory import host_address
from app.tensors import FLOAT64, Array, pieces

# The work of one chunk, in elements of terms. It takes some 50 microseconds.
_CHUNK_WORK = 1 << 20
# What any row costs, in the same unit.
_ROW_WORK = 32
# Short enough that a float64 sum does not drift, and that a cancel is soon seen.
_PART_ROWS = 4096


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


def run(
    team: Team, kernel: Loop, rows: int, constants: Sequence[int], indices: Sequence[Index],
    inputs: Sequence[Array], outputs: Sequence[Array],
) -> None:  # fmt: skip
    chunk_rows = _chunk_rows(kernel)
    groups, order, chunks, parts = None, None, pieces(rows, chunk_rows), 0
    tables: Sequence[Array | None] = (None, None, None)
    if kernel.grouped:
        part_rows = max(chunk_rows, _PART_ROWS)
        groups = edges.grouped(team, indices[0], kernel.padded[0], chunk_rows, part_rows)
        order, chunks, parts = groups.order, len(groups.plan.chunks), len(groups.plan.parts)
        tables = groups.plan.chunks, groups.offsets, groups.offsets if order is None else order

    results = list(_results(team, kernel, outputs, chunks, parts))
    stored = [own[0] for sink, own, _ in results if sink.kind == "store"]
    streaming = any(map(worth_streaming, stored))
    streaming = streaming and not any(host_address(each) % CACHE_LINE for each in stored)
    words = [streaming, order is not None, rows, chunk_rows, *map(_address, tables), *constants]
    # These must live until the kernel has ended.
    lists = [
        edges.by_place(team, index, padded, order) if number or not groups else None
        for number, (index, padded) in enumerate(zip(indices, kernel.padded, strict=True))
    ]
    for places, index in zip(lists, indices, strict=True):
        words += (_address(places), index.size)
    words += map(host_address, inputs)
    for _, own, partials in results:
        words += (*map(host_address, own), _address(partials))
    team.launch_generated(kernel, source_of, chunks, words)

    for sink, own, partials in results:
        if partials is not None and sink.kind in BY_GROUP:
            assert groups is not None
            _merge(sink, groups, partials, own)
        elif partials is not None:
            total = np.add.reduce(partials, axis=0)
            own[0].reshape(-1)[...] = total / rows if sink.kind == "average" else total


def _address(array: Array | None) -> int:
    return 0 if array is None else host_address(array)


def _results(
    team: Team, kernel: Loop, outputs: Sequence[Array], chunks: int, parts: int
) -> Iterator[tuple[Sink, Sequence[Array], Array | None]]:
    """Each sink with its outputs, and room for its partial results if it has any."""
    for sink in kernel.sinks:
        count = 1 + sink.counts_ties
        own, outputs = outputs[:count], outputs[count:]
        if sink.kind == "store" or (sink.kind in BY_GROUP and not parts):
            partials = None
        elif sink.kind in BY_GROUP:
            partials = team.empty((parts, count, kernel.terms[sink.terms[0]].width), FLOAT64)
        else:
            partials = team.empty((chunks, own[0].size), FLOAT64)
        yield sink, own, partials


def _merge(sink: Sink, groups: edges.Groups, partials: Array, outputs: Sequence[Array]) -> None:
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
