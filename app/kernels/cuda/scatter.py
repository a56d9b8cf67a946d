"""Scatter: sort the writers by target, fold each target's, and hand the gradients back."""

from app.kernels.cuda import modules
from app.kernels.cuda.copying import copy
from app.kernels.cuda.gpu import Gpu
from app.kernels.cuda.grouping import by_index, fold
from app.kernels.cuda.indexing import gather, launch_gather
from app.kernels.interface import Scatter
from app.tensors import name_of


def scatter(gpu: Gpu, job: Scatter) -> None:
    if job.is_a_gather and job.grad_src is not None:
        gather(gpu, job.grad_out, job.index, job.grad_src, job.padded)
        return
    planes, count, width = job.src.shape
    size, dtype = job.size, name_of(job.src.dtype)
    if job.index.size > count:
        # Element by element, it is a scatter of rows of one element into the flat result.
        planes, count, size, width = 1, job.src.size, planes * size * width, 1
    targets, keys, order = by_index(gpu, job.index, job.size, job.padded)
    src = job.src if job.reads_values else None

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
    fold(
        gpu, module, reduction.state_bytes, keys, order, (planes, size, width), src,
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
            src,
            job.grad_src,
            count,
            planes,
            size,
            width,
        )
    elif job.grad_src is not None:
        launch_gather(gpu, job.grad_out, job.index, job.grad_src)
