"""A worker process, from the inside. It does one task at a time."""

import gc
import json
import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from app import logs, selftest
from app.errors import Code, Problem, shortage
from app.kernels import Resources, gpu_number, rest, warm_up
from app.kernels.interface import Cancelled, DeviceLost
from app.memory import Ledger, Memory
from app.pool import heap
from app.pool.inbox import Inbox
from app.pool.ipc import (
    ACKNOWLEDGED,
    DEVICE_LOST,
    SIGNALS,
    TAKEN_SIGNAL,
    Assignment,
    Compute,
    Evict,
    Failure,
    Paused,
    Report,
    framed,
)
from app.pool.preemption import Preemption
from app.pool.runner import Arena, TaskRunner
from app.pool.shared_memory import IDLE_SECONDS, SharedBuffer
from app.pool.worker_cache import WorkerCache
from app.settings import Limits
from app.tensors import Array

# The share of a call's memory that the groupings of residents may take in each worker.
MEMO_SHARE = 16

_log = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    tasks_fd, reports_fd, signals_fd, ledger_fd, slot, slots = map(int, arguments[:6])
    limits, device = Limits(**json.loads(arguments[6])), arguments[7]
    inbox, reports = Inbox(socket.socket(fileno=tasks_fd)), socket.socket(fileno=reports_fd)
    threading.Thread(target=_exit_with_the_server, args=(reports,), daemon=True).start()
    prepare(device)

    ledger = Ledger(SharedBuffer(ledger_fd).integers(2 * slots), slot, limits.max_work_bytes)
    signals = SharedBuffer(signals_fd).integers(SIGNALS)
    with suppress(ConnectionError):
        reports.sendall(ACKNOWLEDGED)
    _Worker(device, limits, signals, ledger, inbox, reports).serve()
    # Another thread has the loop now, and will end the process.
    threading.Event().wait()


def _exit_with_the_server(reports: socket.socket) -> None:
    """The server never writes to this socket, so a read returns only once the server is gone."""
    with suppress(OSError):
        reports.recv(1)
    os._exit(0)


def prepare(device: str) -> None:
    logs.set_up_worker()
    # If memory runs out, the kernel should end a worker and not the server.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("500")

    heap.keep_freed_memory()
    warm_up(device)
    if gpu_number(device) is not None:
        selftest.check_briefly(device)
    # Or a full collection walks all of Numba's objects in the middle of some call.
    gc.freeze()
    heap.leave_a_gap()


def give_back_memory(device: str) -> None:
    gc.collect()
    heap.return_freed_memory()
    rest(device)


def outcome_of(run_task: Callable[[], object], caller: str) -> object:
    """What it gives, or else a `Failure`."""
    try:
        return run_task()
    except Cancelled:
        return Failure(None)
    except DeviceLost as fault:
        _log.error("%s spoiled the GPU's context: %s", caller, fault)
        os._exit(DEVICE_LOST)
    except Problem as problem:
        # A copy, whose traceback holds no tensors.
        return Failure(Problem(*problem.args))
    except Exception as error:
        if lacking := shortage(error):
            detail = f"this call alone makes a worker run out of {lacking}"
            return Failure(Problem(Code.RESULT_TOO_LARGE, detail))
        _log.exception("%s failed", caller)
        detail = "the call met a fault in gradwire; the server's log has it"
        return Failure(Problem(Code.INTERNAL_ERROR, detail))


class _Worker:
    def __init__(
        self,
        device: str,
        limits: Limits,
        signals: Array,
        ledger: Ledger,
        inbox: Inbox,
        reports: socket.socket,
    ) -> None:
        self._inbox, self._reports = inbox, reports
        self.cache = WorkerCache(limits.max_call_bytes // MEMO_SHARE)
        self._device, self._limits, self._signals, self._ledger = device, limits, signals, ledger
        self._preemption = Preemption(device, signals, ledger, self.serve, self._report)

    def serve(self) -> None:
        """Returns when a paused task is resumed, whose thread then goes on serving."""
        try:
            while not isinstance(message := self._next_message(), Paused):
                if isinstance(message, Evict):
                    self.cache.evict(message.residents)
                    continue
                buffers = self._inbox.buffers_of(message)
                self._signals[TAKEN_SIGNAL] = True
                self._report(self._run(message, buffers))
            self._preemption.resume(message)
        except (EOFError, ConnectionError):
            os._exit(0)
        except BaseException:
            # On any thread but the main one, the process would live on and serve nothing.
            _log.exception("the worker failed")
            os._exit(1)

    def _next_message(self) -> Assignment | Evict | Paused:
        if not self._inbox.poll(IDLE_SECONDS):
            give_back_memory(self._device)
        return self._inbox.receive()

    def _report(self, report: Report | Paused) -> None:
        self._reports.sendall(framed(report))

    def _run(self, assignment: Assignment, buffers: dict[int, SharedBuffer]) -> Report:
        self._preemption.begin()
        starts = {assignment.reply: assignment.reply_start}
        if isinstance(work := assignment.work, Compute) and work.keep.lease is not None:
            starts[work.keep.lease] = 0
        spaces: dict[int, Arena] = {}

        def attempt() -> object:
            spaces.update({lease: Arena(buffers[lease], at) for lease, at in starts.items()})
            return self._run_task(assignment, buffers, spaces)

        outcome = outcome_of(lambda: self._making_room(attempt), assignment.caller)
        self._ledger.used[self._ledger.slot] = 0
        written = {lease: (space.size, space.buffer.committed) for lease, space in spaces.items()}
        earlier = self._preemption.earlier_seconds
        seconds = earlier + time.perf_counter() - self._preemption.resumed_at
        return Report(outcome, seconds, written, earlier)

    def _making_room(self, attempt: Callable[[], object]) -> object:
        """What is cached from earlier calls must not be the reason that this one fails."""
        try:
            return attempt()
        except (OSError, MemoryError) as error:
            if not shortage(error):
                raise
        self._inbox.unmap()
        self.cache.unmap()
        give_back_memory(self._device)
        return attempt()

    def _run_task(
        self, assignment: Assignment, buffers: dict[int, SharedBuffer], spaces: dict[int, Arena]
    ) -> object:
        memory = Memory(self._limits.max_call_bytes, self._ledger)
        resources = Resources(
            memory, assignment.threads, self._signals, self.cache.memos, self._preemption.pause
        )
        inputs = {}
        for lease, (_, size, _) in assignment.buffers.items():
            if lease == assignment.reply:
                buffers[lease].map(size)
            else:
                # That for kept results too: growing it for each of thousands would be slow.
                inputs[lease] = buffers[lease].view(size)
        reply = spaces[assignment.reply]
        return TaskRunner(
            self._device,
            self.cache,
            resources,
            self._limits,
            inputs,
            reply,
            spaces,
            self._preemption,
        ).run(assignment.work)
