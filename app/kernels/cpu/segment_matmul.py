"""Matrix products with a weight for each segment. The kernels read rows where they lie."""

from app.kernels.cpu import grouping, schedule
from app.kernels.cpu.copying import copy
from app.kernels.cpu.schedule import END_PLACE, FIRST_GROUP
from app.kernels.cpu.team import Team
from app.kernels.llvm.gemm import BAND, TILE_ROWS
from app.kernels.llvm.products import SegmentProduct, source_of_segment_product
from app.memory import host_address
from app.tensors import FLOAT64, Array, name_of, pieces

# So many rows pay for packing a weight.
_BLOCK_ROWS = 16 * TILE_ROWS
_MULTIPLICATIONS_A_CHUNK = 1 << 22
# Longer sums are finished in float64.
_PART_ROWS = 4096


def segment_matmul(
    team: Team, x: Array, ids: Array, weight: Array, out: Array, padded: bool
) -> None:
    size, depth, width = weight.shape
    groups = grouping.by_index(team, ids, size, padded)
    if groups.offsets[-1] < len(x):
        copy(team, x.dtype.type(0)[...], out)
    rows = _rows_in_chunk(depth, width)
    chunks = schedule.of_groups(team, groups.offsets, rows, rows).chunks
    _launch(team, False, chunks, groups, x, weight, out, out)


def segment_outer(team: Team, x: Array, y: Array, ids: Array, out: Array, padded: bool) -> None:
    size, height, width = out.shape
    groups = grouping.by_index(team, ids, size, padded)
    plan = schedule.of_groups(team, groups.offsets, _rows_in_chunk(height, width), _PART_ROWS)
    partials = team.empty((len(plan.parts), height, width), out.dtype)
    _launch(team, True, plan.chunks, groups, x, y, out, partials)

    def merge(number: int) -> None:
        parts = partials[plan.first_parts[number] : plan.merges[number, END_PLACE]]
        parts.sum(axis=0, dtype=FLOAT64, out=out[plan.merges[number, FIRST_GROUP]])

    team.each(merge, len(plan.merges))


def _rows_in_chunk(depth: int, width: int) -> int:
    return pieces(_MULTIPLICATIONS_A_CHUNK, depth * min(width, BAND) * _BLOCK_ROWS) * _BLOCK_ROWS


def _launch(
    team: Team, outer: bool, chunks: Array, groups: grouping.Groups,
    a: Array, b: Array, out: Array, partials: Array,
) -> None:  # fmt: skip
    (offsets, order), width = groups, out.shape[-1]
    words = [*map(host_address, (chunks, offsets, offsets if order is None else order))]
    words += (order is not None, a.shape[1], width, *map(host_address, (a, b, out, partials)))
    kernel, count = SegmentProduct(name_of(out.dtype), outer), len(chunks) * pieces(width, BAND)
    team.launch_generated(kernel, source_of_segment_product, count, words)
