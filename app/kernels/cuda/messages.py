"""Message passing: a fold that gathers and weighs its rows, and each edge's dot products."""

from app.kernels.cuda import modules
from app.kernels.cuda.gpu import Gpu
from app.kernels.cuda.grouping import by_index, fold
from app.kernels.interface import Messages
from app.tensors import name_of

_WARP = 32


def pass_messages(gpu: Gpu, job: Messages) -> None:
    rows, heads, depth = job.x.shape
    module = modules.messages(name_of(job.x.dtype))
    if job.out is not None and job.weight is not None:
        _, keys, order = by_index(gpu, job.targets.reshape(1, -1, 1), job.size, padded=False)
        gpu.zero(job.out)
        fold(
            gpu, module, modules.TOTAL_BYTES, keys, order, (1, job.size, heads * depth),
            job.x, rows, depth, job.sources, job.weight, heads * (len(job.weight) > 1), job.out,
        )  # fmt: skip
    if job.products is not None:
        count, team = job.products.size, min(1 << depth.bit_length() - 1, _WARP)
        gpu.launch(
            module, "edge_products", count * team, job.x, rows, job.sources,
            job.partner, job.size, job.targets, job.products, count, heads, depth, team,
        )  # fmt: skip
