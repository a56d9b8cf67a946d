"""The CUDA primitives behind the common interface."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import numpy as np

from app.kernels.cuda import (
    copying,
    grouping,
    indexing,
    loops,
    maps,
    modules,
    products,
    scatter,
    segments,
    softmax,
    totals,
)
from app.kernels.cuda.arrays import DeviceArray
from app.kernels.cuda.gpu import Gpu, OnGpu
from app.kernels.cuda.repeats import Compute, Place, Repeats
from app.kernels.interface import Classes, Resources, Scatter, Softmax, Variable
from app.kernels.loops import Index, Loop
from app.kernels.maps import Map
from app.kernels.numpy import grouping as plain_grouping
from app.memory import Memory
from app.tensors import INT64, Array, DType, Shape, TensorSpec


def warm_up(number: int) -> None:
    """Compile and load the kernels for float32, and let CuPy load its sorts and its scan."""
    gpu = Gpu(number, Resources(Memory(0)))
    with gpu.session():
        for module in modules.for_dtype("float32"):
            gpu.context.load(module)
        for dtype in (np.int32, np.int64):
            gpu.running_sum(gpu.argsort(gpu.upload(np.array([7, 3, 7], dtype))))


@cache
def _repeats_on(number: int) -> Repeats:
    return Repeats()


class CudaBackend:
    """An array that is on the GPU already stays there, as an input or as a result."""

    # Its `matmul` takes two factors of one half type, for a float32 result.
    multiplies_halves = True

    def __init__(self, number: int, resources: Resources) -> None:
        self._gpu, self._repeats = Gpu(number, resources), _repeats_on(number)
        self.memos, self.stop_if_cancelled = resources.memos, resources.stop_if_cancelled

    def session(self) -> AbstractContextManager[None]:
        return self._gpu.session()

    def variable(self, number: Variable, arguments: Mapping[str, Any]) -> OnGpu:
        return self._gpu.variable(number, arguments)

    def repeated(
        self, call: Hashable, arguments: Mapping[str, Any], tensors: Mapping[str, Array],
        place: Place, compute: Compute,
    ) -> dict[str, Array]:  # fmt: skip
        placed: dict[str, OnGpu] = {}

        def on_gpu(name: str, spec: TensorSpec) -> OnGpu:
            placed[name] = place(name, spec)
            return self.counterpart(placed[name])

        inputs = {name: self.upload(array) for name, array in tensors.items()}
        results = self._repeats.run(self._gpu, call, arguments, inputs, on_gpu, compute)
        for name, array in results.items():
            if name not in placed:
                placed[name] = place(name, TensorSpec(array.dtype, array.shape))
            if not isinstance(placed[name], DeviceArray):
                self._gpu.download(array, placed[name])
            elif placed[name] is not array:
                self.copy(array, placed[name])
        return {name: placed[name] for name in results}

    def upload(self, host: OnGpu) -> OnGpu:
        return host if isinstance(host, DeviceArray) else self._gpu.upload(host)

    def fetch(self, array: Array) -> Array:
        return self._gpu.fetch(array)

    def counterpart(self, host: OnGpu) -> OnGpu:
        return host if isinstance(host, DeviceArray) else self._gpu.watched(host.shape, host.dtype)

    def download(self, array: Array, host: Array) -> None:
        if array is not host:
            self._gpu.download(array, host)

    def empty(self, shape: Shape, dtype: DType) -> OnGpu:
        return self._gpu.empty(shape, dtype)

    def lasting(self, shape: Shape, dtype: DType) -> OnGpu:
        return self._gpu.empty(shape, dtype, lasting=True)

    def zero(self, array: Array) -> None:
        self._gpu.zero(array)

    def copy(self, source: Array, target: Array) -> None:
        copying.copy(self._gpu, source, target)

    def map(
        self, kernel: Map, sizes: Shape, constants: Sequence[int],
        inputs: Sequence[Array], outputs: Sequence[Array],
    ) -> None:  # fmt: skip
        maps.evaluate(self._gpu, kernel, sizes, constants, inputs, outputs)

    def loop(
        self, kernel: Loop, rows: int, constants: Sequence[int], indices: Sequence[Index],
        inputs: Sequence[Array], outputs: Sequence[Array],
    ) -> None:  # fmt: skip
        loops.run(self._gpu, kernel, rows, constants, indices, inputs, outputs)

    def total(self, x: Array, out: Array, mean: bool, factors: Array | None) -> None:
        totals.total(self._gpu, x, out, x.shape[1] if mean else 1, factors)

    def bounds(self, index: Array) -> tuple[int, int]:
        return self.memos.recall(index, "bounds", partial(indexing.bounds, self._gpu, index))

    def locate(
        self, index: Array, space: Shape, axis: int, shape: Shape, ignore: int | None
    ) -> OnGpu:
        return indexing.locate(self._gpu, index, space, axis, shape, ignore)

    def gather(self, x: Array, index: Array, out: Array, padded: bool = False) -> None:
        indexing.gather(self._gpu, x, index, out, padded)

    def scatter(self, job: Scatter) -> None:
        scatter.scatter(self._gpu, job)

    def softmax(self, job: Softmax) -> None:
        softmax.dense(self._gpu, job)

    def grouped_softmax(self, job: Softmax, keys: Array) -> None:
        softmax.grouped(self._gpu, job, keys)

    def duplicates(self, keys: Array) -> Classes | None:
        derive = partial(grouping.duplicates, self._gpu, keys)
        return self.memos.recall(keys, ("duplicates", keys.shape), derive, is_index=True)

    def rank(self, ids: Array) -> tuple[Classes, Array]:
        return self.memos.recall(ids, "rank", partial(self._rank, ids), is_index=True)

    def _rank(self, ids: Array) -> tuple[Classes, Array]:
        if ids.size == 0 or not np.can_cast(ids.dtype, INT64):
            classes, sizes = plain_grouping.rank(self._gpu.resources.memory, self.fetch(ids))
            return Classes(*map(self.upload, classes)), self.upload(sizes)
        keys = self.empty(ids.shape, INT64)
        self.copy(ids, keys)
        return grouping.rank(self._gpu, keys)

    def matmul(self, a: Array, b: Array, out: Array) -> None:
        products.matmul(self._gpu, a, b, out)

    def label_rows(self, offsets: Array, ids: Array) -> None:
        groups, count = len(offsets) - 1, len(ids)
        self._gpu.launch(modules.INDICES, "label_rows", count, offsets, groups, count, ids)

    def top_rows(self, x: Array, ids: Array, out: Array, smallest: bool, padded: bool) -> None:
        segments.top_rows(self._gpu, x, ids, out, smallest, padded)

    def segment_matmul(self, x: Array, ids: Array, weight: Array, out: Array, padded: bool) -> None:
        segments.segment_matmul(self._gpu, x, ids, weight, out, padded)

    def segment_outer(self, x: Array, y: Array, ids: Array, out: Array, padded: bool) -> None:
        segments.segment_outer(self._gpu, x, y, ids, out, padded)
