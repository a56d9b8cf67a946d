"""The tuned CPU back end: Numba kernels, vectorised by hand and run on our own threads."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from app.kernels.cpu import (
    classes,
    copying,
    gather,
    indices,
    loops,
    maps,
    matmul,
    scatter,
    segment_matmul,
    softmax,
    top_rows,
    totals,
)
from app.kernels.cpu.grouping import Groups
from app.kernels.cpu.lang import compile_ahead
from app.kernels.cpu.team import Team
from app.kernels.host import OnHost
from app.kernels.interface import Classes, Prepared, Resources, Scatter, Softmax
from app.kernels.loops import Index, Loop
from app.kernels.maps import Map
from app.kernels.numpy import grouping as plain_grouping
from app.kernels.numpy import indexing as plain_indexing
from app.tensors import INT64, Array, DType, Shape


def warm_up() -> None:
    compile_ahead()
    totals.compile_wide()
    matmul.keep_blas_on_one_thread()


class CpuBackend(OnHost):
    def __init__(self, resources: Resources) -> None:
        self._team = Team(resources)
        self.memos, self.stop_if_cancelled = resources.memos, resources.stop_if_cancelled

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return self._team.empty(shape, dtype)

    def zero(self, array: Array) -> None:
        self.copy(np.zeros((), array.dtype), array)

    def copy(self, source: Array, target: Array) -> None:
        copying.copy(self._team, source, target)

    def map(
        self, kernel: Map, sizes: Shape, constants: Sequence[int],
        inputs: Sequence[Array], outputs: Sequence[Array],
    ) -> None:  # fmt: skip
        maps.evaluate(self._team, kernel, sizes, constants, inputs, outputs)

    def loop(
        self, kernel: Loop, rows: int, constants: Sequence[int], indices: Sequence[Index],
        inputs: Sequence[Array], outputs: Sequence[Array],
    ) -> None:  # fmt: skip
        loops.run(self._team, kernel, rows, constants, indices, inputs, outputs)

    prepare_map, prepare_product = staticmethod(maps.prepare), staticmethod(matmul.prepare)

    def run_prepared(self, prepared: Prepared, words: int) -> None:
        self._team.compiled(prepared.kernel, prepared.source_of).call(words)

    def total(self, x: Array, out: Array, mean: bool, factors: Array | None) -> None:
        totals.total(self._team, x, out, mean, factors)

    def bounds(self, index: Array) -> tuple[int, int]:
        if index.dtype != INT64:
            return self.memos.recall(index, "bounds", lambda: (int(index.min()), int(index.max())))
        return indices.survey(self._team, index)[:2]

    def locate(
        self, index: Array, space: Shape, axis: int, shape: Shape, ignore: int | None
    ) -> Array:
        return plain_indexing.locate(self._team.memory, index, space, axis, shape, ignore)

    def gather(self, x: Array, index: Array, out: Array, padded: bool = False) -> None:
        gather.gather(self._team, x, index, out, padded)

    def scatter(self, job: Scatter) -> None:
        scatter.scatter(self._team, job)

    def softmax(self, job: Softmax) -> None:
        softmax.dense(self._team, job)

    def grouped_softmax(self, job: Softmax, keys: Array) -> None:
        softmax.grouped(self._team, job, keys)

    def duplicates(self, keys: Array) -> Classes | None:
        derive = partial(classes.duplicates, self._team, keys)
        return self.memos.recall(keys, ("duplicates", keys.shape), derive, is_index=True)

    def rank(self, ids: Array) -> tuple[Classes, Array]:
        return self.memos.recall(ids, "rank", partial(self._rank, ids), is_index=True)

    def _rank(self, ids: Array) -> tuple[Classes, Array]:
        ids = ids.view(INT64) if ids.dtype.kind == "M" else ids
        if ids.size == 0 or not np.can_cast(ids.dtype, INT64):
            return plain_grouping.rank(self._team.memory, ids)
        keys = self.empty(ids.shape, INT64)
        self.copy(ids, keys)
        return classes.rank(self._team, keys)

    def matmul(self, a: Array, b: Array, out: Array) -> None:
        matmul.matmul(self._team, a, b, out)

    def label_rows(self, offsets: Array, ids: Array) -> None:
        classes.label_rows(self._team, Groups(offsets, None), ids)

    def top_rows(self, x: Array, ids: Array, out: Array, smallest: bool, padded: bool) -> None:
        top_rows.top_rows(self._team, x, ids, out, smallest, padded)

    def segment_matmul(self, x: Array, ids: Array, weight: Array, out: Array, padded: bool) -> None:
        segment_matmul.segment_matmul(self._team, x, ids, weight, out, padded)

    def segment_outer(self, x: Array, y: Array, ids: Array, out: Array, padded: bool) -> None:
        segment_matmul.segment_outer(self._team, x, y, ids, out, padded)
