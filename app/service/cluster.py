"""The devices of a Ray cluster, which come and go with its nodes."""

import asyncio
from collections.abc import Mapping
from typing import Any

from app.engine import Plan
from app.errors import Code, Problem
from app.kernels import DEVICES
from app.pool.cluster.membership import Membership
from app.pool.placement import Resident
from app.pool.pool import Pool
from app.service.devices import Devices
from app.settings import Settings


class ClusterDevices(Devices):
    on_this_machine = False

    def __init__(self, address: str, settings: Settings) -> None:
        self._membership = Membership(address, settings, self._on_membership_change)
        self._following: list[asyncio.Task[None]] = []
        super().__init__(self._membership.pools, obstacle=None)

    def _on_membership_change(self) -> None:
        self.changes += 1
        self._gpus = [device for device in self.pools if device != "cpu"]
        self._obstacle = None if self._gpus else "no node of the cluster has a GPU"

    def start(self) -> None:
        self._following.append(asyncio.create_task(self._membership.follow()))

    async def close(self) -> None:
        for task in self._following:
            task.cancel()
        await asyncio.gather(super().close(), *self._following, return_exceptions=True)

    def check_ready(self) -> None:
        """A GPU may have left for good, so only the CPUs count."""
        self.pools["cpu"].check_open()
        if not self.pools["cpu"].ready:
            raise Problem(Code.STARTING, "no worker of the cluster can compute yet")

    def pool_of(self, device: str) -> Pool[Any, Any]:
        if device not in DEVICES and device not in self.pools:
            raise Problem(Code.STARTING, f"the cluster has no node for {device}")
        return super().pool_of(device)

    def choose(
        self, requested: str, residents: Mapping[str, Resident], plan: Plan | None = None
    ) -> str:
        if requested.startswith("cuda") and not self._membership.connected:
            self.pools["cpu"].check_open()
        return super().choose(requested, residents, plan)

    def lanes(self, device: str) -> list[str]:
        """A job waits for a device that is away."""
        if device == "cuda" and self._gpus and self._membership.connected:
            return super().lanes(device)
        pool = self.pools.get("cpu" if device in DEVICES else device)
        return [device] * max(pool.size if pool else 0, 1)
