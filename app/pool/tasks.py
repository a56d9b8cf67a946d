"""What a pool is asked to do, and that task on its way."""

import asyncio
import time
from collections.abc import Collection
from typing import Any, NamedTuple

from app.errors import Code, Problem
from app.pool.buffers import Lease
from app.pool.handle import WorkerHandle
from app.pool.ipc import INDEX_KINDS, Caller, Failure, Paused, Report, Work
from app.pool.placement import Resident, TensorHandle, hold_all, release_all


class Task(NamedTuple):
    caller: Caller
    work: Work
    reply: Lease
    # All that `work` refers to.
    reads: Collection[TensorHandle] = ()
    # The buffer for the results that are kept, or else their residents.
    keeps: Lease | Collection[Resident] = ()
    # The bytes of `reply` that earlier tasks have filled.
    reply_start: int = 0
    # The job that it belongs to, which has a share of its owner's time. All plain calls have one.
    job: str = ""


class Completed(NamedTuple):
    # As the kind of work says.
    outcome: Any
    queue_seconds: float
    compute_seconds: float
    worker: WorkerHandle


class WorkerDied(Problem):
    """`item` is the place, among the task's items, of the one that was being computed, if known."""

    def __init__(self, detail: str, item: int | None) -> None:
        super().__init__(Code.WORKER_DIED, detail)
        self.item = item


class Ticket:
    """It holds the task's tensors for as long as a worker may touch them."""

    def __init__(self, task: Task) -> None:
        self.task, self.owner = task, task.caller.owner
        self.future: asyncio.Future[Completed] = asyncio.get_running_loop().create_future()
        self.worker: WorkerHandle | None = None
        self.started = self.closed = False
        self.paused: Paused | None = None
        # Ends its worker, if that does not heed a cancel.
        self.grace: asyncio.TimerHandle | None = None
        self.queued_at = self.handed_at = time.perf_counter()
        keeps = task.keeps
        self._written = [task.reply, keeps] if isinstance(keeps, Lease) else [task.reply]
        self._leases = {*self._written, *filter(None, [each.lease for each in task.reads])}
        self._residents = [each for each in task.reads if isinstance(each, Resident)]
        self._residents += () if isinstance(keeps, Lease) else keeps
        for lease in self._leases:
            lease.hold()
        hold_all(self._residents)

    def hand_to(self, worker: WorkerHandle, threads: int) -> None:
        if self.paused is not None:
            worker.resume(self.paused)
            self.worker, self.handed_at, self.paused = worker, time.perf_counter(), None
            return
        task, holds_copies = self.task, worker.holds_copies
        for each in self._residents:
            cached = each.lease is None or holds_copies or each.spec.dtype.kind in INDEX_KINDS
            if cached and worker not in each.seen_by:
                each.seen_by += (worker,)
        buffers = {lease: lease.buffer for lease in self._leases}
        self.worker, self.handed_at = worker, time.perf_counter()
        worker.assign(task.caller, task.work, threads, buffers, task.reply, task.reply_start)

    def pause(self, paused: Paused) -> None:
        self.paused, self.started = paused, True
        self._stop_grace()

    def start_over(self) -> None:
        """Its worker ended while it was paused."""
        self.paused, self.started = None, False
        self.taint()

    def _stop_grace(self) -> None:
        if self.grace is not None:
            self.grace.cancel()

    def taint(self) -> None:
        """Its buffers may have grown past what was counted for them."""
        for lease in self._written:
            lease.buffer.tainted = True

    def deliver(self, report: Report) -> None:
        assert self.worker is not None
        for lease in self._written:
            lease.buffer.committed = report.written[lease.number][1]
        if isinstance(report.outcome, Failure):
            self.close(report.outcome.problem)
            return
        try:
            for lease in self._written:
                lease.resize(report.written[lease.number][0])
        except Problem as no_room:
            # The data decided on larger results than the calls in flight leave room for.
            self.taint()
            self.close(no_room)
            return
        queued = self.handed_at - self.queued_at - report.seconds_before_a_pause
        self.close(Completed(report.outcome, queued, report.seconds, self.worker))

    def close(self, outcome: Completed | Problem | None) -> None:
        self.worker, self.closed = None, True
        self._stop_grace()
        release_all(self._residents)
        for lease in self._leases:
            lease.release()
        if self.future.done() or outcome is None:
            return
        if isinstance(outcome, Problem):
            self.future.set_exception(outcome)
        else:
            self.future.set_result(outcome)
