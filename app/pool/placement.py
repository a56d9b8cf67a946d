"""Where a tensor lies, as the front process sees it."""

import itertools
import mmap
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from app.pool.buffers import Lease
from app.pool.files import arrays_in_files
from app.pool.handle import Home, WorkerHandle
from app.pool.ipc import Ref
from app.pool.quota import Quota
from app.tensors import Array, TensorSpec


class HostTensor(NamedTuple):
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

    It lies in `host`, which any worker can map, or at its `home` (a GPU, or a node of a cluster),
    or in both.
    """

    _numbers = itertools.count()

    def __init__(self, spec: TensorSpec, host: HostTensor | None = None) -> None:
        self.number = next(self._numbers)
        self.spec, self.nbytes = spec, spec.nbytes
        self.host = host
        self.home: Home | None = None
        # Those that may have cached something of it.
        self.seen_by: tuple[WorkerHandle, ...] = ()
        # Gives up its place on the host.
        self.leave: Callable[[Resident], object] | None = None
        # How many of its holders are names.
        self.names = 0
        self._payer: Quota | None = None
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
        return self.host is None and self.device is None

    @property
    def lease(self) -> Lease | None:
        return self.host.lease if self.host else None

    @property
    def ref(self) -> Ref:
        if (part := self.host) is None:
            return Ref(self.spec, resident=self.number)
        if part.lease is None:
            return Ref(self.spec, part.offset, None, str(part.file), self.number)
        return Ref(self.spec, part.offset, part.lease.number, None, self.number)

    @property
    def idle(self) -> bool:
        """No call or task refers to its place."""
        return self._holders == self.names

    def charge(self, payer: Quota) -> None:
        """In place of its payer so far. It counts for as long as anything holds it."""
        if self._payer is not None:
            self._payer.count(-self.nbytes)
        self._payer = payer
        payer.count(self.nbytes)

    def vacate(self) -> None:
        """Before it moves to another buffer, as workers know an index by its address."""
        for worker in self.seen_by:
            if not worker.holds_copies:
                worker.evict(self.number)
        if self.leave is not None:
            self.leave(self)

    def hold(self) -> None:
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        if self._holders == 0:
            for worker in self.seen_by:
                worker.evict(self.number)
            if self._payer is not None:
                self._payer.count(-self.nbytes)
            if self.leave is not None:
                self.leave(self)


TensorHandle = HostTensor | Resident


def refs_of(tensors: Mapping[str, TensorHandle]) -> dict[str, Ref]:
    return {name: tensor.ref for name, tensor in tensors.items()}


def specs_of(tensors: Mapping[str, TensorHandle]) -> dict[str, TensorSpec]:
    return {name: tensor.spec for name, tensor in tensors.items()}


def arrays_of(tensors: Mapping[str, TensorHandle]) -> dict[str, Array]:
    """Views of tensors that are on the host. For a thread, as it waits for the disk."""
    arrays, in_files = {}, {}
    for name, each in tensors.items():
        part = each if isinstance(each, HostTensor) else each.host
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
