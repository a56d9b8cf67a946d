"""One call's use of a GPU: memory, launches, transfers, and CuPy's sort and scan.

All work goes to the default stream, in order. Only transfers run beside it.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from app.errors import Code, Problem
from app.kernels.cuda import pools
from app.kernels.cuda.arrays import Block, DeviceArray
from app.kernels.cuda.compiling import cubin_of, text_of
from app.kernels.cuda.library import cublas, cupy
from app.kernels.cuda.modules import BLOCK, INDICES, Module
from app.kernels.cuda.pacing import BUS_FACTOR, LAUNCH_BYTES, PART_BYTES, Pace
from app.kernels.cuda.recording import Action, Diverged, Recorder, Recording
from app.kernels.cuda.transfers import Transfers, new_event
from app.kernels.interface import DeviceLost, Resources, Variable
from app.tensors import INT64, Array, DType, Shape, pieces, span_of

# In the launch code, an array on the GPU. Ops know it as an `Array`.
OnGpu = Any

# Enough to fill any GPU many times over. Kernels loop over what is left.
MOST_BLOCKS = 1 << 13
_MOST_MODULES = 4096
# The largest array from or for the host whose values a recording keeps.
_MOST_CONSTANT_BYTES = 1 << 20
# A radix sort reads and writes its keys and their order several times.
_SORTING_PASSES = 16
_OUT_OF_MEMORY_WORDS = ("out of memory", "ALLOC_FAILED", "bad_alloc")
_KERNEL_NAME = re.compile(r"^KERNEL (?:__launch_bounds__\(.+?\)\s+)?(\w+)", re.MULTILINE)


class Context:
    """What outlasts a call: the loaded modules and the pinned buffers."""

    def __init__(self, number: int) -> None:
        self.device = cupy.cuda.Device(number)
        self.device.use()
        self.architecture: str = self.device.compute_capability
        self.transfers = Transfers()
        # Nothing runs in it. The default stream cannot be captured as a graph.
        self.capturing = cupy.cuda.Stream(non_blocking=True)
        # The kernels of each, by name. A module is unloaded when the last of them is dropped.
        self.modules: dict[Module, dict[str, Any]] = {}

    @cached_property
    def cublas_handle(self) -> int:
        """CuPy's own belongs to one thread, but a recording is replayed on any."""
        return int(cublas().create())

    def load(self, module: Module, cubin: bytes | None = None) -> dict[str, Any]:
        """The driver loads a kernel only once it is asked for by name, so this asks for all."""
        if module not in self.modules:
            loaded = cupy.cuda.Module()
            loaded.load(cubin or cubin_of(module, self.architecture))
            names = _KERNEL_NAME.findall(text_of(module))
            self.modules[module] = {name: loaded.get_function(name) for name in names}
        return self.modules[module]

    def trim(self) -> None:
        """While the GPU is idle. The generated modules go, and come back from the disk."""
        if len(self.modules) > _MOST_MODULES:
            self.modules = {each: own for each, own in self.modules.items() if each.text is None}


@cache
def context_of(number: int) -> Context:
    return Context(number)


