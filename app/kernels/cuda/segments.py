"""The leaders of each segment, and products with a weight for each."""

import numpy as np

from app.kernels.cuda import modules
from app.kernels.cuda.gpu import Gpu, OnGpu
from app.kernels.cuda.grouping import Targets, by_index, fold
from app.kernels.cuda.indexing import taken
from app.kernels.cuda.modules import BLOCK, LEADER_BYTES, MOST_LEADERS, PART_ROWS, TILE
from app.kernels.cuda.pacing import product_work
from app.tensors import name_of, pieces


def _sorted(gpu: Gpu, ids: OnGpu, size: int, padded: bool) -> Targets:
    return by_index(gpu, ids.reshape(1, -1, 1), size, padded)


def top_rows(gpu: Gpu, x: OnGpu, ids: OnGpu, out: OnGpu, smallest: bool, padded: bool) -> None:
    count, (size, k, width) = len(x), out.shape
    _, keys, order = _sorted(gpu, ids, size, padded)
    held = 1 if k == 1 else MOST_LEADERS
    module = modules.top_rows(name_of(x.dtype), held)
    if k <= held:
        gpu.launch(module, "fill_rows", out.size, out, out.size, count)
        fold(
            gpu,
            module,
            held * LEADER_BYTES,
            keys,
            order,
            (1, size, width),
            x,
            out,
            count,
            k,
            smallest,
        )
        return
    # More leaders than registers hold take a sort by value, and then a stable one by segment.
    ranks = gpu.empty((count,), np.dtype(f"i{x.itemsize}"))
    gpu.launch(module, "find_ranks", count, x, count, smallest, ranks)
    by_value = gpu.argsort(ranks)
    order = taken(gpu, by_value, gpu.argsort(taken(gpu, ids, by_value)))
    gpu.launch(module, "take_leaders", out.size, keys, order, count, size, k, out)


def segment_matmul(gpu: Gpu, x: OnGpu, ids: OnGpu, weight: OnGpu, out: OnGpu, padded: bool) -> None:
    count, (size, depth, width) = len(x), weight.shape
    _, keys, order = _sorted(gpu, ids, size, padded)
    tiles = pieces(count, TILE) * pieces(width, TILE)
    gpu.launch(
        modules.segment_matmul(name_of(x.dtype)), "multiply_rows", tiles * BLOCK,
        keys, order, count, size, depth, width, x, weight, out,
        work=product_work(out.size * depth, out.dtype),
    )  # fmt: skip


def segment_outer(gpu: Gpu, x: OnGpu, y: OnGpu, ids: OnGpu, out: OnGpu, padded: bool) -> None:
    count, (size, height, width) = len(x), out.shape
    _, keys, order = _sorted(gpu, ids, size, padded)
    module, cuts = modules.segment_matmul(name_of(x.dtype)), pieces(count, PART_ROWS) - 1
    partials = gpu.empty((cuts, height, width), out.dtype)
    tiles = (size + cuts) * pieces(height, TILE) * pieces(width, TILE)
    gpu.launch(
        module, "add_outer_products", tiles * BLOCK,
        keys, order, count, size, height, width, x, y, out, partials,
        work=product_work(x.size * width, out.dtype),
    )  # fmt: skip
    gpu.launch(
        module, "merge_parts", partials.size, keys, count, size, height * width, partials, out
    )
