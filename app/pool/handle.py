"""The front process's end of the line to a worker: two sockets and a page of signals."""

import asyncio
import pickle
import socket
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from app import machine
from app.kernels.interface import Signal
from app.pool.buffers import Lease, PooledBuffer
from app.pool.ipc import (
    DESCRIPTORS_AT_ONCE,
    ITEM_SIGNAL,
    LENGTH,
    SIGNALS,
    TAKEN_SIGNAL,
    Assignment,
    Caller,
    Compute,
    Evict,
    MakePlan,
    Paused,
    Report,
    UnknownProgram,
    Work,
    framed,
)
from app.pool.shared_memory import SharedBuffer, anonymous_file

_SEND_SECONDS = 5
# Each costs the worker a descriptor.
_MOST_MAPPED = 256


class WorkerLost(Exception):
    pass


class Home(Protocol):
    """Where a kept tensor lies if it is not in the front process's memory."""

    device: str
    ended: bool


class WorkerHandle(ABC):
    def __init__(self, device: str) -> None:
        self.device = device
        self.ended = False
        self._tasks, self._their_tasks = socket.socketpair()
        self._tasks.settimeout(_SEND_SECONDS)
        self._reports, self._their_reports = socket.socketpair()
        self._signal_page = SharedBuffer(anonymous_file())
        self._signals = self._signal_page.integers(SIGNALS).data
        self._writer: asyncio.StreamWriter | None = None
        # The least recently used first.
        self._mapped: dict[PooledBuffer, None] = {}
        self._most_mapped = min(_MOST_MAPPED, machine.open_files() // 4)
        self._evicted: list[int] = []
        self._busy = False
        self._assigned: Assignment | None = None
        # The buffers of the running task, and of each that is paused.
        self._in_use: Collection[PooledBuffer] = ()
        self._paused: dict[Paused, Collection[PooledBuffer]] = {}
        # Whose task it had last. That user's plans and kernels are likely in its caches.
        self.last_owner: str | None = None
        # Whether it holds on to every resident that it meets, and not only to indices and files.
        self.holds_copies = device != "cpu"

    @abstractmethod
    async def _launch(self, tasks: int, reports: int, signals: int) -> None:
        """Hand these descriptors to whatever does the work."""

    @abstractmethod
    def kill(self) -> None: ...

    @abstractmethod
    async def _wait_for_exit(self) -> str | None: ...

    @property
    def home(self) -> Home:
        """Of the tensors that it keeps."""
        return self

    @property
    def compiling(self) -> bool:
        return bool(self._signals[Signal.COMPILING])

    @property
    def item(self) -> int | None:
        """The place, among its task's items, of the one that it took up last, if known."""
        return int(self._signals[ITEM_SIGNAL])

    @property
    def started_its_task(self) -> bool:
        return bool(self._signals[TAKEN_SIGNAL])

    async def start(self) -> None:
        """Returns once the worker can compute."""
        ends = (self._their_tasks.fileno(), self._their_reports.fileno())
        await self._launch(*ends, self._signal_page.fd)
        self._their_tasks.close()
        self._their_reports.close()
        self._reader, self._writer = await asyncio.open_unix_connection(sock=self._reports)
        await self.receive()

    def assign(
        self,
        caller: Caller,
        work: Work,
        threads: int,
        buffers: Mapping[Lease, PooledBuffer],
        reply: Lease,
        reply_start: int,
    ) -> None:
        """If the worker is gone, `receive` will say so."""
        self._send_evictions()
        self._in_use, self.last_owner = [*buffers.values()], caller.owner
        new, dropped = self._remap({*self._in_use}.union(*self._paused.values()))
        refs = {
            lease.number: (buffer.number, lease.size, buffer.committed)
            for lease, buffer in buffers.items()
        }
        numbers = [buffer.number for buffer in new]
        self._signals[Signal.CANCEL] = self._signals[ITEM_SIGNAL] = self._signals[TAKEN_SIGNAL] = 0
        self._busy = True
        self._assigned = task = Assignment(
            str(caller), work, threads, refs, reply.number, reply_start, numbers, dropped
        )
        if isinstance(work, Compute | MakePlan) and not work.options.is_of_an_op:
            # A program may have megabytes, so it follows only if the worker asks for it.
            task = task._replace(work=work._replace(options=work.options.without_program()))
        self._send(task, [buffer.fd for buffer in new])

    def ask_to_give_way(self, asked: bool) -> None:
        self._signals[Signal.GIVE_WAY] = asked

    def resume(self, paused: Paused) -> None:
        self._send_evictions()
        self._in_use, self._busy = self._paused.pop(paused), True
        self._signals[Signal.CANCEL] = False
        self._send(paused)

    def _remap(self, needed: Collection[PooledBuffer]) -> tuple[list[PooledBuffer], list[int]]:
        new = [buffer for buffer in needed if buffer not in self._mapped]
        for buffer in needed:
            self._mapped[buffer] = self._mapped.pop(buffer, None)
        surplus = len(self._mapped) - max(self._most_mapped, len(needed))
        dropped = [b for place, b in enumerate(self._mapped) if place < surplus or b.discarded]
        for buffer in dropped:
            del self._mapped[buffer]
        return new, [buffer.number for buffer in dropped]

    def _send(self, message: Assignment | Evict | Paused, fds: Sequence[int] = ()) -> None:
        try:
            self._tasks.sendall(framed(message))
            for start in range(0, len(fds), DESCRIPTORS_AT_ONCE):
                socket.send_fds(self._tasks, [b"+"], fds[start : start + DESCRIPTORS_AT_ONCE])
        except OSError:
            self.kill()

    def evict(self, resident: int) -> None:
        """It hears of this before its next task, and if it is idle at once."""
        if not self.ended:
            self._evicted.append(resident)
            if len(self._evicted) == 1:
                asyncio.get_running_loop().call_soon(self._send_evictions)

    def _send_evictions(self) -> None:
        if self._evicted and not self._busy and not self.ended:
            self._send(Evict(self._evicted))
            self._evicted = []

    async def receive(self) -> Report | Paused | None:
        """The next report, or None if the worker has only taken up its task."""
        try:
            (length,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
            data = await self._reader.readexactly(length)
        except (asyncio.IncompleteReadError, ConnectionError):
            raise WorkerLost from None
        if not data:
            return None
        report: Report | Paused = pickle.loads(data)
        task, self._assigned = self._assigned, None
        if task and isinstance(report, Report) and isinstance(report.outcome, UnknownProgram):
            self._send(task._replace(new_buffers=[], dropped_buffers=[]))
            return None
        if isinstance(report, Paused):
            self._paused[report] = self._in_use
        self._busy, self._in_use = False, ()
        self._send_evictions()
        return report

    def cancel(self) -> None:
        self._signals[Signal.CANCEL] = True

    async def stop(self) -> str | None:
        """End the worker, after which it touches no buffer.

        Gives the cause of its death, or None if its task cannot be to blame.
        """
        self.ended = True
        self.kill()
        try:
            return await self._wait_for_exit()
        finally:
            (self._writer or self._reports).close()
            for end in (self._tasks, self._their_tasks, self._their_reports):
                end.close()
            # Residents may still refer to this object, which must then hold no descriptor.
            self._signals = memoryview(bytearray(self._signals)).cast("q")
            self._signal_page.close()
            self._mapped.clear()
            self._paused.clear()
            self._in_use = ()
