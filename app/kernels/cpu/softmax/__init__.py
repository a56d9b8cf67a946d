"""Softmax: picks the kernel and the tile, and merges the slices that were split."""

from typing import Any

import numpy as np

from app.kernels.cpu import grouping, indices, schedule
from app.kernels.cpu.grouping import Groups
from app.kernels.cpu.lang import LANES, Indices, Items, Local, Work, claims, kernel, prefetch
from app.kernels.cpu.softmax import tables
from app.kernels.cpu.softmax.across import softmax_across
from app.kernels.cpu.softmax.along import softmax_along
from app.kernels.cpu.softmax.formulas import RESUME, STREAMING, SUMMARY, merged
from app.kernels.cpu.softmax.narrow import BATCH_ROWS, softmax_narrow
from app.kernels.cpu.softmax.short import HELD_VECTORS
from app.kernels.cpu.team import CHUNK, Team, rows_in_chunk, worth_streaming
from app.kernels.interface import Softmax
from app.tensors import FLOAT64, Array, pieces

# The most elements of a slice that are held between the passes over it.
_HELD_ALONG = 1 << 17
_HELD_ACROSS = 1 << 16
# In rows.
_HELD_NARROW = 1 << 11
_NARROWEST_TILE, _WIDEST_TILE = 64, 512
_LINE_BYTES = 64
_AHEAD = 32
# Streaming pays only where few cache lines are written in part, as at the ends of a row.
_LONG_ROW = 1024


def dense(team: Team, job: Softmax) -> None:
    outer, length, width = job.x.shape
    _normalise(team, job.reshaped((outer * length, width)), None, length)


def grouped(team: Team, job: Softmax, keys: Array) -> None:
    if job.x.shape[1] == 1 == len(keys) and len(job.x) > CHUNK:
        least, greatest, ascending = indices.survey(team, keys[0])
        span = greatest - least + 1
        if not ascending and (blocks := tables.blocks_for(job, span)):
            tables.normalise(team, job, keys, least, span, blocks)
            return
    groups = grouping.by_keys(team, keys)
    offsets = groups.offsets
    if len(offsets) > len(job.x):
        # Every row is alone, so each element is a slice, wherever it lies.
        _normalise(team, job.reshaped((1, -1)), None, 1)
        return
    longest = team.memos.recall(offsets, "longest", lambda: int(np.diff(offsets).max()))
    if job.x.shape[1] > 1 or groups.order is None:
        _normalise(team, job, groups, longest)
        return

    # Single elements are sorted first, so that vectors can lie along their slices.
    order, flat = groups.order, job.reshaped((-1,))
    x, grad_out = (
        a if a is None else grouping.taken(team, a, order) for a in (flat.x, flat.grad_out)
    )
    # The kernel reads each element before it writes that place.
    out, grad_x = (None if job.out is None else x), (None if job.grad_x is None else grad_out)
    assert x is not None
    in_order = job._replace(x=x, out=out, grad_out=grad_out, grad_x=grad_x).reshaped((-1, 1))
    _normalise(team, in_order, Groups(offsets, None), longest)
    for result, target in ((out, job.out), (grad_x, job.grad_x)):
        if target is not None:
            team.launch(_put_back, pieces(order.size, CHUNK), result, order, order.size, target)


@kernel
def _put_back(work: Work, values: Items, order: Indices, count: int, target: Items) -> None:
    for chunk in claims(work):
        for place in range(chunk * CHUNK, min((chunk + 1) * CHUNK, count)):
            prefetch(target + order[min(place + _AHEAD, count - 1)], 1)
            target[order[place]] = values[place]


def _normalise(team: Team, job: Softmax, groups: Groups | None, longest: int) -> None:
    """For (rows, width) arrays. With no groups, every `longest` rows are one."""
    rows, width = job.x.shape
    offsets, order = groups or (None, None)
    row_bytes = width * job.x.itemsize
    extra: tuple[Any, ...]
    if width == 1:
        typical = longest if offsets is None else rows // (len(offsets) - 1)
        chosen, tile, part_rows = softmax_along(typical), 1, _HELD_ALONG
        extra = (Local(max(min(longest, part_rows) + chosen.lanes, HELD_VECTORS * LANES)),)
        whole_lines = groups is None and (longest % chosen.lanes == 0 or longest >= _LONG_ROW)
    elif width <= LANES:
        chosen, tile, part_rows = softmax_narrow, width, _HELD_NARROW
        held = Local((max(min(longest, part_rows), BATCH_ROWS) + LANES) * LANES)
        extra = (order, width, job.x.size, held, held, held)
        whole_lines = order is None and width == LANES
    else:
        fitting = _HELD_ACROSS // longest // _NARROWEST_TILE * _NARROWEST_TILE
        tile = min(width, max(min(fitting, _WIDEST_TILE), _NARROWEST_TILE))
        chosen = softmax_across(tile)
        pitch = pieces(tile, chosen.lanes) * chosen.lanes
        part_rows = _HELD_ACROSS // pitch
        # Rows a power of two apart would compete for a few sets of the cache.
        pitch += 2 * LANES * (pitch % _NARROWEST_TILE == 0)
        held = Local(min(longest, part_rows) * pitch)
        extra = (order, width, tile, pitch, held, held, held, Local(4 * pitch))
        whole_lines = row_bytes % _LINE_BYTES == 0

    chunk_rows = rows_in_chunk(tile)
    if offsets is None:
        plan = schedule.of_equal_groups(rows // longest, longest, chunk_rows, part_rows)
    else:
        plan = schedule.of_groups(team, offsets, chunk_rows, part_rows)
    form = job.form | STREAMING * (whole_lines and worth_streaming(job.x))
    summaries = team.empty((len(plan.parts), SUMMARY, width), FLOAT64)

    def launch(chunks: Array, form: int, summaries: Array) -> None:
        team.launch(
            chosen, len(chunks) * pieces(width, tile), chunks, offsets, longest, form,
            job.x, job.grad_out, job.out, job.grad_x, summaries, *extra,
        )  # fmt: skip

    launch(plan.chunks, form, summaries)
    if len(plan.parts):
        launch(plan.parts, form | RESUME, merged(summaries, plan, form))
