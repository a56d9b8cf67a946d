"""Putting rows with equal keys together, and folding the groups."""

from typing import Any, NamedTuple

import numpy as np

from app.kernels.cuda.copying import copy
from app.kernels.cuda.gpu import Gpu, OnGpu
from app.kernels.cuda.indexing import taken
from app.kernels.cuda.modules import INDICES, WARP, Module, power_of_two
from app.kernels.interface import Classes, OutOfRange
from app.tensors import pieces

# The places that one thread folds, and the steps in which a warp scans its places.
_RUN, _SCAN_STEPS = 32, 8
# As in fold.cuh.
_NARROW, _SCANNED_STATE, _SMALL_STATE = 16, 40, 16


class Groups(NamedTuple):
    """For each place in sorted order: its group's number, from 1, and its row (None: the same)."""

    numbers: OnGpu
    order: OnGpu | None
    groups: int


class Targets(NamedTuple):
    """Each index's flat position; those in sorted order; and that order (None: the same)."""

    positions: OnGpu
    keys: OnGpu
    order: OnGpu | None


def by_index(gpu: Gpu, index: OnGpu, size: int, padded: bool) -> Targets:
    """For an index as in `Scatter`. Raises `OutOfRange`."""
    tag = ("by index", index.shape, size, padded)
    return gpu.resources.memos.recall(index, tag, lambda: _by_index(gpu, index, size, padded))


def _by_index(gpu: Gpu, index: OnGpu, size: int, padded: bool) -> Targets:
    outer, _, inner = index.shape
    count = index.size
    targets, notes = gpu.empty((count,)), gpu.zeros(3)
    fault = notes[2:]
    gpu.launch(INDICES, "find_targets", count, index, targets, *index.shape, size, padded, fault)
    gpu.launch(INDICES, "mark_starts", count, targets, 1, count, None, None, notes)
    descends, _, faulty = gpu.fetch(notes)
    if faulty:
        raise OutOfRange
    if not descends:
        return Targets(targets, targets, None)
    sortable = targets
    if outer * size * inner < 1 << 31:
        # A radix sort takes half as many passes over these.
        sortable = gpu.empty((count,), np.dtype(np.int32))
        copy(gpu, targets, sortable)
    order = gpu.argsort(sortable)
    return Targets(targets, taken(gpu, targets, order), order)


class _Sorted(NamedTuple):
    starts: OnGpu
    order: OnGpu | None
    repeats: bool


def _sort(gpu: Gpu, keys: OnGpu) -> _Sorted:
    rank, count = keys.shape
    starts = gpu.empty((count,))

    def mark(order: OnGpu | None) -> list[int]:
        notes = gpu.zeros(2)
        gpu.launch(INDICES, "mark_starts", count, keys, rank, count, order, starts, notes)
        return list(gpu.fetch(notes))

    descends, repeats = mark(None)
    if not descends:
        return _Sorted(starts, None, bool(repeats))
    order = gpu.argsort(keys[-1])
    for row in reversed(range(rank - 1)):
        order = taken(gpu, order, gpu.argsort(taken(gpu, keys[row], order)))
    return _Sorted(starts, order, bool(mark(order)[1]))


def _numbered(gpu: Gpu, found: _Sorted) -> Groups:
    numbers = gpu.running_sum(found.starts)
    return Groups(numbers, found.order, int(gpu.fetch(numbers[-1:])[0]))


def by_keys(gpu: Gpu, keys: OnGpu) -> Groups:
    """A group for each distinct column of `keys` (k, n), n > 0, in lexicographic order."""
    tag = ("by keys", keys.shape)
    return gpu.resources.memos.recall(keys, tag, lambda: _numbered(gpu, _sort(gpu, keys)))


def _described(gpu: Gpu, found: Groups) -> tuple[Classes, OnGpu]:
    count = len(found.numbers)
    first, offsets = gpu.empty((found.groups,)), gpu.empty((found.groups + 1,))
    inverse = gpu.empty((count,))
    gpu.launch(
        INDICES,
        "describe_groups",
        count,
        found.numbers,
        found.order,
        count,
        first,
        offsets,
        inverse,
    )
    return Classes(first, inverse), offsets


def duplicates(gpu: Gpu, keys: OnGpu) -> Classes | None:
    if keys.shape[1] < 2 or not (found := _sort(gpu, keys)).repeats:
        return None
    (first, inverse), _ = _described(gpu, _numbered(gpu, found))
    by_occurrence, renumbered = gpu.argsort(first), gpu.empty(first.shape)
    gpu.launch(INDICES, "invert", len(first), by_occurrence, len(first), renumbered)
    return Classes(taken(gpu, first, by_occurrence), taken(gpu, renumbered, inverse))


def rank(gpu: Gpu, keys: OnGpu) -> tuple[Classes, OnGpu]:
    """For int64 keys, at least one."""
    classes, offsets = _described(gpu, by_keys(gpu, keys[None]))
    sizes = gpu.empty(classes.first.shape)
    gpu.launch(INDICES, "find_sizes", len(sizes), offsets, len(sizes), sizes)
    return classes, sizes


def fold(
    gpu: Gpu, module: Module, state_bytes: int, keys: OnGpu, order: OnGpu | None,
    result_shape: tuple[int, int, int], *args: Any,
) -> None:  # fmt: skip
    """Launch the module's `fold_rows` on ever shorter sequences, as fold.cuh describes."""
    planes, size, width = result_shape
    states, run, threads = None, _RUN, pieces(width, 4 if state_bytes <= _SMALL_STATE else 1)
    if width <= _NARROW and state_bytes <= _SCANNED_STATE:
        run, threads = max(_RUN, _SCAN_STEPS * WARP // power_of_two(width)), WARP
    while True:
        runs = pieces(len(keys), run)
        slots = 2 * runs if runs > 1 else 0
        next_keys, next_states = gpu.empty((slots,)), gpu.raw(planes * slots * width * state_bytes)
        gpu.launch(
            module, "fold_rows", planes * runs * threads, keys, order, states, len(keys), run,
            planes, size, width, next_keys, next_states, *args,
        )  # fmt: skip
        if slots == 0:
            return
        keys, order, states = next_keys, None, next_states
