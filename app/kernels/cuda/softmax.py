"""Softmax: picks the variant and the size of a slice's team."""

from app.kernels.cuda import grouping, modules
from app.kernels.cuda.gpu import Gpu, OnGpu
from app.kernels.cuda.modules import BLOCK, HELD, LARGEST_TEAM, SUMMARY_BYTES, WARP, power_of_two
from app.kernels.interface import ZERO_MASKED, Softmax
from app.tensors import at_least_float32, name_of, pieces

_PACK_BYTES = 16
# Fewer neighbours than this would read only parts of the memory's sectors.
_FEWEST_NEIGHBOURS = 8
_FACTORS = 4


def dense(gpu: Gpu, job: Softmax) -> None:
    outer, length, inner = job.x.shape
    arrays: tuple[OnGpu, ...] = (job.x, job.grad_out, job.out, job.grad_x)
    across, pack, team = inner > 1, 1, power_of_two(pieces(length, HELD))
    if across:
        team = min(team, LARGEST_TEAM // WARP)
        block = max(BLOCK, team * WARP)
    else:
        starts = [length * job.x.itemsize, *(a.address for a in arrays if a is not None)]
        if all(start % _PACK_BYTES == 0 for start in starts):
            pack = _PACK_BYTES // job.x.itemsize
        neighbours = min(power_of_two(length // pack), _FEWEST_NEIGHBOURS)
        team = min(max(team, neighbours), LARGEST_TEAM)
        block = max(BLOCK, team)
    module = modules.dense_softmax(name_of(job.x.dtype), across, pack, job.form & ~ZERO_MASKED)
    slices, parts = outer * inner, pieces(length, team * HELD)

    def launch(parts_out: OnGpu | None, slices_in: OnGpu | None) -> None:
        gpu.launch(
            module, "normalise", slices * parts * team, *arrays, slices, length, inner, team,
            job.zero_masked, parts_out, slices_in, block=block, loops=False,
        )  # fmt: skip

    if parts == 1:
        launch(None, None)
        return
    of_parts, of_slices = gpu.raw(slices * parts * SUMMARY_BYTES), gpu.raw(slices * SUMMARY_BYTES)
    launch(of_parts, None)
    gpu.launch(module, "join_parts", slices * WARP, of_parts, of_slices, slices, parts)
    launch(None, of_slices)


def grouped(gpu: Gpu, job: Softmax, keys: OnGpu) -> None:
    count, width = job.x.shape
    numbers, order, groups = grouping.by_keys(gpu, keys)
    module = modules.grouped_softmax(name_of(job.x.dtype), job.form & ~ZERO_MASKED)
    # Groups are numbered from 1.
    shape = (1, groups + 1, width)
    factors = gpu.empty((*shape, _FACTORS), at_least_float32(job.x.dtype))
    grouping.fold(
        gpu,
        module,
        SUMMARY_BYTES,
        numbers,
        order,
        shape,
        job.x,
        job.grad_out,
        factors,
        job.zero_masked,
    )
    gpu.launch(
        module, "write_results", job.x.size, numbers, order, factors, count, width,
        job.x, job.grad_out, job.out, job.grad_x,
    )  # fmt: skip
