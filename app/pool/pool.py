"""The workers of one device, wherever they run, and the queue in front of them."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections import Counter
from typing import Generic, TypeVar

from app.errors import Code, Problem
from app.pool.fair_queue import FairQueue
from app.pool.handle import WorkerHandle, WorkerLost
from app.pool.tasks import Completed, Task, Ticket, WorkerDied
from app.settings import Limits

# How long a cancelled task may run on before its worker is killed.
_GRACE_SECONDS = 1
_LONGEST_PAUSE = 30

_log = logging.getLogger(__name__)

# A place for one worker, which is filled again whenever that worker ends.
Slot = TypeVar("Slot")
Kind = TypeVar("Kind", bound=WorkerHandle)


class Pool(ABC, Generic[Slot, Kind]):
    def __init__(self, limits: Limits, device: str) -> None:
        self.device = device
        # By owner, since the start.
        self.compute_seconds: dict[str, float] = {}
        self._limits = limits
        self._slots: list[Slot] = []
        self._queue: FairQueue[Ticket] = FairQueue()
        # By owner. Jobs have a bound of their own.
        self._waiting_calls: Counter[str] = Counter()
        self._idle: list[Kind] = []
        self._running: dict[Kind, Ticket] = {}
        self._supervisors: set[asyncio.Task[None]] = set()
        # Why calls are refused, if they are. While a worker is replaced they wait instead.
        self._refusal: Problem | None = Problem(
            Code.STARTING,
            "the server is starting (the first start compiles its kernels); wait for /readyz",
        )
        self.became_ready = asyncio.Event()
        self.restarts = 0
        # Its workers fail to start, again and again.
        self.broken = False

    @abstractmethod
    def _new_worker(self, slot: Slot) -> Kind: ...

    @abstractmethod
    def _place(self, task: Task) -> tuple[Kind, int]:
        """The idle worker for a task that has just left the queue, and the threads that it gets."""

    @property
    def size(self) -> int:
        return len(self._slots)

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
        for slot in self._slots:
            self._fill(slot)

    def _fill(self, slot: Slot) -> None:
        supervisor = asyncio.create_task(self._supervise(slot))
        self._supervisors.add(supervisor)
        supervisor.add_done_callback(self._supervisors.discard)

    async def close(self) -> None:
        self._refuse(Problem(Code.DRAINING, "the server stopped before this call was done"))
        for supervisor in self._supervisors:
            supervisor.cancel()
        await asyncio.gather(*self._supervisors, return_exceptions=True)

    def check_open(self) -> None:
        if self._refusal is not None:
            raise Problem(*self._refusal.args)

    def check_room(self, owner: str) -> None:
        """A queue that others have filled still has room for one call of each user."""
        self.check_open()
        waiting = self._waiting_calls.total()
        full = not self._idle and waiting >= self._limits.max_queue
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
            ticket = self._queue.pop()
            self._count(ticket, -1)
            worker, threads = self._place(ticket.task)
            try:
                ticket.hand_to(worker, threads)
                self._idle.remove(worker)
                self._running[worker] = ticket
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

    async def _supervise(self, slot: Slot) -> None:
        pause = 0
        while slot in self._slots:
            try:
                await self._run_worker(slot)
                pause = 0
            except (WorkerLost, OSError) as error:
                if slot not in self._slots:
                    return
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
            self.restarts += slot in self._slots

    async def _run_worker(self, slot: Slot) -> None:
        worker = self._new_worker(slot)
        try:
            await worker.start()
            self._refusal, self.broken = None, False
            self.became_ready.set()
            await self._listen(worker)
        finally:
            if worker in self._idle:
                self._idle.remove(worker)
            self._settle(worker, await worker.stop())

    async def _listen(self, worker: Kind) -> None:
        """Until the worker dies."""
        try:
            while True:
                self._idle.append(worker)
                self._dispatch()
                while (report := await worker.receive()) is None:
                    self._running[worker].started = True
                ticket = self._running.pop(worker)
                self._charge(ticket, report.seconds)
                ticket.deliver(report)
        except WorkerLost:
            _log.warning("%s ended", worker)

    def _settle(self, worker: Kind, cause: str | None) -> None:
        """Decide the fate of the task that a worker had when it ended."""
        ticket = self._running.pop(worker, None)
        if ticket is None:
            return
        ticket.started |= worker.started_its_task
        self._charge(ticket, time.perf_counter() - ticket.handed_at if ticket.started else 0)
        if self._refusal is not None:
            ticket.close(Problem(*self._refusal.args))
        elif (ticket.started and cause) or ticket.future.done():
            ticket.taint()
            _log.error("the worker of %s died (%s)", ticket.task.caller, cause or "given up")
            detail = f"the worker died on this call ({cause}); it is being replaced"
            ticket.close(WorkerDied(detail, worker.item))
        else:
            # The worker was dead before this task reached it, or went with its machine.
            ticket.worker, ticket.started = None, False
            self._enqueue(ticket, first=True)
