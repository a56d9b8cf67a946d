"""This server's devices, their pools, and which of them gets a call."""

import asyncio

from app.engine import Plan
from app.errors import Code, Problem, excerpt
from app.kernels import DEVICES
from app.kernels.cuda.driver import Gpus
from app.ops.record import Specs
from app.pool.local import LocalPool
from app.settings import Settings, machine_cores

# Assumed and never measured while serving: the choice must not follow the load, or the same call
# would not always give the same bits. The rate is about that of one thread copying memory.
_BYTES_TO_A_GPU_A_SECOND = 8e9
_SECONDS_TO_REACH_A_GPU = 3e-4


class Devices:
    def __init__(self, settings: Settings, gpus: Gpus) -> None:
        self._obstacle = gpus.obstacle
        self._cores = machine_cores()
        self._gpus = [f"cuda:{number}" for number in range(gpus.usable)]
        self.pools = {"cpu": LocalPool(settings, "cpu", settings.workers)}
        self.pools |= {gpu: LocalPool(settings, gpu, 1) for gpu in self._gpus}

    def start(self) -> None:
        for pool in self.pools.values():
            pool.start()

    async def close(self) -> None:
        await asyncio.gather(*(pool.close() for pool in self.pools.values()))

    def check_ready(self) -> None:
        if down := [device for device, pool in self.pools.items() if not pool.live]:
            raise Problem(Code.STARTING, f"no worker can compute yet on {', '.join(down)}")

    def pool_of(self, device: str) -> LocalPool:
        return self.pools["cpu" if device in DEVICES else device]

    def check_room(self, wish: str) -> None:
        """Before the body is read. Where `auto` has a choice, only the body can tell."""
        if wish != "auto" or not self._gpus:
            self.pool_of(self.choose(wish)).check_room()

    def choose(self, wish: str, plan: Plan | None = None, inputs: Specs | None = None) -> str:
        if wish == "auto":
            usable = [gpu for gpu in self._gpus if not self.pools[gpu].broken]
            worth_it = usable and plan and inputs and self._gpu_is_faster(plan, inputs)
            return min(usable, key=self._load) if worth_it else "cpu"
        if wish == "cuda" and self._gpus:
            return min(self._gpus, key=self._load)
        if wish in (*DEVICES, *self._gpus):
            return wish
        reason = self._obstacle or f"this server's GPUs are {', '.join(self._gpus)}"
        raise Problem(Code.DEVICE_UNAVAILABLE, f"device is {excerpt(wish)}, but {reason}", "device")

    def _load(self, gpu: str) -> tuple[bool, int]:
        pool = self.pools[gpu]
        return not pool.live, pool.busy + pool.waiting

    def _gpu_is_faster(self, plan: Plan, inputs: Specs) -> bool:
        """An op that only streams through memory is done on the CPU before its copies would be."""
        if plan.op.arithmetic is None:
            return False
        on_cpu = plan.op.arithmetic(inputs, plan.params) * len(plan.results) / self._cores
        moved = sum(spec.nbytes for spec in (*inputs.values(), *plan.results.values()))
        return on_cpu > _SECONDS_TO_REACH_A_GPU + moved / _BYTES_TO_A_GPU_A_SECOND
