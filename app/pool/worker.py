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

from app.errors import Code, Problem
from app.kernels import Resources, rest, warm_up
from app.kernels.interface import Cancelled, DeviceLost
from app.memory import Memory
from app.ops import OPS
from app.pool import heap
from app.pool.messages import (
    ACKNOWLEDGED,
    DEVICE_LOST,
    LENGTH,
    Assignment,
    BufferRef,
    Report,
    Results,
    framed,
)
from app.pool.performing import ReplySpace, perform
from app.pool.shared import SharedBuffer
from app.schemas.calls import inputs_model
from app.settings import Limits
from app.tensors import Array

_IDLE_SECONDS = 20

_log = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    tasks_fd, reports_fd, signals_fd = map(int, arguments[:3])
    tasks, reports = socket.socket(fileno=tasks_fd), socket.socket(fileno=reports_fd)
    threading.Thread(target=_exit_with_the_server, args=(reports,), daemon=True).start()
    logging.basicConfig(format="%(asctime)s worker %(process)d: %(message)s")
    # If memory runs out, the kernel should end a worker and not the server.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("500")

    heap.keep_freed_memory()
    device = arguments[4]
    warm_up(device)
    for name in OPS:
        inputs_model(name)
    # Or a full collection walks all of Numba's objects in the middle of some call.
    gc.freeze()

    worker = _Worker(Limits(**json.loads(arguments[3])), SharedBuffer(signals_fd).signals())
    with suppress(EOFError, ConnectionError):
        reports.sendall(ACKNOWLEDGED)
        while True:
            assignment, fds = _receive(tasks, device)
            reports.sendall(ACKNOWLEDGED)
            reports.sendall(framed(worker.carry_out(assignment, fds)))


def _exit_with_the_server(reports: socket.socket) -> None:
    """The server never writes to this socket, so a read returns only once the server is gone."""
    with suppress(OSError):
        reports.recv(1)
    os._exit(0)


def _receive(tasks: socket.socket, device: str) -> tuple[Assignment, list[int]]:
    waiting = select.poll()
    waiting.register(tasks, select.POLLIN)
    if not waiting.poll(1000 * _IDLE_SECONDS):
        gc.collect()
        heap.return_freed_memory()
        rest(device)
    prefix, fds, _, _ = socket.recv_fds(tasks, LENGTH.size, 2)
    if len(prefix) < LENGTH.size:
        raise EOFError
    return pickle.loads(tasks.recv(LENGTH.unpack(prefix)[0], socket.MSG_WAITALL)), fds


class _Worker:
    def __init__(self, limits: Limits, signals: Array) -> None:
        self._limits = limits
        self._signals = signals
        # Mappings are kept, as a new one would fault in every page again.
        self._buffers: dict[int, SharedBuffer] = {}

    def _buffer(self, ref: BufferRef) -> SharedBuffer:
        buffer = self._buffers[ref.number]
        buffer.committed = ref.committed
        return buffer

    def carry_out(self, assignment: Assignment, fds: list[int]) -> Report:
        started = time.perf_counter()
        for number in assignment.discarded_buffers:
            self._buffers.pop(number).close()
        for number, fd in zip(assignment.new_buffers, fds, strict=True):
            self._buffers[number] = SharedBuffer(fd)

        resources = Resources(
            Memory(self._limits.max_call_bytes), assignment.threads, self._signals
        )
        reply_buffer = self._buffer(assignment.reply)
        reply = ReplySpace(reply_buffer, resources.memory)
        outcome: Results | Problem | None
        try:
            reply_buffer.map(assignment.reply.size)
            body = self._buffer(assignment.body).view(assignment.body.size)
            outcome = perform(assignment.task, body, reply, resources, self._limits)
        except Cancelled:
            outcome = None
        except DeviceLost as fault:
            _log.error("%s spoiled the GPU's context: %s", assignment.task.caller, fault)
            os._exit(DEVICE_LOST)
        except Problem as problem:
            # A copy, whose traceback holds no tensors.
            outcome = Problem(*problem.args)
        except MemoryError:
            outcome = Problem(
                Code.RESULT_TOO_LARGE, "the machine has too little memory for this call"
            )
        except Exception:
            _log.exception("%s failed", assignment.task.caller)
            outcome = Problem(
                Code.INTERNAL_ERROR, "the call met a fault in gradwire; the server's log has it"
            )
        return Report(outcome, time.perf_counter() - started, reply.size, reply_buffer.committed)
