"""Where a tensor lies, as the front process sees it."""

import itertools
import mmap
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from app.pool.buffers import Lease
from app.pool.files import arrays_in_files
from app.pool.link import Home, Worker
from app.pool.messages import Ref
from app.tensors import Array, TensorSpec


class Part(NamedTuple):
    """A tensor in a shared buffer or in a file."""

    spec: TensorSpec
    offset: int
    lease: Lease | None = None
    file: Path | None = None

    @property
    def ref(self) -> Ref:
        if self.lease is not None:
            return Ref(self.spec, self.offset, self.lease.number)
        return Ref(self.spec, self.offset, file=str(self.file))

    def hold(self) -> None:
        if self.lease is not None:
            self.lease.hold()

    def release(self) -> None:
        if self.lease is not None:
            self.lease.release()


class Resident:
    """A tensor that outlasts a call, and never changes. It ends when its last holder releases it.

    It lies in `part`, which any worker can map, or at its `home` (a GPU, or a node of a cluster),
    or in both.
    """

    _numbers = itertools.count()

    def __init__(self, spec: TensorSpec, part: Part | None = None) -> None:
        self.number = next(self._numbers)
        self.spec = spec
        self.part = part
        self.home: Home | None = None
        # Those that may have cached something of it.
        self.seen_by: set[Worker] = set()
        self.at_end: list[Callable[[], object]] = []
        self._holders = 1

    @property
    def device(self) -> str | None:
        """That of its home, for as long as it is there."""
        return self.home.device if self.home and not self.home.ended else None

    @property
    def gpu(self) -> str | None:
        return None if self.device == "cpu" else self.device

    @property
    def lost(self) -> bool:
        return self.part is None and self.device is None

    @property
    def lease(self) -> Lease | None:
        return self.part.lease if self.part else None

    @property
    def ref(self) -> Ref:
        return (self.part.ref if self.part else Ref(self.spec))._replace(resident=self.number)

    def hold(self) -> None:
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        if self._holders == 0:
            for worker in self.seen_by:
                worker.forget(self.number)
            if self.part is not None:
                self.part.release()
            for action in self.at_end:
                action()


Placed = Part | Resident


def arrays_of(tensors: Mapping[str, Placed]) -> dict[str, Array]:
    """Views of tensors that are on the host. For a thread, as it waits for the disk."""
    arrays, in_files = {}, {}
    for name, each in tensors.items():
        part = each if isinstance(each, Part) else each.part
        assert part is not None
        if part.lease is None:
            in_files[name] = part.ref
        else:
            space = part.lease.view()[part.offset :]
            arrays[name] = np.ndarray(each.spec.shape, each.spec.dtype, space)
    if not in_files:
        return arrays
    for name, array in arrays_in_files(in_files).items():
        # Or the event loop would wait for these pages as it sends them.
        array.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE].any()
        arrays[name] = array
    return {name: arrays[name] for name in tensors}
