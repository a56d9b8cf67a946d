"""A node and an actor on it, as the front process sees them."""

import socket
from contextlib import suppress
from dataclasses import dataclass, field

from app.pool.cluster.connection import Connection
from app.pool.cluster.ipc import Died, NodeInfo, Open
from app.pool.handle import Home, WorkerHandle, WorkerLost
from app.pool.ipc import Paused, Report


@dataclass(eq=False)
class Node:
    """Its object store is the home of what its CPU workers keep."""

    info: NodeInfo
    connection: Connection
    device: str = "cpu"
    ended: bool = False
    workers: set["ClusterWorker"] = field(default_factory=set)


class ClusterWorker(WorkerHandle):
    def __init__(self, device: str, node: Node) -> None:
        super().__init__(device)
        self.node = node
        self.holds_copies = True
        self._cause_of_death: str | None = None
        node.workers.add(self)

    def __str__(self) -> str:
        return f"a {self.device} worker on {self.node.info.address}"

    @property
    def home(self) -> Home:
        return self.node if self.device == "cpu" else self

    @property
    def item(self) -> None:
        return None

    async def _launch(self, tasks: int, reports: int, signals: int) -> None:
        request = Open(self.node.info.id, gpu=self.device != "cpu")
        self.node.connection.request(request, (tasks, reports, signals))

    def evict(self, resident: int) -> None:
        super().evict(resident)
        # The object store outlasts this worker.
        self.node.connection.evict(resident)

    async def receive(self) -> Report | Paused | None:
        message: Report | Paused | Died | None = await super().receive()
        if isinstance(message, Died):
            self._cause_of_death = message.cause
            raise WorkerLost
        return message

    def kill(self) -> None:
        """Its proxy sees the line close."""
        with suppress(OSError):
            self._tasks.shutdown(socket.SHUT_RDWR)

    async def _wait_for_exit(self) -> str | None:
        self.node.workers.discard(self)
        if self._writer is not None:
            with suppress(ConnectionError):
                await self._reader.read()
        return self._cause_of_death