class Gpu:
    def __init__(self, number: int, resources: Resources) -> None:
        self.context = context_of(number)
        self._stream = cupy.cuda.Stream.null
        self.resources, self._pace = resources, Pace(resources, self._stream)
        self._recorder: Recorder | None = None

    @contextmanager
    def session(self) -> Iterator[None]:
        """Ends with the GPU idle, so that a fault shows in the call that caused it."""
        self._pace = Pace(self.resources, self._stream)
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            self._settle()
            if not isinstance(error, MemoryError) and not any(
                words in str(error) for words in _OUT_OF_MEMORY_WORDS
            ):
                raise
            self.resources.memos.shrink(0)
            # cuBLAS and the module loader cannot use what CuPy keeps for reuse.
            pools.release()
            detail = f"the GPU has too little free memory for this call ({error}); try device=cpu"
            raise Problem(Code.DEVICE_MEMORY_FULL, detail) from None
        finally:
            self._settle()
            self.context.trim()

    def _settle(self) -> None:
        """A spoiled context fails every later request, this one included."""
        try:
            self.context.device.synchronize()
        except RuntimeError as error:
            raise DeviceLost(str(error)) from error

    def _allocate(self, nbytes: int, lasting: bool = False) -> Any:
        return pools.allocate(nbytes, lasting or self.resources.memos.deriving > 0)

    def empty(self, shape: Shape, dtype: DType = INT64, lasting: bool = False) -> OnGpu:
        """With `lasting`, it may be kept after the call."""
        nbytes = math.prod(shape) * dtype.itemsize
        if not nbytes and span_of(shape) * dtype.itemsize >= 1 << 63:
            raise Problem(Code.RESULT_TOO_LARGE, f"no array can have the shape {shape}")
        block = Block(self._allocate(nbytes, lasting))
        if self._recorder is not None:
            self._recorder.allocated[block.serial] = nbytes
        return DeviceArray(block, shape, dtype)

    def raw(self, nbytes: int) -> OnGpu:
        """Room for structs that only kernels read."""
        return self.empty((nbytes,), np.dtype(np.uint8))

    def zeros(self, count: int) -> OnGpu:
        array = self.empty((count,))
        self.zero(array)
        return array

    def watched(self, shape: Shape, dtype: DType, lasting: bool = False) -> OnGpu:
        """An array whose transfer need not wait for kernels that do not use it."""
        array = self.empty(shape, dtype, lasting)
        array.block.last_use = self._now()
        return array

    def upload(self, host: Array) -> OnGpu:
        """Sent at its first use, so that the kernels before that run meanwhile."""
        if host.nbytes <= INT64.itemsize:
            # As a kernel's argument it needs no pinned buffer, and so no wait.
            array = self.empty(host.shape, host.dtype, lasting=True)
            self._set(array, host)
            return array
        if host.nbytes > _MOST_CONSTANT_BYTES:
            self._stop_recording()
        array = self.watched(host.shape, host.dtype, lasting=True)
        array.block.unsent = np.ascontiguousarray(host)
        if self._recorder is not None:
            # A replay that has read back the same values so far would send the same ones.
            self._recorder.keep(array.block)
        return array

    def _set(self, target: OnGpu | int, host: Array) -> None:
        word = int.from_bytes(host.tobytes(), "little", signed=True)
        self.launch(INDICES, "set_bytes", host.nbytes, target, host.nbytes, word)

    def variable(self, number: Variable, arguments: Mapping[str, Any]) -> OnGpu:
        recorder, self._recorder = self._recorder, None
        array = self.upload(number(arguments))
        if recorder is not None:
            recorder.variables[array.block.serial] = number
        self._recorder = recorder
        return array

    def download(self, array: OnGpu, host: Array) -> None:
        # What the call does next may depend on these values, and nothing here checks them.
        self._stop_recording()
        self._arrive(array.block)
        ready = array.block.last_use or self._now()
        for start, data in self._in_parts(host):
            self.context.transfers.fetch(array.address + start, data, ready)

    def _in_parts(self, host: Array) -> Iterator[tuple[int, Array]]:
        data, step = host.reshape(-1, copy=False).view(np.uint8), PART_BYTES // BUS_FACTOR
        for start in range(0, data.size, step):
            self._pace.before(min(step, data.size - start) * BUS_FACTOR)
            yield start, data[start : start + step]

    def fetch(self, array: OnGpu, steers: bool = True) -> Array:
        """A replay waits for the values too, and goes on only if they are the same.

        Unless they `steer`, later kernels are safe whatever they are, so it looks only at its end.
        """
        host = self.resources.memory.empty(array.shape, array.dtype)
        if array.nbytes > _MOST_CONSTANT_BYTES:
            self._stop_recording()
        recorder, self._recorder = self._recorder, None
        self.download(array, host)
        if recorder is not None and array.size:
            check = partial(_expect, self.context.transfers, host.tobytes())
            recorder.expect(Action(check, can_be_captured=False), array, last=not steers)
        self._recorder = recorder
        return host

    def _now(self) -> Any:
        event = new_event()
        event.record(self._stream)
        return event

    def _arrive(self, block: Block) -> None:
        if block.unsent is not None:
            free = block.last_use
            for start, data in self._in_parts(block.unsent):
                sent = self.context.transfers.send(data, block.address + start, free)
                self._stream.wait_event(sent)
            # Only now, since a cancel or another call may come between the parts.
            block.unsent = block.last_use = None

    def _using(
        self, blocks: Sequence[Block], work: int, issue: Callable[..., Any], *args: Any
    ) -> Any:
        """Around anything that is put in the stream."""
        for block in blocks:
            self._arrive(block)
        self._pace.before(work)
        result = issue(*args)
        if watched := [block for block in blocks if block.last_use is not None]:
            done = self._now()
            for block in watched:
                block.last_use = done
        return result

    def issue(self, action: Action, *args: Any, work: int = 0) -> None:
        """Every argument becomes a number: an array its address, and None null.

        `work` is as `Pace` counts it, for what takes longer than one pass over the arrays.
        """
        words = [a.address if isinstance(a, DeviceArray) else a or 0 for a in args]
        arrays = [a for a in args if isinstance(a, DeviceArray)]
        work = max(work, sum([a.nbytes for a in arrays]), LAUNCH_BYTES)
        self._using([a.block for a in arrays], work, action.issue, words, self._stream)
        if self._recorder is not None:
            self._recorder.add(action, args, words, work)

    def launch(
        self, module: Module, name: str, threads: int, *args: Any,
        block: int = BLOCK, loops: bool = True, work: int = 0,
    ) -> None:  # fmt: skip
        """Every argument goes as 8 bytes. Only a kernel that `loops` may get fewer threads."""
        if threads == 0:
            return
        if (kernels := self.context.modules.get(module)) is None:
            self.resources.give_way()
            with self.resources.compiling():
                compile_it = partial(cubin_of, module, self.context.architecture)
                kernels = self.context.load(module, self.resources.giving_way_during(compile_it))
        blocks = min(pieces(threads, block), MOST_BLOCKS) if loops else pieces(threads, block)
        self.issue(Action(partial(_launch, kernels[name], blocks, block)), *args, work=work)

    def zero(self, array: OnGpu) -> None:
        if array.size:
            self.issue(_ZERO, array, array.nbytes)

    def copy_bytes(self, source: OnGpu, target: OnGpu) -> None:
        self.issue(_COPY, target, source, target.nbytes)

    def argsort(self, keys: OnGpu) -> OnGpu:
        """CuPy's sort is stable."""
        return self._by_cupy(cupy.argsort, keys)

    def running_sum(self, counts: OnGpu) -> OnGpu:
        return self._by_cupy(cupy.cumsum, counts)

    def _by_cupy(self, function: Callable[[Any], Any], array: OnGpu) -> OnGpu:
        def issue() -> Any:
            memory = array.block.memory + (array.address - array.block.address)
            with cupy.cuda.using_allocator(self._allocate):
                return function(cupy.ndarray(array.shape, array.dtype, memory))

        self._stop_recording()
        result = self._using([array.block], _SORTING_PASSES * array.nbytes, issue)
        return DeviceArray(Block(result.data), array.shape, INT64)

    @contextmanager
    def recorded(self) -> Iterator[Recorder]:
        self._recorder = Recorder()
        try:
            yield self._recorder
        finally:
            self._recorder = None

    def _stop_recording(self) -> None:
        """For what a replay cannot do."""
        if self._recorder is not None:
            self._recorder.is_whole, self._recorder = False, None

    def replay(
        self, recording: Recording, given: Sequence[Block], arguments: Mapping[str, Any]
    ) -> None:
        arena = pools.allocate(recording.arena_bytes)
        for number, offset in recording.variables:
            self._set(arena.ptr + offset, number(arguments))
        addresses = (*[block.address for block in given], arena.ptr)

        def run() -> None:
            for issue, work in recording.parts(addresses, self._stream, self.context.capturing):
                self._pace.before(work)
                issue()

        self._using(list(itertools.compress(given, recording.uses)), 0, run)


def _launch(kernel: Any, blocks: int, threads: int, words: Sequence[int], stream: Any) -> None:
    kernel((blocks,), (threads,), tuple(map(np.int64, words)), 0, stream)


def _expect(transfers: Transfers, expected: bytes, words: Sequence[int], stream: Any) -> None:
    (ready := new_event()).record(stream)
    transfers.fetch(words[0], found := np.empty(len(expected), np.uint8), ready)
    if found.tobytes() != expected:
        raise Diverged


def _zero(words: Sequence[int], stream: Any) -> None:
    cupy.cuda.runtime.memsetAsync(words[0], 0, words[1], stream.ptr)


def _copy(words: Sequence[int], stream: Any) -> None:
    cupy.cuda.runtime.memcpyAsync(*words, cupy.cuda.runtime.memcpyDeviceToDevice, stream.ptr)


_ZERO, _COPY = Action(_zero), Action(_copy)
