"""A worker process, from the inside. It does one task at a time."""

import gc
import json
import logging
import os
import pickle
import select
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

from app import logs
from app.errors import Code, Problem
from app.kernels import Resources, rest, warm_up
from app.kernels.interface import Cancelled, DeviceLost
from app.memory import Ledger, Memory
from app.ops import OPS
from app.pool import heap
from app.pool.holdings import Holdings
from app.pool.messages import (
    ACKNOWLEDGED,
    DESCRIPTORS_AT_ONCE,
    DEVICE_LOST,
    LENGTH,
    SIGNALS,
    Assignment,
    Compute,
    Failure,
    Forget,
    Report,
    framed,
)
from app.pool.performing import Performance, Space
from app.pool.shared import IDLE_SECONDS, SharedBuffer
from app.schemas.calls import inputs_model
from app.settings import Limits
from app.tensors import Array

# The share of a call's memory that the groupings of residents may take in each worker.
_MEMO_SHARE = 16

_log = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    tasks_fd, reports_fd, signals_fd, ledger_fd, slot, slots = map(int, arguments[:6])
    limits, device = Limits(**json.loads(arguments[6])), arguments[7]
    tasks, reports = socket.socket(fileno=tasks_fd), socket.socket(fileno=reports_fd)
    threading.Thread(target=_exit_with_the_server, args=(reports,), daemon=True).start()
    logs.set_up_worker()
    # If memory runs out, the kernel should end a worker and not the server.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("500")

    heap.keep_freed_memory()
    warm_up(device)
    for name in OPS:
        inputs_model(name)
    # Or a full collection walks all of Numba's objects in the middle of some call.
    gc.freeze()

    ledger = Ledger(SharedBuffer(ledger_fd).integers(slots), slot, limits.max_work_bytes)
    worker = _Worker(device, limits, SharedBuffer(signals_fd).integers(SIGNALS), ledger)
    with suppress(EOFError, ConnectionError):
        reports.sendall(ACKNOWLEDGED)
        while True:
            message = _receive(tasks, device)
            if isinstance(message, Forget):
                worker.holdings.forget(message.residents)
                continue
            fds = _descriptors(tasks, len(message.new_buffers))
            reports.sendall(ACKNOWLEDGED)
            reports.sendall(framed(worker.carry_out(message, fds)))


def _exit_with_the_server(reports: socket.socket) -> None:
    """The server never writes to this socket, so a read returns only once the server is gone."""
    with suppress(OSError):
        reports.recv(1)
    os._exit(0)


def _receive(tasks: socket.socket, device: str) -> Assignment | Forget:
    waiting = select.poll()
    waiting.register(tasks, select.POLLIN)
    if not waiting.poll(1000 * IDLE_SECONDS):
        gc.collect()
        heap.return_freed_memory()
        rest(device)
    (length,) = LENGTH.unpack(_exactly(tasks, LENGTH.size))
    message: Assignment | Forget = pickle.loads(_exactly(tasks, length))
    return message


def _exactly(tasks: socket.socket, size: int) -> bytes:
    """Even MSG_WAITALL returns early if the process is stopped and continued."""
    data = b""
    while len(data) < size:
        if not (more := tasks.recv(size - len(data), socket.MSG_WAITALL)):
            raise EOFError
        data += more
    return data


def _descriptors(tasks: socket.socket, count: int) -> list[int]:
    fds: list[int] = []
    while len(fds) < count:
        if not (more := socket.recv_fds(tasks, 1, DESCRIPTORS_AT_ONCE)[1]):
            raise EOFError
        fds += more
    return fds


class _Worker:
    def __init__(self, device: str, limits: Limits, signals: Array, ledger: Ledger) -> None:
        self.holdings = Holdings(limits.max_call_bytes // _MEMO_SHARE)
        self._device, self._limits, self._signals, self._ledger = device, limits, signals, ledger
        # Mappings are kept, as a new one would fault in every page again.
        self._buffers: dict[int, SharedBuffer] = {}

    def carry_out(self, assignment: Assignment, fds: list[int]) -> Report:
        started = time.perf_counter()
        for number in assignment.dropped_buffers:
            self._buffers.pop(number).close()
        for number, fd in zip(assignment.new_buffers, fds, strict=True):
            self._buffers[number] = SharedBuffer(fd)
        buffers = {lease: self._buffers[ref.number] for lease, ref in assignment.buffers.items()}
        for lease, ref in assignment.buffers.items():
            buffers[lease].committed = ref.committed

        keeps = assignment.work.keeps.values() if isinstance(assignment.work, Compute) else ()
        spaces = {
            keep.lease: Space(buffers[keep.lease]) for keep in keeps if keep.lease is not None
        }
        spaces[assignment.reply] = Space(buffers[assignment.reply], assignment.reply_start)
        outcome = self._outcome(assignment, buffers, spaces)
        self._ledger.used[self._ledger.slot] = 0
        written = {lease: (space.size, space.buffer.committed) for lease, space in spaces.items()}
        return Report(outcome, time.perf_counter() - started, written)

    def _outcome(
        self, assignment: Assignment, buffers: dict[int, SharedBuffer], spaces: dict[int, Space]
    ) -> object:
        memory = Memory(self._limits.max_call_bytes, self._ledger)
        resources = Resources(memory, assignment.threads, self._signals, self.holdings.memos)
        try:
            inputs = {}
            for lease, ref in assignment.buffers.items():
                if lease in spaces:
                    buffers[lease].map(ref.size)
                else:
                    inputs[lease] = buffers[lease].view(ref.size)
            reply = spaces[assignment.reply]
            return Performance(
                self._device, self.holdings, resources, self._limits, inputs, reply, spaces
            ).of(assignment.work)
        except Cancelled:
            return Failure(None)
        except DeviceLost as fault:
            _log.error("%s spoiled the GPU's context: %s", assignment.caller, fault)
            os._exit(DEVICE_LOST)
        except Problem as problem:
            # A copy, whose traceback holds no tensors.
            return Failure(Problem(*problem.args))
        except MemoryError:
            detail = "the machine has too little memory for this call"
            return Failure(Problem(Code.RESULT_TOO_LARGE, detail))
        except Exception:
            _log.exception("%s failed", assignment.caller)
            detail = "the call met a fault in gradwire; the server's log has it"
            return Failure(Problem(Code.INTERNAL_ERROR, detail))
