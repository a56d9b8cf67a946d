"""Message passing: a fold that gathers and weighs its rows, and each edge's dot products."""

from app.kernels.cuda import modules
from app.kernels.cuda.gpu import Gpu, OnGpu
from app.kernels.cuda.grouping import by_index, fold
from app.kernels.interface import Edges
from app.tensors import name_of

_WARP = 32


def pool(gpu: Gpu, x: OnGpu, edges: Edges, weight: OnGpu, out: OnGpu) -> None:
    size, heads, depth = out.shape
    _, keys, order = by_index(gpu, edges.targets.reshape(1, -1, 1), size, padded=False)
    gpu.zero(out)
    fold(
        gpu, modules.messages(name_of(x.dtype)), modules.TOTAL_BYTES, keys, order,
        (1, size, heads * depth), x, len(x), depth, edges.sources, weight,
        heads if len(weight) > 1 else 0, out,
    )  # fmt: skip


def products(gpu: Gpu, x: OnGpu, edges: Edges, y: OnGpu, out: OnGpu) -> None:
    _, heads, depth = x.shape
    team = min(1 << depth.bit_length() - 1, _WARP)
    gpu.launch(
        modules.messages(name_of(x.dtype)), "edge_products", out.size * team,
        x, len(x), edges.sources, y, len(y), edges.targets, out, out.size, heads, depth, team,
    )  # fmt: skip
