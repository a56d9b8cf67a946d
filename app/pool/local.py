"""The worker processes of one device on this machine, and the queue in front of them."""

import asyncio
import logging
import signal
import time
from collections import Counter
from collections.abc import Sequence

from app.errors import Code, Problem
from app.pool.fair import FairQueue
from app.pool.messages import DEVICE_LOST
from app.pool.process import LedgerSlot, WorkerLost, WorkerProcess
from app.pool.tasks import Completed, Task, Ticket, WorkerDied
from app.settings import Settings

# How long a cancelled task may run on before its worker is killed.
_GRACE_SECONDS = 1
_LONGEST_PAUSE = 30

_log = logging.getLogger(__name__)


class LocalPool:
    def __init__(self, settings: Settings, device: str, slots: Sequence[LedgerSlot]) -> None:
        """There is a worker for each slot."""
        self.device = device
        self.size = len(slots)
        # By owner, since the start.
        self.compute_seconds: dict[str, float] = {}
        self._settings = settings
        self._slots = slots
        self._queue: FairQueue[Ticket] = FairQueue()
        # By owner. Jobs have a bound of their own.
        self._waiting_calls: Counter[str] = Counter()
        self._idle: list[WorkerProcess] = []
        self._running: dict[WorkerProcess, Ticket] = {}
        self._keepers: list[asyncio.Task[None]] = []
        # Why calls are refused, if they are. While a worker is replaced they wait instead.
        self._refusal: Problem | None = Problem(
            Code.STARTING,
            "the server is starting (the first start compiles its kernels); wait for /readyz",
        )
        self.became_ready = asyncio.Event()
        self.restarts = 0
        # Its workers fail to start, again and again.
        self.broken = False

    @property
    def waiting(self) -> int:
        return len(self._queue)

    @property
    def busy(self) -> int:
        return len(self._running)

    @property
    def live(self) -> int:
        return len(self._idle) + len(self._running)

    def load_of(self, owner: str) -> tuple[int, int]:
        """The owner's tasks that wait, and those that run."""
        waiting, running = (
            sum(ticket.task.caller.owner == owner for ticket in tickets)
            for tickets in (self._queue, self._running.values())
        )
        return waiting, running

    def runs(self, job: str) -> bool:
        return any(ticket.task.job == job for ticket in self._running.values())

    def start(self) -> None:
        self._keepers = [asyncio.create_task(self._keep_a_worker(slot)) for slot in self._slots]

    async def close(self) -> None:
        self._refuse(Problem(Code.DRAINING, "the server stopped before this call was done"))
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)

    def check_open(self) -> None:
        if self._refusal is not None:
            raise Problem(*self._refusal.args)

    def check_room(self, owner: str) -> None:
        """A queue that others have filled still has room for one call of each user."""
        self.check_open()
        waiting = self._waiting_calls.total()
        full = not self._idle and waiting >= self._settings.limits.max_queue
        if full and (self._waiting_calls[owner] or not waiting):
            detail = f"all workers are busy and {waiting} calls wait; try again shortly"
            raise Problem(Code.QUEUE_FULL, detail)

    async def run(self, task: Task) -> Completed:
        """Cancelling this takes the task off the queue, or stops its worker."""
        self.check_open()
        ticket = Ticket(task)
        self._enqueue(ticket)
        try:
            return await ticket.future
        except asyncio.CancelledError:
            self._withdraw(ticket)
            raise

    def _enqueue(self, ticket: Ticket, first: bool = False) -> None:
        self._queue.push(ticket, (ticket.task.caller.owner, ticket.task.job), first)
        self._count(ticket, 1)
        self._dispatch()

    def _count(self, ticket: Ticket, change: int) -> None:
        self._waiting_calls[ticket.task.caller.owner] += 0 if ticket.task.job else change

    def _drop(self, ticket: Ticket, reason: Problem | None) -> None:
        self._queue.remove(ticket)
        self._count(ticket, -1)
        ticket.close(reason)

    def _withdraw(self, ticket: Ticket) -> None:
        if ticket.worker is not None:
            ticket.worker.cancel()
            asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._enforce_cancel, ticket)
        elif not ticket.closed:
            self._drop(ticket, None)

    def _enforce_cancel(self, ticket: Ticket) -> None:
        if ticket.worker is None:
            return
        if ticket.worker.compiling:
            self._withdraw(ticket)
        else:
            ticket.worker.kill()

    def _dispatch(self) -> None:
        while self._queue and self._idle:
            # One call alone gets all threads; calls that run together share them.
            together = len(self._running) + min(len(self._queue), len(self._idle))
            ticket = self._queue.pop()
            self._count(ticket, -1)
            try:
                ticket.hand_to(self._idle[-1], max(self._settings.threads // together, 1))
                self._running[self._idle.pop()] = ticket
            except Problem as no_buffer:
                self._queue.finish(ticket, 0)
                ticket.close(no_buffer)

    def _charge(self, ticket: Ticket, seconds: float) -> None:
        owner = ticket.task.caller.owner
        self._queue.finish(ticket, seconds)
        self.compute_seconds[owner] = self.compute_seconds.get(owner, 0) + seconds

    def _refuse(self, reason: Problem) -> None:
        self._refusal = reason
        for ticket in self._queue:
            self._drop(ticket, Problem(*reason.args))

    async def _keep_a_worker(self, slot: LedgerSlot) -> None:
        pause = 0
        while True:
            try:
                await self._see_a_worker_through(slot)
                pause = 0
            except (WorkerLost, OSError) as error:
                pause = min(2 * pause or 1, _LONGEST_PAUSE)
                _log.error(
                    "a %s worker failed to start (%r); trying again in %d s",
                    self.device,
                    error,
                    pause,
                )
                # One failure may be chance, so calls go on waiting.
                if not self.live and pause > 1:
                    self.broken = True
                    self._refuse(
                        Problem(
                            Code.STARTING,
                            f"no {self.device} worker can start; the server's log says why",
                        )
                    )
                await asyncio.sleep(pause)
            self.restarts += 1

    async def _see_a_worker_through(self, slot: LedgerSlot) -> None:
        worker = WorkerProcess(self.device, slot)
        try:
            await worker.start(self._settings.limits)
            self._refusal, self.broken = None, False
            self.became_ready.set()
            await self._listen(worker)
        finally:
            if worker in self._idle:
                self._idle.remove(worker)
            self._settle(worker, await worker.stop())

    async def _listen(self, worker: WorkerProcess) -> None:
        """Until the worker dies."""
        try:
            while True:
                self._idle.append(worker)
                self._dispatch()
                await worker.receive()
                self._running[worker].taken_up = True
                report = await worker.receive()
                assert report is not None
                ticket = self._running.pop(worker)
                self._charge(ticket, report.seconds)
                ticket.deliver(report)
        except WorkerLost:
            _log.warning("worker %s ended; starting another", worker.pid)

    def _settle(self, worker: WorkerProcess, status: int | None) -> None:
        """Decide the fate of the task that a worker had when it ended."""
        ticket = self._running.pop(worker, None)
        if ticket is None:
            return
        self._charge(ticket, time.perf_counter() - ticket.handed_at if ticket.taken_up else 0)
        if self._refusal is not None:
            ticket.close(Problem(*self._refusal.args))
        elif ticket.taken_up or ticket.future.done():
            ticket.spoil()
            how = _cause_of_death(status)
            _log.error("the worker of %s died (%s)", ticket.task.caller, how)
            detail = f"the worker died on this call ({how}); it is being replaced"
            ticket.close(WorkerDied(detail, worker.item))
        else:
            # The worker was dead before this task reached it.
            ticket.worker = None
            self._enqueue(ticket, first=True)


def _cause_of_death(status: int | None) -> str | None:
    if status == DEVICE_LOST:
        return "a fault on the GPU"
    return signal.strsignal(-status) if status and status < 0 else f"exit status {status}"
