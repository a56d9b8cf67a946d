"""A worker's end of the socket that brings its tasks, and the buffers that come with them."""

import pickle
import select
import socket

from app.pool.ipc import DESCRIPTORS_AT_ONCE, LENGTH, Assignment, Evict, Paused
from app.pool.shared_memory import SharedBuffer


class Inbox:
    """Raises EOFError once the front process has closed its end."""

    def __init__(self, tasks: socket.socket) -> None:
        self._tasks = tasks
        self._waiting = select.poll()
        self._waiting.register(tasks, select.POLLIN)
        # Mappings are kept, as a new one would fault in every page again.
        self._buffers: dict[int, SharedBuffer] = {}

    def poll(self, seconds: float) -> bool:
        return bool(self._waiting.poll(1000 * seconds))

    def receive(self) -> Assignment | Evict | Paused:
        (length,) = LENGTH.unpack(self._exactly(LENGTH.size))
        message: Assignment | Evict | Paused = pickle.loads(self._exactly(length))
        return message

    def buffers_of(self, assignment: Assignment) -> dict[int, SharedBuffer]:
        """By the number of their lease. It must follow the `receive` that gave the assignment."""
        for number in assignment.dropped_buffers:
            self._buffers.pop(number).close()
        fds = self._descriptors(len(assignment.new_buffers))
        for number, fd in zip(assignment.new_buffers, fds, strict=True):
            self._buffers[number] = SharedBuffer(fd)
        buffers = {}
        for lease, (number, _, committed) in assignment.buffers.items():
            buffers[lease] = self._buffers[number]
            buffers[lease].committed = committed
        return buffers

    def unmap(self) -> None:
        for buffer in self._buffers.values():
            buffer.unmap()

    def close(self) -> None:
        for buffer in self._buffers.values():
            buffer.close()
        self._tasks.close()

    def _exactly(self, size: int) -> bytes:
        """Even MSG_WAITALL returns early if the process is stopped and continued."""
        data = b""
        while len(data) < size:
            if not (more := self._tasks.recv(size - len(data), socket.MSG_WAITALL)):
                raise EOFError
            data += more
        return data

    def _descriptors(self, count: int) -> list[int]:
        fds: list[int] = []
        while len(fds) < count:
            if not (more := socket.recv_fds(self._tasks, 1, DESCRIPTORS_AT_ONCE)[1]):
                raise EOFError
            fds += more
        return fds
