"""Stands in for a worker process on the server's machine, and has an actor do the work."""

import itertools
import logging
import pickle
import socket
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import ray
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import app
from app.errors import Code, Problem
from app.kernels.interface import Signal
from app.pool.cluster.actor import Actor
from app.pool.cluster.ipc import Died, Open, RemoteTask
from app.pool.cluster.packing import Store, Stored, TaskPacker
from app.pool.inbox import Inbox
from app.pool.ipc import (
    ACKNOWLEDGED,
    SIGNALS,
    TAKEN_SIGNAL,
    Assignment,
    Compute,
    Evict,
    Failure,
    Report,
    framed,
)
from app.pool.shared_memory import IDLE_SECONDS, SharedBuffer
from app.settings import Limits

_BUSY_POLL_SECONDS = 0.05
_IDLE_POLL_SECONDS = 0.5
_STORE_FULL = (exceptions.ObjectStoreFullError, exceptions.OutOfDiskError)

_log = logging.getLogger(__name__)

_RemoteActor = ray.remote(concurrency_groups={"control": 2})(Actor)
_probe = ray.remote(num_cpus=0, max_retries=0)(lambda: None)


class ActorProxy:
    def __init__(self, request: Open, fds: Sequence[int], store: Store, limits: Limits) -> None:
        tasks, reports, signals = fds
        self._inbox = Inbox(socket.socket(fileno=tasks))
        self._reports = socket.socket(fileno=reports)
        self._signal_page = SharedBuffer(signals)
        self._signals = self._signal_page.integers(SIGNALS)
        self._request, self._store, self._limits = request, store, limits
        self._on_its_node = NodeAffinitySchedulingStrategy(request.node, soft=False)
        self._actor: Any = None
        self._numbers = itertools.count()

    def serve(self) -> None:
        """Until the actor dies, or the front process closes the line."""
        try:
            self._start()
            self._pass_tasks_on()
        except (EOFError, ConnectionError):
            pass
        except exceptions.RayError as error:
            _log.warning("an actor on node %s failed: %s", self._request.node[:8], error)
        finally:
            self._inbox.close()
            self._reports.close()
            self._signal_page.close()
            if self._actor is not None:
                ray.kill(self._actor)

    def _start(self) -> None:
        gpu = self._request.gpu
        # Ray shows an actor only its own GPU.
        self._actor = _RemoteActor.options(
            num_cpus=0, num_gpus=int(gpu), scheduling_strategy=self._on_its_node
        ).remote("cuda:0" if gpu else "cpu", self._limits, app.__version__)
        self._result_of(self._actor.rest.remote())
        self._death = self._actor.live.remote().future()
        self._reports.sendall(ACKNOWLEDGED)

    def _pass_tasks_on(self) -> None:
        idle_polls = 0
        while not self._death.done():
            if not self._inbox.poll(_IDLE_POLL_SECONDS):
                idle_polls += 1
                if idle_polls == IDLE_SECONDS // _IDLE_POLL_SECONDS:
                    self._actor.rest.remote()
                continue
            idle_polls, message = 0, self._inbox.receive()
            if isinstance(message, Evict):
                self._actor.evict.remote(message.residents)
            elif not self._death.done():
                # An actor never pauses a task.
                assert isinstance(message, Assignment)
                buffers = self._inbox.buffers_of(message)
                self._signals[TAKEN_SIGNAL] = True
                self._reports.sendall(framed(self._report_on(message, buffers)))

    def _report_on(self, task: Assignment, buffers: Mapping[int, SharedBuffer]) -> Report | Died:
        started, end = time.perf_counter(), task.reply_start
        try:
            outcome, end = self._run_remotely(task, buffers)
        except Problem as problem:
            outcome = Failure(Problem(*problem.args))
        except _STORE_FULL:
            detail = "the cluster's object store is full; try again shortly"
            outcome = Failure(Problem(Code.MEMORY_FULL, detail))
        except (exceptions.RayActorError, exceptions.OutOfMemoryError) as error:
            # If the node went too, this raises, and the task is not to blame.
            self._result_of(_probe.options(scheduling_strategy=self._on_its_node).remote())
            _log.warning("Ray says of the actor that had %s: %s", task.caller, error)
            short = isinstance(error, exceptions.OutOfMemoryError)
            return Died("its node ran out of memory" if short else "its process ended")
        except Exception as error:
            # Ending the line says that the task is not to blame, so it would be tried without end.
            ends_the_line = isinstance(error, EOFError | exceptions.RayError)
            if ends_the_line and not isinstance(error, exceptions.RayTaskError):
                raise
            _log.exception("%s failed", task.caller)
            detail = "the call met a fault in gradwire; the server's log has it"
            outcome = Failure(Problem(Code.INTERNAL_ERROR, detail))
        written = {task.reply: (end, buffers[task.reply].committed)}
        return Report(outcome, time.perf_counter() - started, written)

    def _run_remotely(
        self, task: Assignment, buffers: Mapping[int, SharedBuffer]
    ) -> tuple[object, int]:
        """Gives the outcome, and where the reply now ends."""
        leases = {
            n: buffers[n].view(size) for n, (_, size, _) in task.buffers.items() if n != task.reply
        }
        packer = TaskPacker(leases, self._store, self._request.gpu)
        work, number = packer.pack(task.work), next(self._numbers)
        remote_task = RemoteTask(
            number, task.caller, work, task.threads, task.reply_start, packer.bodies, packer.names
        )
        keeps = work.keep.residents if isinstance(work, Compute) and not self._request.gpu else {}
        # Each kept tensor is an object of its own, which stays on the node.
        run_task = self._actor.run_task
        run_task = run_task.options(num_returns=1 + len(keeps)) if keeps else run_task
        returned = run_task.remote(
            pickle.dumps(remote_task, pickle.HIGHEST_PROTOCOL), packer.pieces
        )
        answered, *kept = returned if keeps else [returned]
        pickled, data = self._result_of(answered, number)
        outcome, faults = pickle.loads(pickled)
        for fault in faults:
            _log.error("on node %s: %s", self._request.node[:8], fault)
        self._store.computed.update(zip(keeps.values(), kept, strict=True))
        end = task.reply_start + len(data)
        np.frombuffer(buffers[task.reply].view(end), np.uint8)[task.reply_start :] = data
        return outcome, end

    def _result_of(self, promised: Stored, remote_task: int | None = None) -> Any:
        """Meanwhile it passes a cancel on, and the answer to it back."""
        asked = None
        while not ray.wait([promised], timeout=_BUSY_POLL_SECONDS)[0]:
            # The front process sends nothing to a busy worker, so this is the line closing.
            if self._inbox.poll(0):
                raise EOFError
            if remote_task is not None and self._signals[Signal.CANCEL]:
                if asked is not None and asked.done() and not asked.exception():
                    self._signals[Signal.COMPILING] = asked.result()
                if asked is None or asked.done():
                    asked = self._actor.cancel.remote(remote_task).future()
        self._signals[Signal.COMPILING] = False
        return ray.get(promised)
