"""Where a tensor lies, as the front process sees it."""

import itertools
import mmap
from collections.abc import Callable, Iterable, Mapping, Sequence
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


class Resident:
    """A tensor that outlasts a call, and never changes. It ends when its last holder releases it.

    It lies in a `lease` or a `file`, which any worker can map, or at its `home` (a GPU, or a node
    of a cluster), or in both.
    """

    _numbers = itertools.count()

    def __init__(self, spec: TensorSpec, host: HostTensor | None = None) -> None:
        self.number = next(self._numbers)
        self.spec, self.nbytes = spec, spec.nbytes
        self.offset = host.offset if host else 0
        self.lease, self.file = (host.lease, host.file) if host else (None, None)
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
        return self.lease is None and self.file is None and self.device is None

    @property
    def host(self) -> HostTensor | None:
        on_host = self.lease is not None or self.file is not None
        return HostTensor(self.spec, self.offset, self.lease, self.file) if on_host else None

    @property
    def ref(self) -> Ref:
        lease, file = self.lease and self.lease.number, self.file and str(self.file)
        return tuple.__new__(Ref, (self.spec, self.offset, lease, file, self.number))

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
        release_all([self])


def hold_all(residents: Iterable[Resident]) -> None:
    """A training step has thousands, which are spared a call each."""
    for each in residents:
        each._holders += 1


def release_all(residents: Iterable[Resident]) -> None:
    freed: dict[Quota | None, int] = {}
    for each in residents:
        each._holders -= 1
        if each._holders == 0:
            for worker in each.seen_by:
                worker.evict(each.number)
            freed[each._payer] = freed.get(each._payer, 0) + each.nbytes
            if each.leave is not None:
                each.leave(each)
    for payer, nbytes in freed.items():
        if payer is not None:
            payer.count(-nbytes)


def pass_names_on(old: Sequence[Resident], new: Sequence[Resident], payer: Quota) -> None:
    """Each of `new`, which nobody pays for yet, takes the place of one of `old`."""
    for before, after in zip(old, new, strict=True):
        before.names -= 1
        after.names += 1
        after._payer = payer
    payer.count(sum([each.nbytes for each in new]))
    hold_all(new)
    release_all(old)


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
