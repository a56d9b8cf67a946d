"""Turns a task's references, which hold only on the server's machine, into pieces that travel."""

import threading
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import ray

from app.errors import Code, Problem
from app.pool.files import arrays_in_files
from app.pool.ipc import Compute, Decode, Encode, Export, MakePlan, Parse, Ref, Work
from app.tensors import Array

# Ray's handle on an object in its store.
Stored = Any


class Store:
    """The residents in Ray's object store, by number. Ray frees what is forgotten here."""

    def __init__(self) -> None:
        self.computed: dict[int, Stored] = {}
        self._sent: dict[int, Stored] = {}
        self._sending = threading.Lock()

    def has_sent(self, resident: int) -> Stored | None:
        return self._sent.get(resident)

    def send(self, resident: int, data: Array) -> Stored:
        """Once, however many workers ask at the same time."""
        with self._sending:
            if resident not in self._sent:
                self._sent[resident] = ray.put(data)
            return self._sent[resident]

    def evict(self, residents: Iterable[int]) -> None:
        for number in residents:
            self.computed.pop(number, None)
            self._sent.pop(number, None)


class TaskPacker:
    """Only the bytes that one task reads, each of them once."""

    def __init__(self, leases: Mapping[int, memoryview], store: Store, for_gpu: bool) -> None:
        self.pieces: list[Array | Stored] = []
        self.bodies: list[int] = []
        self.names: dict[int, str] = {}
        self._leases, self._store, self._for_gpu = leases, store, for_gpu

    def pack(self, work: Work) -> Work:
        """Gives the same work in terms of `pieces`."""
        match work:
            case Compute(raw=raw):
                raw = raw and raw._replace(lease=self._body(raw.lease))
                shared, *items = self._tensors([work.shared, *work.items])
                return work._replace(shared=shared, items=items, raw=raw)
            case Decode(body):
                return Decode(body._replace(lease=self._body(body.lease)))
            case Parse():
                return work._replace(lease=self._body(work.lease))
            case MakePlan():
                return work
            case Encode() | Export():
                return work._replace(tensors=self._tensors([work.tensors])[0])

    def _add(self, piece: Array | Stored) -> int:
        self.pieces.append(piece)
        return len(self.pieces) - 1

    def _body(self, lease: int) -> int:
        self.bodies.append(self._add(np.frombuffer(self._leases[lease], np.uint8)))
        return self.bodies[-1]

    def _tensors(self, items: list[dict[str, Ref]]) -> list[dict[str, Ref]]:
        names = {ref: name for item in items for name, ref in item.items()}
        passing = [ref for ref in names if ref.file and ref.resident is None]
        labels = {ref: f"input {place}" for place, ref in enumerate(passing)}
        mapped = arrays_in_files({label: ref for ref, label in labels.items()})
        packed = {}
        for ref, name in names.items():
            if ref.resident is not None:
                packed[ref] = self._resident(name, ref, ref.resident)
            else:
                data = _bytes_of(mapped[labels[ref]]) if ref.file else self._on_host(name, ref)
                packed[ref] = Ref(ref.spec, lease=self._add(data))
        return [{name: packed[ref] for name, ref in item.items()} for item in items]

    def _resident(self, name: str, ref: Ref, number: int) -> Ref:
        if ref.on_host:
            stored = self._store.has_sent(number) or self._store.send(
                number, self._on_host(name, ref)
            )
        elif (stored := self._store.computed.get(number)) is None:
            if self._for_gpu:
                return ref
            raise lost(name)
        self.names[piece := self._add(stored)] = name
        return Ref(ref.spec, lease=piece, resident=number)

    def _on_host(self, name: str, ref: Ref) -> Array:
        if ref.lease is None:
            return _bytes_of(arrays_in_files({name: ref})[name])
        return np.frombuffer(self._leases[ref.lease][ref.offset :][: ref.spec.nbytes], np.uint8)


def _bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def lost(name: str) -> Problem:
    return Problem(
        Code.TENSOR_LOST, f"{name} was kept, not stored, and was lost with its node", name
    )
