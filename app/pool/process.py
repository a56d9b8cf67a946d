"""A worker process, from the outside."""

import asyncio
import dataclasses
import json
import os
import pickle
import socket
import sys
from contextlib import suppress
from pathlib import Path

import app
from app.kernels.interface import Signal
from app.pool.buffers import Lease, StockedBuffer
from app.pool.messages import LENGTH, Assignment, BufferRef, Report, Task, framed
from app.pool.shared import SharedBuffer, anonymous_file
from app.settings import Limits

# Started by its path and with -P, so that no folder named `app` can stand in for ours.
_LAUNCHER = Path(app.__file__).parent.parent / "gradwire_server.py"
# Parallel work is ours to share out; a library's own threads would only compete with it.
_ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS"), "1")
_SEND_SECONDS = 1


class WorkerLost(Exception):
    pass


class WorkerProcess:
    def __init__(self) -> None:
        self._tasks, self._their_tasks = socket.socketpair()
        self._tasks.settimeout(_SEND_SECONDS)
        self._reports, self._their_reports = socket.socketpair()
        self._signal_page = SharedBuffer(anonymous_file())
        self._signals = self._signal_page.signals()
        self._process: asyncio.subprocess.Process | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._mapped: set[StockedBuffer] = set()

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    @property
    def compiling(self) -> bool:
        return bool(self._signals[Signal.COMPILING])

    async def start(self, limits: Limits, device: str) -> None:
        """Returns once the worker can compute."""
        fds = (self._their_tasks.fileno(), self._their_reports.fileno(), self._signal_page.fd)
        self._process = await asyncio.create_subprocess_exec(
            sys.executable, "-P", _LAUNCHER, "worker", *map(str, fds),
            json.dumps(dataclasses.asdict(limits)), device,
            stdin=asyncio.subprocess.DEVNULL,
            pass_fds=fds,
            env=os.environ | _ONE_THREAD,
            # Out of reach of the terminal's Ctrl-C, so that its call can finish.
            start_new_session=True,
        )  # fmt: skip
        self._their_tasks.close()
        self._their_reports.close()
        self._reader, self._writer = await asyncio.open_unix_connection(sock=self._reports)
        await self.receive()

    def assign(self, task: Task, threads: int, body: Lease, reply: Lease) -> None:
        """If the worker is gone, `receive` will say so."""
        new = [lease.buffer for lease in (body, reply) if lease.buffer not in self._mapped]
        discarded = [buffer for buffer in self._mapped if buffer.discarded]
        self._mapped = self._mapped.difference(discarded).union(new)
        refs = [
            BufferRef(each.buffer.number, each.size, each.buffer.committed)
            for each in (body, reply)
        ]
        message = framed(
            Assignment(
                task,
                threads,
                refs[0],
                refs[1],
                [b.number for b in new],
                [b.number for b in discarded],
            )
        )
        self._signals[Signal.CANCEL] = False
        try:
            sent = socket.send_fds(self._tasks, [message], [b.fd for b in new]) if new else 0
            if sent < len(message):
                self._tasks.sendall(message[sent:])
        except OSError:
            self.kill()

    async def receive(self) -> Report | None:
        """The next report, or None for an acknowledgement."""
        try:
            (length,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
            return pickle.loads(await self._reader.readexactly(length)) if length else None
        except (asyncio.IncompleteReadError, ConnectionError):
            raise WorkerLost from None

    def cancel(self) -> None:
        self._signals[Signal.CANCEL] = True

    def kill(self) -> None:
        if self._process is not None:
            with suppress(ProcessLookupError):
                self._process.kill()

    async def stop(self) -> int | None:
        """End the process and give its exit status. After this it touches no buffer."""
        self.kill()
        try:
            return await self._process.wait() if self._process else None
        finally:
            (self._writer or self._reports).close()
            for end in (self._tasks, self._their_tasks, self._their_reports):
                end.close()
            self._signal_page.close()
