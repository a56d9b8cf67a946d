"""The worker processes of one device on this machine."""

from collections.abc import Sequence

from app.pool.pool import Pool
from app.pool.process import LedgerSlot, WorkerProcess
from app.pool.tasks import Task
from app.settings import Settings


class LocalPool(Pool[LedgerSlot, WorkerProcess]):
    def __init__(self, settings: Settings, device: str, slots: Sequence[LedgerSlot]) -> None:
        super().__init__(settings.limits, device)
        self._slots += slots
        self._threads = settings.threads

    def _new_worker(self, slot: LedgerSlot) -> WorkerProcess:
        return WorkerProcess(self.device, slot, self._limits)

    def _place(self, task: Task) -> tuple[WorkerProcess, int]:
        # One call alone gets all threads; calls that run together share them.
        together = self.busy + min(self.waiting + 1, len(self._idle))
        return self._idle[-1], max(self._threads // together, 1)
