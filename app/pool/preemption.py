"""Lets a worker pause a long task, do others, and resume it.

A paused task keeps its thread, and another thread takes over the worker's loop. Only one of them
runs at a time, so the caches need no locks.
"""

import itertools
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from app.kernels import bind_thread
from app.memory import Ledger
from app.pool.ipc import ITEM_SIGNAL, TIME_SLICE_SECONDS, Paused
from app.tensors import Array


class Preemption:
    def __init__(
        self,
        device: str,
        signals: Array,
        ledger: Ledger,
        serve: Callable[[], None],
        report: Callable[[Paused], None],
    ) -> None:
        """`serve` is the worker's loop. It must return once it has called `resume`."""
        self._signals, self._ledger, self._serve, self._report = signals, ledger, serve, report
        # Threads start on demand, and are reused.
        self._threads = ThreadPoolExecutor(1 << 16, "serve", partial(bind_thread, device))
        self._numbers = itertools.count()
        self._wakers: dict[Paused, threading.Event] = {}
        # The paused tasks that are in the middle of their work, and so hold memory.
        self._midway = 0
        # Of the running task: when it last got the worker, and how long it ran before that.
        self.resumed_at = self.earlier_seconds = 0.0

    def begin(self) -> None:
        self.resumed_at, self.earlier_seconds = time.perf_counter(), 0

    def pause(self) -> None:
        """Returns at once if the task has not had its time slice yet."""
        if time.perf_counter() - self.resumed_at >= TIME_SLICE_SECONDS:
            self._midway += 1
            self._wait_for_a_turn()
            self._midway -= 1

    def let_others_finish(self, stop: Callable[[], None]) -> None:
        """For a task that needs the memory which paused ones hold."""
        while self._midway:
            self._wait_for_a_turn()
            stop()

    def _wait_for_a_turn(self) -> None:
        seconds = self.earlier_seconds + time.perf_counter() - self.resumed_at
        used, own = self._ledger.used, self._ledger.slot
        item, memory, aside = self._signals[ITEM_SIGNAL], used[own], own + len(used) // 2
        paused, waker = Paused(next(self._numbers)), threading.Event()
        self._wakers[paused] = waker
        used[aside] += memory
        used[own] = 0
        self._report(paused)
        self._threads.submit(self._serve)
        waker.wait()
        used[aside] -= memory
        self._signals[ITEM_SIGNAL], used[own] = item, memory
        self.resumed_at, self.earlier_seconds = time.perf_counter(), seconds

    def resume(self, paused: Paused) -> None:
        self._wakers.pop(paused).set()
