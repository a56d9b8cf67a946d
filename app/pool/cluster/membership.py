"""Keeps a relay running, and the pools in step with the nodes that it reports."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Sequence

from app.pool.cluster.connection import Connection
from app.pool.cluster.ipc import NodeInfo
from app.pool.cluster.launcher import ray_environment
from app.pool.cluster.pool import ClusterPool
from app.pool.cluster.worker import Node
from app.settings import Settings

_CONNECT_SECONDS = 60
# Giving up on a silent cluster loses all kept tensors, so it is not done in haste.
_SILENCE_SECONDS = 15
_RETRY_SECONDS = 2
_REASONS: dict[type, str] = {
    asyncio.IncompleteReadError: "its relay ended",
    TimeoutError: "it is silent, or none of its nodes runs on this machine",
}

_log = logging.getLogger(__name__)


class Membership:
    def __init__(self, address: str, settings: Settings, changed: Callable[[], None]) -> None:
        self.pools = {"cpu": ClusterPool(settings.limits, "cpu")}
        self.connected = False
        self._address, self._settings, self._changed = address, settings, changed
        self._environment = ray_environment()
        self._nodes: dict[str, Node] = {}

    async def follow(self) -> None:
        """Until it is cancelled."""
        complained = False
        while True:
            try:
                await self._see_a_relay_through()
            except (EOFError, OSError) as error:
                if self.connected or not complained:
                    why = _REASONS.get(type(error), repr(error))
                    _log.error("no Ray cluster at %s (%s); trying again", self._address, why)
                complained = True
            self.connected = False
            self._drop(list(self._nodes))
            self._changed()
            await asyncio.sleep(_RETRY_SECONDS)

    async def _see_a_relay_through(self) -> None:
        # Ray would go on trying for minutes, and say nothing.
        host, _, port = self._address.rpartition(":")
        async with asyncio.timeout(_SILENCE_SECONDS):
            (await asyncio.open_connection(host.strip("[]"), int(port)))[1].close()
        connection = Connection()
        try:
            await connection.open(self._address, self._settings.limits, self._environment)
            while True:
                async with asyncio.timeout(
                    _SILENCE_SECONDS if self.connected else _CONNECT_SECONDS
                ):
                    nodes = await connection.next_census()
                self._update(nodes, connection)
        finally:
            await connection.close()

    def _update(self, nodes: Sequence[NodeInfo], connection: Connection) -> None:
        living = {info.id for info in nodes}
        if self.connected and living == self._nodes.keys():
            return
        self.connected = True
        gone = self._nodes.keys() - living
        for info in nodes:
            if info.id not in self._nodes:
                self._add(Node(info, connection))
        self._drop(list(gone))
        self._changed()

    def _add(self, node: Node) -> None:
        info = node.info
        self._nodes[info.id] = node
        self.pools["cpu"].add(node, self._settings.workers if info.cpus else 0)
        gpus = []
        for _ in range(info.gpus):
            names = (f"cuda:{number}" for number in itertools.count())
            name = next(n for n in names if n not in self.pools or not self.pools[n].size)
            self.pools.setdefault(name, ClusterPool(self._settings.limits, name)).add(node, 1)
            gpus.append(name)
        devices = ", ".join([f"{info.cpus} CPUs", *gpus])
        _log.info("node %s at %s joined, with %s", info.id[:8], info.address, devices)

    def _drop(self, ids: Sequence[str]) -> None:
        for node in map(self._nodes.pop, ids):
            _log.warning("node %s at %s is gone", node.info.id[:8], node.info.address)
            node.ended = True
            for worker in node.workers:
                worker.kill()
        for device, pool in self.pools.items():
            lack = f"has no node for {device}" if self.connected else "cannot be reached"
            pool.keep_living_nodes(otherwise=f"the cluster {lack}; try again shortly")
