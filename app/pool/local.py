"""The worker processes of one device on this machine, and the queue in front of them."""

import asyncio
import logging
import signal
import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from app.errors import Code, Problem
from app.pool.buffers import Lease
from app.pool.messages import DEVICE_LOST, Report, Results, Task
from app.pool.process import WorkerLost, WorkerProcess
from app.settings import Settings

# How long a cancelled task may run on before its worker is killed.
_GRACE_SECONDS = 1
_LONGEST_PAUSE = 30

_log = logging.getLogger(__name__)


class Completed(NamedTuple):
    results: Results
    queue_seconds: float
    compute_seconds: float


@dataclass(eq=False)
class _Ticket:
    """A task on its way. It holds its buffers for as long as a worker may touch them."""

    task: Task
    body: Lease
    reply: Lease
    future: "asyncio.Future[Completed]"
    queued_at: float = field(default_factory=time.perf_counter)
    queue_seconds: float = 0
    worker: WorkerProcess | None = None
    taken_up: bool = False

    def close(self, outcome: Completed | Problem | None) -> None:
        self.worker = None
        self.body.release()
        self.reply.release()
        if self.future.done() or outcome is None:
            return
        if isinstance(outcome, Problem):
            self.future.set_exception(outcome)
        else:
            self.future.set_result(outcome)


class LocalPool:
    def __init__(self, settings: Settings, device: str, workers: int) -> None:
        self._settings = settings
        self._device = device
        self._workers = workers
        self._queue: deque[_Ticket] = deque()
        self._idle: list[WorkerProcess] = []
        self._running: dict[WorkerProcess, _Ticket] = {}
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

    def start(self) -> None:
        self._keepers = [asyncio.create_task(self._keep_a_worker()) for _ in range(self._workers)]

    async def close(self) -> None:
        self._refuse(Problem(Code.DRAINING, "the server stopped before this call was done"))
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)

    def check_room(self) -> None:
        if self._refusal is not None:
            raise Problem(*self._refusal.args)
        if not self._idle and len(self._queue) >= self._settings.limits.max_queue:
            detail = f"all workers are busy and {len(self._queue)} calls wait; try again shortly"
            raise Problem(Code.QUEUE_FULL, detail)

    async def run(self, task: Task, body: Lease, reply: Lease) -> Completed:
        """Cancelling this takes the task off the queue, or stops its worker."""
        self.check_room()
        ticket = _Ticket(
            task, body.hold(), reply.hold(), asyncio.get_running_loop().create_future()
        )
        self._queue.append(ticket)
        self._dispatch()
        try:
            return await ticket.future
        except asyncio.CancelledError:
            self._withdraw(ticket)
            raise

    def _withdraw(self, ticket: _Ticket) -> None:
        if ticket.worker is not None:
            ticket.worker.cancel()
            asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._enforce_cancel, ticket)
        elif ticket in self._queue:
            self._queue.remove(ticket)
            ticket.close(None)

    def _enforce_cancel(self, ticket: _Ticket) -> None:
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
            ticket, worker = self._queue.popleft(), self._idle.pop()
            ticket.worker, ticket.queue_seconds = worker, time.perf_counter() - ticket.queued_at
            self._running[worker] = ticket
            worker.assign(
                ticket.task, max(self._settings.threads // together, 1), ticket.body, ticket.reply
            )

    def _refuse(self, reason: Problem) -> None:
        self._refusal = reason
        while self._queue:
            self._queue.popleft().close(Problem(*reason.args))

    async def _keep_a_worker(self) -> None:
        pause = 0
        while True:
            try:
                await self._see_a_worker_through()
                pause = 0
            except (WorkerLost, OSError) as error:
                pause = min(2 * pause or 1, _LONGEST_PAUSE)
                _log.error(
                    "a %s worker failed to start (%r); trying again in %d s",
                    self._device,
                    error,
                    pause,
                )
                # One failure may be chance, so calls go on waiting.
                if not self.live and pause > 1:
                    self.broken = True
                    self._refuse(
                        Problem(
                            Code.STARTING,
                            f"no {self._device} worker can start; the server's log says why",
                        )
                    )
                await asyncio.sleep(pause)
            self.restarts += 1

    async def _see_a_worker_through(self) -> None:
        worker = WorkerProcess()
        try:
            await worker.start(self._settings.limits, self._device)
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
                _deliver(self._running.pop(worker), report)
        except WorkerLost:
            _log.warning("worker %s ended; starting another", worker.pid)

    def _settle(self, worker: WorkerProcess, status: int | None) -> None:
        """Decide the fate of the task that a worker had when it ended."""
        ticket = self._running.pop(worker, None)
        if ticket is None:
            return
        if self._refusal is not None:
            ticket.close(Problem(*self._refusal.args))
        elif ticket.taken_up or ticket.future.done():
            ticket.reply.buffer.spoiled = True
            how = _cause_of_death(status)
            _log.error("the worker of %s died (%s)", ticket.task.caller, how)
            detail = f"the worker died on this call ({how}); it is being replaced"
            ticket.close(Problem(Code.WORKER_DIED, detail))
        else:
            # The worker was dead before this task reached it.
            ticket.worker = None
            self._queue.appendleft(ticket)
            self._dispatch()


def _cause_of_death(status: int | None) -> str | None:
    if status == DEVICE_LOST:
        return "a fault on the GPU"
    return signal.strsignal(-status) if status and status < 0 else f"exit status {status}"


def _deliver(ticket: _Ticket, report: Report) -> None:
    ticket.reply.buffer.committed = report.reply_committed
    try:
        ticket.reply.resize(report.reply_size)
    except Problem as no_room:
        # The data decided on a larger reply than the calls in flight leave room for.
        ticket.reply.buffer.spoiled = True
        ticket.close(no_room)
        return
    if isinstance(report.outcome, Results):
        ticket.close(Completed(report.outcome, ticket.queue_seconds, report.seconds))
    else:
        ticket.close(report.outcome)
