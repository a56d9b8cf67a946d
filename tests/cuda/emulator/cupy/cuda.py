"""Memory, streams and events of the emulated GPU.

Streams are lazy: nothing runs until something waits for it, but for kernels while `state.eager`.
In one of the two ways, a missing wait reads junk.
"""

import ctypes
import itertools
import mmap
import os
import tempfile
import time
import weakref
from collections import deque
from pathlib import Path
from types import SimpleNamespace

import numpy as np

CAPACITY = int(os.environ.get("EMULATED_GPU_BYTES", 8 << 30))
# While this file exists, the next wait spoils the context for good.
_FAULT_FILE = os.environ.get("EMULATED_GPU_FAULT_FILE")
# While this one exists, a process that starts gets no further.
_HOLD_FILE = os.environ.get("EMULATED_GPU_HOLD_FILE")
while _HOLD_FILE and Path(_HOLD_FILE).exists():
    time.sleep(0.02)
_ALIGNMENT, _JUNK, _MOST_JUNK = 16, 0x7B, 1 << 26
_LIBC = ctypes.CDLL(None)
_turns = itertools.count()

state = SimpleNamespace(fault=None, eager=False, used=0, log=deque(maxlen=1000))


def fail(reason):
    state.fault = state.fault or reason
    raise RuntimeError(state.fault)


class _Allocation:
    """Junk that ends within 16 bytes of an inaccessible page. Those few bytes must stay junk."""

    def __init__(self, size):
        if state.used + size > CAPACITY:
            raise MemoryError(f"Out of memory allocating {size} bytes")
        padded = -(-size // _ALIGNMENT) * _ALIGNMENT
        room = -(-padded // mmap.PAGESIZE) * mmap.PAGESIZE + mmap.PAGESIZE
        pages = np.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8)
        pages[-min(_MOST_JUNK, len(pages)) :] = _JUNK
        for fence in (0, room):
            address = ctypes.c_void_p(pages.ctypes.data + fence)
            assert _LIBC.mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
        self.ptr = pages.ctypes.data + room - padded
        state.used += size
        weakref.finalize(self, _free, size, pages[room - padded + size : room]).atexit = False


def _free(size, slack):
    """As in CuPy's pool, the memory stays good for all that the default stream already holds."""

    def check_slack():
        if (slack != _JUNK).any():
            fail("a write past the end of an array")

    state.used -= size
    Stream.null.enqueue(check_slack)


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)


def alloc(size):
    return MemoryPointer(_Allocation(size), 0)


class _Pinned(bytearray):
    @property
    def ptr(self):
        return np.frombuffer(self, np.uint8).ctypes.data


def alloc_pinned_memory(size):
    return _Pinned(size)


class Stream:
    by_handle = {}  # noqa: RUF012

    def __init__(self, non_blocking=False):
        self.ptr = len(self.by_handle)
        self.by_handle[self.ptr] = self
        self._waiting, self.issued, self._done = deque(), 0, 0

    def enqueue(self, work):
        self._waiting.append(work)
        self.issued += 1

    def run_until(self, position):
        if _FAULT_FILE and Path(_FAULT_FILE).exists():
            Path(_FAULT_FILE).unlink()
            fail("cudaErrorIllegalAddress: an illegal memory access was encountered")
        if state.fault:
            fail(state.fault)
        while self._done < position:
            self._done += 1
            self._waiting.popleft()()

    def wait_event(self, event):
        stream, position = event.point
        self.enqueue(lambda: stream.run_until(position))


Stream.null = Stream()


class Event:
    def __init__(self, disable_timing=False):
        self.point = (Stream.null, 0)

    def record(self, stream=None):
        stream = stream or Stream.null
        stream.enqueue(lambda: setattr(self, "time", time.perf_counter()))
        self.point = (stream, stream.issued)

    def synchronize(self):
        self.point[0].run_until(self.point[1])


def get_elapsed_time(start_event, end_event):
    return 1000 * (end_event.time - start_event.time)


class Device:
    compute_capability = "90"

    def __init__(self, device=None):
        self.id = device

    def use(self):
        state.device = self.id

    def synchronize(self):
        for stream in Stream.by_handle.values():
            stream.run_until(stream.issued)


class Module:
    def load(self, cubin):
        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            file.write(cubin)
            file.flush()
            self._library = ctypes.CDLL(file.name)

    def get_function(self, name):
        entry = self._library[f"launch_{name}"]

        def launch(grid, block, args):
            assert all(type(arg) is np.int64 for arg in args)
            words = (ctypes.c_longlong * len(args))(*args)

            def run():
                state.log.append(name)
                if status := entry(*grid, *block, words, len(args), next(_turns)):
                    fail(f"{name}: {('a bad launch', 'threads diverged')[status - 1]}")

            Stream.null.enqueue(run)
            if state.eager:
                Stream.null.run_until(Stream.null.issued)

        return launch


def _memcpy(dst, src, size, kind, stream):
    def copy():
        state.log.append({1: "upload", 2: "download", 3: "copy"}[kind] + f" {size}")
        ctypes.memmove(dst, src, size)

    Stream.by_handle[stream].enqueue(copy)


def _memset(ptr, value, size, stream):
    Stream.by_handle[stream].enqueue(lambda: ctypes.memset(ptr, value, size))


runtime = SimpleNamespace(
    memcpyHostToDevice=1,
    memcpyDeviceToHost=2,
    memcpyDeviceToDevice=3,
    memcpyAsync=_memcpy,
    memsetAsync=_memset,
)
