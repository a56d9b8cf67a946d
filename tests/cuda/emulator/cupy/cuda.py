"""Memory, streams and events of the emulated GPU.

Streams are lazy: nothing runs until something waits for it, but for kernels while `state.eager`.
In one of the two ways, a missing wait reads junk.
"""

import ctypes
import itertools
import mmap
import os
import subprocess
import tempfile
import threading
import time
import weakref
from collections import deque
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np

_CAPACITY = int(os.environ.get("EMULATED_GPU_BYTES", 8 << 30))
# While this file exists, the next wait spoils the context for good.
_FAULT_FILE = os.environ.get("EMULATED_GPU_FAULT_FILE")
# While this one exists, a process that starts gets no further.
_HOLD_FILE = os.environ.get("EMULATED_GPU_HOLD_FILE")
while _HOLD_FILE and Path(_HOLD_FILE).exists():
    time.sleep(0.02)
_ALIGNMENT, _JUNK, _MOST_JUNK = 16, 0x7B, 1 << 26
_LIBC = ctypes.CDLL(None)
_POOL_UNIT, _MOST_SPARE_SIZES, _MOST_SPARE_BYTES = 512, 100, 1 << 22
_MOST_PARAMETER_BYTES = 32764
_turns, _block_numbers = itertools.count(), itertools.count()

# `waits` counts the times that the host has waited for the GPU.
state = SimpleNamespace(
    fault=None, eager=False, used=0, capacity=_CAPACITY, allocator=None, waits=0, device=0,
    log=deque(maxlen=10_000),
)  # fmt: skip


# As in CUDA, each thread has its own current device, which is 0 at first.
_thread = threading.local()


def check_thread():
    assert getattr(_thread, "device", 0) == state.device, "this thread is on another GPU"


def check_no_capture():
    """Allocations and waits would not be part of a graph, so it would silently lack them."""
    assert all(stream.captured is None for stream in Stream.by_handle.values()), "during a capture"


def fail(reason):
    state.fault = state.fault or reason
    raise RuntimeError(state.fault)


