"""Index values: their bounds, the positions that they mean, and gather."""

import math

import numpy as np

from app.kernels.cuda import modules
from app.kernels.cuda.copying import copy
from app.kernels.cuda.gpu import Gpu, OnGpu
from app.kernels.cuda.modules import INDICES
from app.kernels.interface import OutOfRange
from app.tensors import Shape

# Few warps, since each ends in an atomic on the same two words.
_VALUES_A_THREAD = 16


def bounds(gpu: Gpu, index: OnGpu) -> tuple[int, int]:
    wide = index
    if index.itemsize < 8:
        wide = gpu.empty(index.shape)
        copy(gpu, index, wide)
    bias = 0 if index.dtype == np.uint64 else -(1 << 63)
    found = gpu.zeros(2)
    gpu.launch(
        INDICES, "find_bounds", wide.size // _VALUES_A_THREAD + 1, wide, wide.size, bias, found
    )
    high, low = gpu.fetch(found).view(np.uint64)
    return int(~low) + bias, int(high) + bias


def locate(
    gpu: Gpu, index: OnGpu, space: Shape, axis: int, shape: Shape, ignore: int | None
) -> OnGpu:
    positions, end = gpu.empty(shape), math.prod(space)
    copy(gpu, index, positions)
    count, step = positions.size, math.prod(space[axis + 1 :])
    ignoring = ignore is not None
    gpu.launch(
        INDICES,
        "start_positions",
        count,
        positions,
        count,
        space[axis],
        step,
        ignoring,
        ignore,
        end,
    )
    for other, size in enumerate(space):
        if other != axis and size > 1:
            below, step = math.prod(shape[other + 1 :]), math.prod(space[other + 1 :])
            gpu.launch(
                INDICES, "add_coordinate", count, positions, count, below, shape[other], step, end
            )
    return positions


def launch_gather(
    gpu: Gpu, x: OnGpu, index: OnGpu, out: OnGpu, padded: bool = False, fault: OnGpu | None = None
) -> None:
    """Without a `fault` flag, the index must be known to be good."""
    planes, count, columns = index.shape
    row_bytes, item = x.shape[2] * x.itemsize, x.itemsize
    if columns == 1:
        # Whole rows move in the widest items that their size and addresses allow.
        item = next(n for n in modules.ITEM_SIZES if (row_bytes | x.address | out.address) % n == 0)
    total = out.nbytes // item
    gpu.launch(
        modules.move(item), "gather", total, x, index, out, total, x.shape[1], count,
        row_bytes // item, planes, columns, padded, fault,
    )  # fmt: skip


def gather(gpu: Gpu, x: OnGpu, index: OnGpu, out: OnGpu, padded: bool) -> None:
    """An index that stays on the GPU is checked in its first gather, so no later one waits."""
    launched = False

    def check() -> None:
        nonlocal launched
        launch_gather(gpu, x, index, out, padded, fault := gpu.zeros(1))
        if gpu.fetch(fault, steers=False)[0]:
            raise OutOfRange
        launched = True

    gpu.resources.memos.recall(index, ("in range", x.shape[1], padded), check)
    if not launched:
        launch_gather(gpu, x, index, out, padded)


def taken(gpu: Gpu, values: OnGpu, order: OnGpu) -> OnGpu:
    """`values[order]` for 1-D arrays."""
    out = gpu.empty(order.shape, values.dtype)
    launch_gather(gpu, values[None, :, None], order[None, :, None], out[None, :, None])
    return out
