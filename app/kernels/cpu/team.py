"""Runs a kernel or a function on the threads that one call was granted."""

import itertools
import threading
from array import array
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np

from app.cache import WeighedCache
from app.kernels.cpu.lang import FLAG, Kernel
from app.kernels.cpu.lang.work import new_work
from app.kernels.interface import Prepared, Resources, Signal
from app.kernels.llvm import jit
from app.memory import host_address
from app.tensors import INT64, Array, DType, Shape

# Elements in one chunk of work: enough to hide a claim, few enough to balance and to cancel.
CHUNK = 1 << 16
# A result this large would only push its inputs out of the cache.
_STREAMING_BYTES = 1 << 22

# Threads that start on demand. An executor takes longer to hand them work than a small kernel runs.
_HELPERS: list[threading.Thread] = []
_FOR_HELPERS: SimpleQueue[Callable[[], None]] = SimpleQueue()
# The generated kernels that stay loaded. The others are read from the disk again.
_GENERATED: WeighedCache[jit.Compiled] = WeighedCache(2000)
_NEVER_CANCELLED = np.zeros(1, np.int64)


def rows_in_chunk(row_elements: int) -> int:
    return max(CHUNK // max(row_elements, 1), 1)


def worth_streaming(result: Array) -> bool:
    return result.nbytes >= _STREAMING_BYTES


def in_one_chunk(kernel: Any, source_of: Callable[[Any], str], words: Sequence[Any]) -> Prepared:
    return Prepared(kernel, source_of, (0, 1, host_address(_NEVER_CANCELLED), *words))


class Team:
    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self.memory = resources.memory
        self.memos = resources.memos
        self.threads = resources.threads
        # What one kernel of the call leaves for the next.
        self.derived: dict[Hashable, Any] = {}
        self._cancel_flag = host_address(resources.signals[Signal.CANCEL :])

    def empty(self, shape: Shape, dtype: DType = INT64) -> Array:
        return self.memory.empty(shape, dtype)

    def launch(self, kernel: Kernel, chunks: int, *args: Any) -> bool:
        """Run all chunks, and tell whether the kernel raised its flag."""
        work = new_work(chunks, self._cancel_flag)
        args = (work, *args)
        dtype = kernel.dtype_of(args)
        if dtype not in kernel.compiled:
            with self._resources.compiling():
                kernel.compile(dtype)
        self._run([kernel.bind(dtype, args, self.memory) for _ in range(min(self.threads, chunks))])
        return bool(work[FLAG])

    def launch_generated(
        self, kernel: Any, source_of: Callable[[Any], str], chunks: int, words: Sequence[int]
    ) -> None:
        """`kernel` is a description with a `key`, and `words` are the arguments of its code."""
        compiled = self.compiled(kernel, source_of)
        launch = array("q", (0, chunks, self._cancel_flag, *words))
        if chunks == 1:
            compiled.call(launch.buffer_info()[0])
            self._resources.stop_if_cancelled()
            return
        self._run([partial(compiled.call, launch.buffer_info()[0])] * min(self.threads, chunks))

    def compiled(self, kernel: Any, source_of: Callable[[Any], str]) -> jit.Compiled:
        compiled = _GENERATED.get(kernel.key)
        if compiled is None:
            with self._resources.compiling():
                compiled = jit.compiled(source_of(kernel))
            _GENERATED.put(kernel.key, compiled, weight=1)
            self._resources.stop_if_cancelled()
        return compiled

    def each(self, function: Callable[[int], object], chunks: int) -> None:
        """Call `function` with each chunk's number. It should spend its time without the GIL."""
        counter = itertools.count()

        def claim_and_run() -> None:
            with np.errstate(all="ignore"):
                while (chunk := next(counter)) < chunks:
                    self._resources.stop_if_cancelled()
                    function(chunk)

        self._run([claim_and_run] * min(self.threads, chunks))

    def _run(self, calls: list[Callable[[], None]]) -> None:
        """Any one call does all the chunks that the others leave."""
        if len(calls) > 1:
            _side_by_side(calls)
        elif calls:
            calls[0]()
        self._resources.stop_if_cancelled()


def _help() -> None:
    while True:
        _FOR_HELPERS.get()()


def _start_helpers(wanted: int) -> int:
    """Gives how many of them there are. If no more can start, those that run do the work."""
    while len(_HELPERS) < wanted:
        helper = threading.Thread(target=_help, name="kernel", daemon=True)
        try:
            helper.start()
        except RuntimeError:
            return len(_HELPERS)
        _HELPERS.append(helper)
    return wanted


def _side_by_side(calls: list[Callable[[], None]]) -> None:
    busy, faults = [threading.Lock() for _ in calls[1:]], []

    def help_out(number: int) -> None:
        with busy[number - 1]:
            try:
                for call in calls[number : number + 1]:
                    call()
            except BaseException as fault:
                faults.append(fault)

    try:
        for number in range(1, 1 + _start_helpers(len(calls) - 1)):
            _FOR_HELPERS.put(partial(help_out, number))
        calls[0]()
    finally:
        # No helper may outlive the arrays that it writes, and one that wakes late finds no work.
        calls.clear()
        for lock in busy:
            lock.acquire()
            lock.release()
    if faults:
        raise faults[0]
