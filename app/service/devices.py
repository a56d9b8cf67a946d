"""This server's devices, their pools, and which of them gets a call."""

import asyncio
from collections.abc import Collection, Mapping
from typing import Any

from app import machine
from app.engine import Plan
from app.errors import Code, Problem, excerpt
from app.kernels import DEVICES
from app.kernels.cuda.driver import Gpus
from app.pool.local import LocalPool
from app.pool.placement import Resident
from app.pool.pool import Pool
from app.pool.process import LedgerSlot
from app.pool.shared_memory import SharedBuffer, anonymous_file
from app.settings import Settings

# Assumed and never measured while serving: the choice must not follow the load, or the same call
# would not always give the same bits. The first rate is about that of one thread copying memory.
_BYTES_TO_A_GPU_A_SECOND = 8e9
_BYTES_THROUGH_THE_CPU_A_SECOND = 20e9
_BYTES_MULTIPLIED_BY_A_CORE_A_SECOND = 150e9
_SECONDS_FOR_A_STEP_ON_A_GPU = 3e-4


class Devices:
    on_this_machine = True

    def __init__(self, pools: Mapping[str, Pool[Any, Any]], obstacle: str | None) -> None:
        """`obstacle` says why there is no GPU."""
        self.pools = pools
        # How often nodes of a cluster have come or gone.
        self.changes = 0
        self._obstacle = obstacle
        self._cores = machine.cores()
        self._gpus = [device for device in pools if device != "cpu"]

    def start(self) -> None:
        for pool in self.pools.values():
            pool.start()

    async def close(self) -> None:
        await asyncio.gather(*(pool.close() for pool in self.pools.values()))

    def check_ready(self) -> None:
        if down := [device for device, pool in self.pools.items() if not pool.ready]:
            raise Problem(Code.STARTING, f"no worker can compute yet on {', '.join(down)}")

    def pool_of(self, device: str) -> Pool[Any, Any]:
        return self.pools["cpu" if device in DEVICES else device]

    def keeps_in_shared_memory(self, device: str) -> bool:
        return self.on_this_machine and device in DEVICES

    def may_choose_a_gpu(self, requested: str) -> bool:
        return bool(self._gpus) and requested not in DEVICES

    def check_room(self, owner: str, requested: str, residents: Mapping[str, Resident]) -> None:
        """Before the body is read. Where `auto` has a choice, only the body can tell."""
        if requested != "auto" or not self._gpus:
            self.pool_of(self.choose(requested, residents)).check_room(owner)

    def choose(
        self, requested: str, residents: Mapping[str, Resident], plan: Plan | None = None
    ) -> str:
        usable = [gpu for gpu in self._gpus if not self.pools[gpu].broken]
        if requested == "auto":
            there = any(resident.gpu for resident in residents.values())
            if not (usable and (there or (plan and self._gpu_is_faster(plan, residents)))):
                return "cpu"
        elif requested in (*DEVICES, *self._gpus):
            return requested
        elif requested != "cuda" or not self._gpus:
            reason = self._obstacle or f"this server's GPUs are {', '.join(self._gpus)}"
            detail = f"device is {excerpt(requested)}, but {reason}"
            raise Problem(Code.DEVICE_UNAVAILABLE, detail, "device")
        return min(usable or self._gpus, key=lambda gpu: self._cost(gpu, residents.values()))

    def lanes(self, device: str) -> list[str]:
        """A device for each worker that items for `device` can be spread over."""
        if device == "cuda":
            first = self.choose(device, {})
            return [gpu for gpu in self._gpus if not self.pools[gpu].broken] or [first]
        return [device] * self.pool_of(self.choose(device, {})).size

    def _cost(self, gpu: str, residents: Collection[Resident]) -> tuple[int, ...]:
        """Tensors computed there count most, then its load, then the copies that it has."""
        pool = self.pools[gpu]
        at_home = sum(each.spec.nbytes + 1 for each in residents if each.gpu == gpu)
        copied = sum(
            each.spec.nbytes
            for each in residents
            if any(worker.device == gpu and not worker.ended for worker in each.seen_by)
        )
        return -at_home, not pool.live, pool.busy + pool.waiting, -copied

    def _gpu_is_faster(self, plan: Plan, residents: Collection[str]) -> bool:
        """Residents and kept results stay on a GPU, so only the rest counts as copied."""
        work = plan.work
        on_cpu = max(
            work.moved_bytes / _BYTES_THROUGH_THE_CPU_A_SECOND,
            work.multiplied_bytes / _BYTES_MULTIPLIED_BY_A_CORE_A_SECOND / self._cores,
        )
        sent = [spec for name, spec in plan.inputs.items() if name not in residents]
        moved = sum(spec.nbytes for spec in (*sent, *plan.returned.values()))
        on_gpu = _SECONDS_FOR_A_STEP_ON_A_GPU * work.steps
        return on_cpu > on_gpu + moved / _BYTES_TO_A_GPU_A_SECOND


def local_devices(settings: Settings, gpus: Gpus) -> Devices:
    regular = gpus.usable + settings.workers
    page, count = SharedBuffer(anonymous_file()), regular + settings.spare_workers
    page.integers(2 * count)
    slots = [LedgerSlot(page, slot, count) for slot in range(count)]
    pools = {"cpu": LocalPool(settings, "cpu", slots[gpus.usable : regular], slots[regular:])}
    for number in range(gpus.usable):
        pools[f"cuda:{number}"] = LocalPool(settings, f"cuda:{number}", [slots[number]])
    return Devices(pools, gpus.obstacle)