def _fenced(size):
    """Junk that ends within 16 bytes of an inaccessible page. Those few bytes must stay junk."""
    padded = -(-size // _ALIGNMENT) * _ALIGNMENT
    room = -(-padded // mmap.PAGESIZE) * mmap.PAGESIZE + mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8)
    pages[-min(_MOST_JUNK, len(pages)) :] = _JUNK
    for fence in (0, room):
        address = ctypes.c_void_p(pages.ctypes.data + fence)
        assert _LIBC.mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return pages[room - padded : room]


class _Allocation:
    def __init__(self, pages):
        self.ptr = pages.ctypes.data


class MemoryPool:
    """As CuPy's: it cuts an array from the smallest free piece, and frees only whole blocks.

    That decides when the GPU is full. The bytes lie elsewhere, each array between fences.
    """

    def __init__(self):
        # For each block's size and number, its pieces in use, as ranges.
        self._blocks = {}
        # Freed memory by its size, since a pool hands out the same addresses again.
        self._spare = {}

    def _gaps(self):
        for block, pieces in self._blocks.items():
            ends = [0, *(n for piece in sorted(pieces) for n in piece), block[0]]
            yield from ((b - a, a, block) for a, b in zip(ends[::2], ends[1::2], strict=True))

    def malloc(self, size):
        check_thread(), check_no_capture()
        if size == 0:
            return MemoryPointer(SimpleNamespace(ptr=0), 0)
        rounded = size + -size % _POOL_UNIT
        if not (fit := min((gap for gap in self._gaps() if gap[0] >= rounded), default=None)):
            if state.used + rounded > state.capacity:
                self.free_all_blocks()
            if state.used + rounded > state.capacity:
                raise MemoryError(f"Out of memory allocating {size} bytes")
            state.used += rounded
            fit = rounded, 0, (rounded, next(_block_numbers))
            self._blocks[fit[2]] = set()
        pieces, piece = self._blocks[fit[2]], (fit[1], fit[1] + rounded)
        pieces.add(piece)
        pages = self._spare[size].pop() if self._spare.get(size) else _fenced(size)
        allocation = _Allocation(pages)
        weakref.finalize(allocation, self._free, pieces, piece, size, pages).atexit = False
        return MemoryPointer(allocation, 0)

    def _free(self, pieces, piece, size, pages):
        """The memory stays good for all that the default stream already holds."""

        def check_and_spoil():
            if (pages[size:] != _JUNK).any():
                fail("a write past the end of an array")
            pages[-_MOST_JUNK:] = _JUNK

        pieces.remove(piece)
        Stream.null.enqueue(check_and_spoil)
        if len(self._spare) > _MOST_SPARE_SIZES:
            self._spare.clear()
        if size < _MOST_SPARE_BYTES:
            self._spare.setdefault(size, []).append(pages)

    def free_all_blocks(self):
        state.log.append("free_all_blocks")
        for block in [block for block, pieces in self._blocks.items() if not pieces]:
            state.used -= block[0]
            del self._blocks[block]


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)


def alloc(size):
    return (state.allocator or state.default_pool.malloc)(size)


@contextmanager
def using_allocator(allocator=None):
    previous, state.allocator = state.allocator, allocator
    try:
        yield
    finally:
        state.allocator = previous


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
        self.captured = None

    def begin_capture(self):
        if self is Stream.null:
            raise RuntimeError("cannot capture on the default (legacy) stream")
        self.captured = []

    def end_capture(self):
        works, self.captured = self.captured, None
        return Graph(works)

    def enqueue(self, work):
        if self.captured is not None:
            self.captured.append(work)
            return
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

    def launches_ahead(self):
        return sum(hasattr(work, "is_a_kernel") for work in self._waiting)

    def wait_event(self, event):
        check_no_capture()
        stream, position = event.point
        self.enqueue(lambda: stream.run_until(position))


Stream.null = Stream()


class Graph:
    """It holds the arguments, and so the addresses, that its launches had when captured."""

    def __init__(self, works):
        self._works = works

    def launch(self, stream=None):
        for work in (lambda: state.log.append(f"graph {len(self._works)}"), *self._works):
            (stream or Stream.null).enqueue(work)


class Event:
    def __init__(self, disable_timing=False):
        self.point = (Stream.null, 0)

    def record(self, stream=None):
        check_no_capture()
        stream = stream or Stream.null
        stream.enqueue(lambda: setattr(self, "time", time.perf_counter()))
        self.point = (stream, stream.issued)

    def synchronize(self):
        check_no_capture()
        state.waits += 1
        self.point[0].run_until(self.point[1])


def get_elapsed_time(start_event, end_event):
    return 1000 * (end_event.time - start_event.time)


class Device:
    compute_capability = "90"

    def __init__(self, device=None):
        self.id = device

    def use(self):
        state.device = _thread.device = self.id

    def synchronize(self):
        check_no_capture()
        state.waits += 1
        for stream in Stream.by_handle.values():
            stream.run_until(stream.issued)


@cache
def _load_threads():
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).parents[1] / "threads.cpp", Path(folder, "threads.so")
        subprocess.run(["g++", "-O1", "-fPIC", "-shared", source, "-o", library], check=True)
        return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


class Module:
    def load(self, cubin):
        _load_threads()
        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            file.write(cubin)
            file.flush()
            self._library = ctypes.CDLL(file.name)

    def get_function(self, name):
        entry = self._library[f"launch_{name}"]

        def launch(grid, block, args, shared_mem=0, stream=None):
            assert all(type(arg) is np.int64 for arg in args)
            assert 8 * len(args) <= _MOST_PARAMETER_BYTES
            check_thread()
            words = (ctypes.c_longlong * len(args))(*args)

            def run():
                state.log.append(name)
                if status := entry(*grid, *block, words, len(args), next(_turns)):
                    fail(f"{name}: {('a bad launch', 'threads diverged')[status - 1]}")

            run.is_a_kernel = True
            (stream or Stream.null).enqueue(run)
            if state.eager and stream is Stream.null:
                Stream.null.run_until(Stream.null.issued)

        return launch


def _memcpy(dst, src, size, kind, stream):
    def copy():
        state.log.append({1: "upload", 2: "download", 3: "copy"}[kind] + f" {size}")
        ctypes.memmove(dst, src, size)

    Stream.by_handle[stream].enqueue(copy)


def _memset(ptr, value, size, stream):
    def fill():
        state.log.append("memset")
        ctypes.memset(ptr, value, size)

    Stream.by_handle[stream].enqueue(fill)


runtime = SimpleNamespace(
    memcpyHostToDevice=1,
    memcpyDeviceToHost=2,
    memcpyDeviceToDevice=3,
    CUDA_R_32F=0,
    CUDA_R_64F=1,
    CUDA_R_16F=2,
    CUDA_R_16BF=14,
    memcpyAsync=_memcpy,
    memsetAsync=_memset,
)
