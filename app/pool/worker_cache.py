"""What a worker keeps between calls: programs, and residents' mappings, copies and groupings."""

from collections.abc import Iterable, Mapping

import numpy as np

from app.cache import WeighedCache
from app.engine import Program
from app.errors import Code, Problem
from app.kernels import Backend
from app.kernels.memos import Memos
from app.pool.files import arrays_in_files
from app.pool.ipc import Ref
from app.tensors import Array

# Linux allows a process 65,530 mappings.
_MOST_MAPPED_FILES = 1 << 14
_PROGRAM_BYTES = 1 << 25


class WorkerCache:
    def __init__(self, memo_bytes: int) -> None:
        self.memos = Memos(memo_bytes)
        # By their digests.
        self.programs: WeighedCache[Program] = WeighedCache(_PROGRAM_BYTES)
        # The least recently used first. A new mapping would fault in every page again.
        self._mapped: dict[int, Array] = {}
        self._on_gpu: dict[int, Array] = {}
        # Those on the GPU that the host has too.
        self._copies: set[int] = set()

    def evict(self, residents: Iterable[int]) -> None:
        for number in residents:
            self._mapped.pop(number, None)
            self._on_gpu.pop(number, None)
            self._copies.discard(number)
            self.memos.forget(number)

    def unmap(self) -> None:
        """Drops all that holds a mapping, which a later call makes again."""
        self._mapped.clear()
        self.memos.clear()

    def on_host(
        self, refs: Mapping[str, Ref], buffers: Mapping[int, memoryview]
    ) -> dict[str, Array]:
        arrays, passing = {}, {}
        views: dict[int, memoryview] = {}
        for name, ref in refs.items():
            if ref.lease is not None:
                if (view := views.get(ref.lease)) is None:
                    view = views[ref.lease] = buffers[ref.lease].toreadonly()
                arrays[name] = np.ndarray(ref.spec.shape, ref.spec.dtype, view, ref.offset)
            elif ref.resident is not None:
                arrays[name] = self._in_file(ref.resident, name, ref)
            else:
                passing[name] = ref
        if not passing:
            return arrays
        arrays |= arrays_in_files(passing)
        return {name: arrays[name] for name in refs}

    def _in_file(self, number: int, name: str, ref: Ref) -> Array:
        array = self._mapped.pop(number, None)
        if array is None:
            array = arrays_in_files({name: ref})[name]
        self._mapped[number] = array
        if len(self._mapped) > _MOST_MAPPED_FILES:
            del self._mapped[next(iter(self._mapped))]
        return array

    def for_gpu(
        self, refs: Mapping[str, Ref], buffers: Mapping[int, memoryview], backend: Backend
    ) -> dict[str, Array]:
        """A resident is sent once, and stays."""
        absent = {name: ref for name, ref in refs.items() if ref.resident not in self._on_gpu}
        for name, ref in absent.items():
            if not ref.on_host:
                raise Problem(Code.TENSOR_LOST, f"{name} was lost with its GPU's worker", name)
        arrays = self.on_host(absent, buffers)
        for name, ref in refs.items():
            if ref.resident is None:
                continue
            if ref.resident not in self._on_gpu:
                self._on_gpu[ref.resident] = backend.upload(arrays[name])
            if ref.on_host:
                self._copies.add(ref.resident)
            arrays[name] = self._on_gpu[ref.resident]
        return arrays

    def keep_on_gpu(self, number: int, array: Array) -> None:
        self._on_gpu[number] = array

    def make_room_on_gpu(self, spared: Iterable[Ref]) -> None:
        """Drops what can be sent or worked out again."""
        self.evict(self._copies.difference(ref.resident for ref in spared))
        self.memos.clear()
