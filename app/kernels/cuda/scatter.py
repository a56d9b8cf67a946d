"""Scatter: sort the writers by target, fold each target's, and hand the gradients back."""

import numpy as np

from app.kernels.cuda import modules
from app.kernels.cuda.copying import copy
from app.kernels.cuda.gpu import Gpu, OnGpu
from app.kernels.cuda.grouping import fold
from app.kernels.cuda.indexing import launch_gather, taken
from app.kernels.cuda.modules import INDICES
from app.kernels.interface import OutOfRange, Scatter
from app.tensors import name_of


def _targets(gpu: Gpu, job: Scatter, size: int) -> tuple[OnGpu, OnGpu | None]:
    """The target of each index, and the order that sorts them unless they are sorted."""
    count = job.index.size
    targets, notes = gpu.empty((count,)), gpu.zeros(3)
    gpu.launch(
        INDICES,
        "find_targets",
        count,
        job.index,
        targets,
        *job.index.shape,
        job.size,
        job.padded,
        notes[2:],
    )
    gpu.launch(INDICES, "mark_starts", count, targets, 1, count, None, None, notes)
    descends, _, fault = gpu.fetch(notes)
    if fault:
        raise OutOfRange
    if not descends:
        return targets, None
    if size >= 1 << 31:
        return targets, gpu.argsort(targets)
    # A radix sort takes half as many passes over these.
    narrow = gpu.empty((count,), np.dtype(np.int32))
    copy(gpu, targets, narrow)
    return targets, gpu.argsort(narrow)


def scatter(gpu: Gpu, job: Scatter) -> None:
    planes, count, width = job.src.shape
    size, dtype = job.size, name_of(job.src.dtype)
    if job.index.size > count:
        # Element by element, it is a scatter of rows of one element into the flat result.
        planes, count, size, width = 1, job.src.size, planes * size * width, 1
    targets, order = _targets(gpu, job, size)

    for source, result in ((job.base, job.out), (job.grad_out, job.grad_base)):
        if result is not None and source is not None:
            copy(gpu, source, result)
        elif result is not None:
            gpu.zero(result)
    module, reduction = modules.scatter(job.reduce, dtype), modules.reduction(job.reduce, dtype)
    needs_memos = job.grad_src is not None and job.reduce != "sum"
    memos = gpu.raw(planes * size * width * reduction.memo_bytes) if needs_memos else None
    # Left out where the fold has no use for it, so that it runs while `grad_out` is still sent.
    grad_out = job.grad_out if needs_memos or job.grad_base is not None else None
    keys = targets if order is None else taken(gpu, targets, order)
    fold(
        gpu, module, reduction.state_bytes, keys, order, (planes, size, width), job.src,
        job.base if job.include_self else None, grad_out, job.out, job.grad_base, memos,
        job.split_ties,
    )  # fmt: skip

    if needs_memos:
        gpu.launch(
            module,
            "hand_back",
            job.src.size,
            targets,
            memos,
            job.src,
            job.grad_src,
            count,
            planes,
            size,
            width,
        )
    elif job.grad_src is not None:
        launch_gather(gpu, job.grad_out, job.index, job.grad_src)
