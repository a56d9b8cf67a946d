"""The workers of one device, wherever they run, and the queue in front of them.

No task waits behind another user's long one. On the CPU, a server with several users keeps a spare
worker, and the last idle worker goes only to a user who has none. A GPU has one worker, so there
the running task is asked to pause.
"""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections import Counter
from typing import Generic, TypeVar

from app.errors import Code, Problem
from app.pool.fair_queue import FairQueue
from app.pool.handle import WorkerHandle, WorkerLost
from app.pool.ipc import TIME_SLICE_SECONDS, Paused
from app.pool.tasks import Completed, Task, Ticket, WorkerDied
from app.settings import Limits

# How long a cancelled task may run on before its worker is killed.
_GRACE_SECONDS = 1
# Killing a GPU's worker loses every user's tensors there, so a running kernel is waited for.
_GPU_GRACE_SECONDS = 30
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
        # Those of the slots that add to no user's share.
        self._spares: list[Slot] = []
        self._queue: FairQueue[Ticket] = FairQueue()
        # By owner. Jobs have a bound of their own.
        self._waiting_calls: Counter[str] = Counter()
        self._idle: list[Kind] = []
        self._running: dict[Kind, Ticket] = {}
        # Each of these cost a worker, and counts as running until that is replaced.
        self._culprits: list[Ticket] = []
        self._supervisors: dict[asyncio.Task[None], Slot] = {}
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

    @abstractmethod
    def keep_a_spare(self) -> None:
        """Starts or ends spare workers. A server with several users calls it again and again."""

    @property
    def workers(self) -> int:
        """Spare ones included."""
        return len(self._slots)

    @property
    def size(self) -> int:
        """The tasks that one user can have running."""
        return len(self._slots) - len(self._spares)

    @property
    def ready(self) -> bool:
        """A CPU worker takes nothing with it, so calls can wait for its replacement."""
        return bool(self.live) or (self.device == "cpu" and self._refusal is None)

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
            sum(ticket.owner == owner for ticket in tickets)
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
        self._supervisors[supervisor] = slot
        supervisor.add_done_callback(self._supervisors.pop)

    def _add_spare(self, slot: Slot) -> None:
        self._slots.append(slot)
        self._spares.append(slot)
        self._fill(slot)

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
        full = waiting >= self._limits.max_queue and not self._may_start(owner)
        if full and (self._waiting_calls[owner] or not waiting):
            detail = f"all workers are busy and {waiting} calls wait; try again shortly"
            raise Problem(Code.QUEUE_FULL, detail)

    async def run(self, task: Task) -> Completed:
        """Cancelling this takes the task off the queue, or stops its worker."""
        self.check_open()
        ticket = Ticket(task)
        self._queue.push(ticket, (ticket.owner, task.job))
        self._count(ticket, 1)
        self._dispatch()
        try:
            return await ticket.future
        except asyncio.CancelledError:
            self._withdraw(ticket)
            raise

    def _count(self, ticket: Ticket, change: int) -> None:
        self._waiting_calls[ticket.owner] += 0 if ticket.task.job else change

    def _put_back(self, ticket: Ticket, seconds: float) -> None:
        ticket.worker = None
        self._queue.put_back(ticket, seconds)
        self._count(ticket, 1)

    def _drop(self, ticket: Ticket, reason: Problem | None) -> None:
        self._queue.remove(ticket)
        self._count(ticket, -1)
        ticket.close(reason)

    def _withdraw(self, ticket: Ticket) -> None:
        """A task that is paused still holds its tensors, and is stopped when its turn comes."""
        if ticket.worker is not None:
            ticket.worker.cancel()
            grace = _GRACE_SECONDS if self.device == "cpu" else _GPU_GRACE_SECONDS
            ticket.grace = asyncio.get_running_loop().call_later(
                grace, self._enforce_cancel, ticket
            )
        elif not (ticket.closed or ticket.paused):
            self._drop(ticket, None)

    def _enforce_cancel(self, ticket: Ticket) -> None:
        if ticket.worker is None:
            return
        if ticket.worker.compiling:
            self._withdraw(ticket)
        else:
            ticket.worker.kill()

    def _may_start(self, owner: str) -> bool:
        if not (self._spares and self._idle):
            return bool(self._idle)
        taken = [ticket.owner for ticket in (*self._running.values(), *self._culprits)]
        return owner not in taken or (len(taken) < self.size and len(self._idle) > 1)

    def _dispatch(self) -> None:
        while self._queue and (users := [*filter(self._may_start, self._queue.users)]):
            ticket = self._queue.pop(users)
            self._count(ticket, -1)
            worker, threads = self._place(ticket.task)
            try:
                ticket.hand_to(worker, threads)
            except Problem as no_buffer:
                self._queue.finish(ticket, 0)
                ticket.close(no_buffer)
                continue
            self._idle.remove(worker)
            self._running[worker] = ticket
            if ticket.future.cancelled():
                self._withdraw(ticket)
        if self.device != "cpu":
            for worker, ticket in self._running.items():
                worker.ask_to_give_way(any(user != ticket.owner for user in self._queue.users))

    def _charge(self, ticket: Ticket) -> float:
        """Gives the time since it got its worker, which includes compiles and a restart."""
        seconds = time.perf_counter() - ticket.handed_at
        self.compute_seconds[ticket.owner] = self.compute_seconds.get(ticket.owner, 0) + seconds
        return seconds

    def _refuse(self, reason: Problem) -> None:
        self._refusal = reason
        for ticket in self._queue:
            self._drop(ticket, Problem(*reason.args))

    async def _supervise(self, slot: Slot) -> None:
        pause, culprit = 0, None
        while slot in self._slots:
            try:
                pause, culprit = 0, await self._run_worker(slot, culprit)
            except (WorkerLost, OSError) as error:
                culprit = None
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
        self._acquit(culprit)

    async def _run_worker(self, slot: Slot, culprit: Ticket | None) -> Ticket | None:
        """`culprit` is the task that ended the slot's last worker. Gives that of this one."""
        worker = None
        try:
            try:
                worker = self._new_worker(slot)
                await worker.start()
            finally:
                self._acquit(culprit)
            self._refusal, self.broken = None, False
            self.became_ready.set()
            await self._listen(worker)
        finally:
            if worker is not None:
                if worker in self._idle:
                    self._idle.remove(worker)
                culprit = self._settle(worker, await worker.stop())
            self._dispatch()
        return culprit

    def _acquit(self, culprit: Ticket | None) -> None:
        if culprit is not None:
            self._culprits.remove(culprit)
            self._queue.finish(culprit, self._charge(culprit))

    async def _listen(self, worker: Kind) -> None:
        """Until the worker dies."""
        try:
            while True:
                self._idle.append(worker)
                self._dispatch()
                while (report := await worker.receive()) is None:
                    self._running[worker].started = True
                ticket = self._running.pop(worker)
                seconds = self._charge(ticket)
                if isinstance(report, Paused):
                    ticket.pause(report)
                    # The time before anyone asked for the device is no debt.
                    self._put_back(ticket, TIME_SLICE_SECONDS)
                else:
                    self._queue.finish(ticket, seconds)
                    ticket.deliver(report)
        except WorkerLost:
            _log.warning("%s ended", worker)

    def _settle(self, worker: Kind, cause: str | None) -> Ticket | None:
        """Decides the fate of the tasks that a worker had when it ended. Gives the one to blame."""
        for paused in [ticket for ticket in self._queue if ticket.paused]:
            paused.start_over()
            if paused.future.cancelled():
                self._drop(paused, None)
        ticket = self._running.pop(worker, None)
        if ticket is None:
            return None
        ticket.started |= worker.started_its_task
        if self._refusal is not None:
            self._queue.finish(ticket, 0)
            ticket.close(Problem(*self._refusal.args))
        elif (ticket.started and cause) or ticket.future.done():
            ticket.taint()
            _log.error("the worker of %s died (%s)", ticket.task.caller, cause or "given up")
            detail = f"the worker died on this call ({cause}); it is being replaced"
            ticket.close(WorkerDied(detail, worker.item))
            self._culprits.append(ticket)
            return ticket
        else:
            # The worker was dead before this task reached it, or went with its machine.
            ticket.started = False
            self._put_back(ticket, 0)
        return None
