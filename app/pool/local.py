"""The worker processes of one device on this machine."""

import time
from collections.abc import Sequence

from app.pool.pool import Pool
from app.pool.process import LedgerSlot, WorkerProcess
from app.pool.tasks import Task
from app.settings import Settings

# Once every worker has had its task for this long, the spare is in use and another is started.
_CROWDED_SECONDS = 0.2
# Further spares end when none has been held like that for this long.
_UNNEEDED_SECONDS = 300


class LocalPool(Pool[LedgerSlot, WorkerProcess]):
    def __init__(
        self,
        settings: Settings,
        device: str,
        slots: Sequence[LedgerSlot],
        slots_for_spares: Sequence[LedgerSlot] = (),
    ) -> None:
        super().__init__(settings.limits, device)
        self._slots += slots
        self._slots_for_spares = slots_for_spares
        self._threads = settings.threads
        self._crowded_at = 0.0

    def _new_worker(self, slot: LedgerSlot) -> WorkerProcess:
        return WorkerProcess(self.device, slot, self._limits)

    def _place(self, task: Task) -> tuple[WorkerProcess, int]:
        # One call alone gets all threads; calls that run together share them.
        together = max(self.busy + 1, min(self.busy + 1 + self.waiting, self.size, self.live))
        own = [worker for worker in self._idle if worker.last_owner == task.caller.owner]
        return (own or self._idle)[-1], max(self._threads // together, 1)

    def keep_a_spare(self) -> None:
        now, taken = time.perf_counter(), (*self._running.values(), *self._culprits)
        held = sum(now - ticket.handed_at > _CROWDED_SECONDS for ticket in taken)
        if held > self.size:
            self._crowded_at = now
        if not self._spares or held == self.workers:
            in_use = self._supervisors.values()
            if free := [slot for slot in self._slots_for_spares if slot not in in_use]:
                self._add_spare(free[0])
        elif len(self._spares) > 1 and now - self._crowded_at > _UNNEEDED_SECONDS:
            self._end_an_idle_spare()

    def _end_an_idle_spare(self) -> None:
        if idle := [worker for worker in self._idle if worker.ledger in self._spares]:
            slot = idle[0].ledger
            self._idle.remove(idle[0])
            self._slots.remove(slot)
            self._spares.remove(slot)
            next(task for task, own in self._supervisors.items() if own == slot).cancel()
