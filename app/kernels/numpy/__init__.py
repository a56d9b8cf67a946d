"""The reference back end: plain NumPy in extended precision, written to be read."""

import math
from collections.abc import Sequence

import numpy as np

from app.kernels.host import OnHost
from app.kernels.interface import Classes, Resources, Scatter, Softmax
from app.kernels.maps import Map
from app.kernels.numpy import grouping, indexing, maps, reductions, segments, softmax
from app.tensors import Array, DType, Shape

# NumPy makes its temporaries unseen, so they are held against the limit by this estimate.
_BYTES_AN_ELEMENT = 160
_BYTES_AN_OPERAND = 24


class NumpyBackend(OnHost):
    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self.memos, self.stop_if_cancelled = resources.memos, resources.stop_if_cancelled

    def _admit(self, elements: int, bytes_each: int = _BYTES_AN_ELEMENT) -> None:
        self._resources.stop_if_cancelled()
        self._resources.memory.require(elements * bytes_each)

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return self._resources.memory.empty(shape, dtype)

    def zero(self, array: Array) -> None:
        array[...] = 0

    def copy(self, source: Array, target: Array) -> None:
        if source.dtype.kind != target.dtype.kind:
            self._admit(source.size, _BYTES_AN_OPERAND)
        maps.convert(source, target)

    def map(
        self, kernel: Map, sizes: Shape, constants: Sequence[int],
        inputs: Sequence[Array], outputs: Sequence[Array],
    ) -> None:  # fmt: skip
        self._admit(math.prod(sizes) * (len(inputs) + len(outputs) + 1), _BYTES_AN_OPERAND)
        maps.evaluate(kernel, sizes, constants, inputs, outputs)

    def total(self, x: Array, out: Array, mean: bool, factors: Array | None) -> None:
        self._admit(2 * x.size, _BYTES_AN_OPERAND)
        terms = x.astype(np.longdouble)
        if factors is not None:
            terms *= factors
        out[...] = (terms.mean(axis=1) if mean else terms.sum(axis=1)).astype(np.float64)

    def bounds(self, index: Array) -> tuple[int, int]:
        return int(index.min()), int(index.max())

    def locate(
        self, index: Array, space: Shape, axis: int, shape: Shape, ignore: int | None
    ) -> Array:
        return indexing.locate(self._resources.memory, index, space, axis, shape, ignore)

    def gather(self, x: Array, index: Array, out: Array, padded: bool = False) -> None:
        self._admit(out.size)
        indexing.gather(x, index, out, padded)

    def scatter(self, job: Scatter) -> None:
        outer, _, inner = job.src.shape
        self._admit(job.src.size + math.prod((outer, job.size, inner)))
        reductions.scatter(job)

    def softmax(self, job: Softmax) -> None:
        self._admit(job.x.size)
        outer, length, inner = job.x.shape
        slice_of_row = np.repeat(np.arange(outer), length)
        softmax.normalise(job.reshaped((outer * length, inner)), slice_of_row)

    def grouped_softmax(self, job: Softmax, keys: Array) -> None:
        self._admit(job.x.size + keys.size)
        softmax.normalise(job, grouping.classify(keys).inverse)

    def duplicates(self, keys: Array) -> Classes | None:
        self._admit(keys.size + keys.shape[1])
        classes = grouping.classify(keys)
        return classes if len(classes.first) < keys.shape[1] else None

    def rank(self, ids: Array) -> tuple[Classes, Array]:
        return grouping.rank(self._resources.memory, ids)

    def matmul(self, a: Array, b: Array, out: Array) -> None:
        self._resources.stop_if_cancelled()
        np.matmul(a, b, out=out)

    def label_rows(self, offsets: Array, ids: Array) -> None:
        self._admit(ids.size + offsets.size, _BYTES_AN_OPERAND)
        ids[...] = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))

    def top_rows(self, x: Array, ids: Array, out: Array, smallest: bool, padded: bool) -> None:
        self._admit(x.size)
        segments.top_rows(x, ids, out, smallest)

    def segment_matmul(self, x: Array, ids: Array, weight: Array, out: Array, padded: bool) -> None:
        self._admit(x.size + out.size + weight[0].size, _BYTES_AN_OPERAND)
        segments.segment_matmul(x, ids, weight, out)

    def segment_outer(self, x: Array, y: Array, ids: Array, out: Array, padded: bool) -> None:
        self._admit(x.size + y.size + out[0].size, _BYTES_AN_OPERAND)
        segments.segment_outer(x, y, ids, out)
