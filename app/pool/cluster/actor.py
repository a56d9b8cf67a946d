"""A worker on a node, from the inside. It does one task at a time."""

import logging
import pickle
import threading
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import ray

import app
from app.errors import SetupError
from app.kernels import Resources
from app.kernels.interface import Signal
from app.memory import ALIGNMENT, Memory, aligned
from app.pool import worker
from app.pool.cluster.ipc import RemoteResult, RemoteTask
from app.pool.cluster.packing import Stored, lost
from app.pool.ipc import SIGNALS, Compute, Failure, Results, Work
from app.pool.runner import Arena, TaskRunner
from app.pool.shared_memory import SharedBuffer, anonymous_file
from app.pool.worker_cache import WorkerCache
from app.settings import Limits
from app.tensors import Array

# The place, among an actor's buffers, of that for the kept tensors.
_KEPT = 1


class Actor:
    def __init__(self, device: str, limits: Limits, version: str) -> None:
        if version != app.__version__:
            raise SetupError(f"the server is gradwire {version}, but this node {app.__version__}")
        worker.prepare(device)
        self._device, self._limits = device, limits
        self._cache = WorkerCache(limits.max_call_bytes // worker.MEMO_SHARE)
        self._signals = np.zeros(SIGNALS, np.int64)
        # For the reply, and for the kept tensors. Ray copies out of them.
        self._buffers: list[SharedBuffer] = []
        self._faults = _Faults(logging.ERROR)
        logging.getLogger("app").addHandler(self._faults)
        self._switching = threading.Lock()
        self._current = self._cancelled = -1

    def run_task(self, pickled: bytes, pieces: Sequence[Array | Stored]) -> object:
        """Gives the answer with the reply's bytes, and then those of each tensor kept on a CPU."""
        remote_task: RemoteTask = pickle.loads(pickled)
        with self._switching:
            self._current = remote_task.number
            self._signals[Signal.CANCEL] = self._cancelled == remote_task.number
        work = self._in_own_terms(remote_task.work)
        while len(self._buffers) <= _KEPT:
            self._buffers.append(SharedBuffer(anonymous_file()))
        reply, space = (
            _Tail(self._buffers[0], remote_task.reply_start),
            _Tail(self._buffers[_KEPT], 0),
        )
        inputs = _Pieces(remote_task, pieces)
        outcome = worker.outcome_of(
            lambda: self._compute(work, remote_task.threads, inputs, reply, {_KEPT: space}),
            remote_task.caller,
        )
        data = reply.written()[: 0 if isinstance(outcome, Failure) else None]
        answer = (pickle.dumps(RemoteResult(outcome, self._faults.take())), data)
        names = work.keep.residents if isinstance(work, Compute) and self._device == "cpu" else {}
        if not names:
            return answer
        results = outcome[0] if isinstance(outcome, list) else None
        if not (isinstance(results, Results) and results.kept):
            return answer, *[None] * len(names)
        kept = space.written()
        return answer, *(kept[results.kept[name] :][: results.specs[name].nbytes] for name in names)

    def _in_own_terms(self, work: Work) -> Work:
        if self._device != "cpu" and isinstance(work, Compute):
            return work._replace(options=work.options.on(self._device))
        if isinstance(work, Compute):
            return work._replace(keep=work.keep._replace(lease=_KEPT))
        return work

    def _compute(
        self, work: Work, threads: int, inputs: "_Pieces", reply: Arena, keeps: Mapping[int, Arena]
    ) -> object:
        memory = Memory(self._limits.max_call_bytes)
        resources = Resources(memory, threads, self._signals, self._cache.memos)
        return TaskRunner(
            self._device, self._cache, resources, self._limits, inputs, reply, keeps
        ).run(work)

    def evict(self, residents: list[int]) -> None:
        self._cache.evict(residents)

    def rest(self) -> None:
        while self._buffers:
            self._buffers.pop().close()
        worker.give_back_memory(self._device)

    @ray.method(concurrency_group="control")
    def cancel(self, remote_task: int) -> bool:
        """It may overtake its task. Tells whether a kernel is being compiled."""
        with self._switching:
            self._cancelled = remote_task
            if remote_task == self._current:
                self._signals[Signal.CANCEL] = True
        return bool(self._signals[Signal.COMPILING])

    @ray.method(concurrency_group="control")
    def live(self) -> None:
        """Never returns, so that its caller hears when an idle actor dies."""
        threading.Event().wait()


class _Tail(Arena):
    """The end of a buffer on the server's machine, whose offsets it gives."""

    def __init__(self, buffer: SharedBuffer, start: int) -> None:
        super().__init__(buffer, start)
        self._start, self._origin = start, start - start % ALIGNMENT

    def take(self, nbytes: int) -> tuple[int, memoryview]:
        start = aligned(self.size)
        part = self.buffer.view(start + nbytes - self._origin)[start - self._origin :]
        self.size = start + nbytes
        return start, part

    def written(self) -> Array:
        if self.size == self._start:
            return np.empty(0, np.uint8)
        view = self.buffer.view(self.size - self._origin)
        return np.frombuffer(view, np.uint8)[self._start - self._origin :]


class _Pieces(Mapping[int, memoryview]):
    """Each is fetched when it is first read, and so not at all if the GPU has it already."""

    def __init__(self, remote_task: RemoteTask, pieces: Sequence[Array | Stored]) -> None:
        self._remote_task, self._pieces = remote_task, pieces
        self._opened: dict[int, memoryview] = {}

    def __len__(self) -> int:
        return len(self._pieces)

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __getitem__(self, place: int) -> memoryview:
        if place not in self._opened:
            data = self._fetched(place)
            # Ray's arrays are read-only, and the small ones lie at any address.
            if place in self._remote_task.bodies or data.ctypes.data % ALIGNMENT:
                block = np.empty(len(data) + ALIGNMENT, np.uint8)
                copy = block[-block.ctypes.data % ALIGNMENT :][: len(data)]
                copy[:], data = data, copy
            self._opened[place] = data.data
        return self._opened[place]

    def _fetched(self, place: int) -> Array:
        piece = self._pieces[place]
        try:
            data: Array = ray.get(piece) if place in self._remote_task.names else piece
        except ray.exceptions.ObjectLostError:
            raise lost(self._remote_task.names[place]) from None
        return data


class _Faults(logging.Handler):
    """Gathers what belongs in the server's log, which is on another machine."""

    _lines: tuple[str, ...] = ()

    def emit(self, record: logging.LogRecord) -> None:
        self._lines += (self.format(record),)

    def take(self) -> list[str]:
        lines, self._lines = self._lines, ()
        return list(lines)
