"""One call's use of a GPU: memory, launches, transfers, and CuPy's sort and scan.

All work goes to the default stream, in order. Only transfers run beside it.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np

from app.errors import Code, Problem
from app.kernels.cuda import pools
from app.kernels.cuda.arrays import Block, DeviceArray
from app.kernels.cuda.compiling import cubin_of, text_of
from app.kernels.cuda.library import cupy
from app.kernels.cuda.modules import BLOCK, INDICES, Module
from app.kernels.cuda.recording import Action, Recorder, Recording
from app.kernels.cuda.transfers import Transfers, new_event
from app.kernels.interface import DeviceLost, Resources
from app.tensors import INT64, Array, DType, Shape, pieces, span_of

# In the launch code, an array on the GPU. Ops know it as an `Array`.
OnGpu = Any

# Enough to fill any GPU many times over. Kernels loop over what is left.
MOST_BLOCKS = 1 << 13
_MOST_MODULES = 4096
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

    def load(self, module: Module) -> dict[str, Any]:
        """The driver loads a kernel only once it is asked for by name, so this asks for all."""
        if module not in self.modules:
            loaded = cupy.cuda.Module()
            loaded.load(cubin_of(module, self.architecture))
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
        self.resources = resources
        self._recorder: Recorder | None = None

    @contextmanager
    def session(self) -> Iterator[None]:
        """Ends with the GPU idle, so that a fault shows in the call that caused it."""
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
            word = int.from_bytes(host.tobytes(), "little", signed=True)
            self.launch(INDICES, "set_bytes", host.nbytes, array, host.nbytes, word)
            return array
        self._recorder = None
        array = self.watched(host.shape, host.dtype, lasting=True)
        array.block.unsent = host
        return array

    def download(self, array: OnGpu, host: Array) -> None:
        # What the call does next may depend on these values, so it cannot be replayed.
        self._recorder = None
        self._arrive(array.block)
        self.context.transfers.fetch(array.address, host, array.block.last_use or self._now())

    def fetch(self, array: OnGpu) -> Array:
        host = self.resources.memory.empty(array.shape, array.dtype)
        self.download(array, host)
        return host

    def _now(self) -> Any:
        event = new_event()
        event.record(self._stream)
        return event

    def _arrive(self, block: Block) -> None:
        if block.unsent is not None:
            host, block.unsent = block.unsent, None
            sent = self.context.transfers.send(host, block.address, block.last_use)
            self._stream.wait_event(sent)
            block.last_use = None

    def _using(self, blocks: Sequence[Block], work: Callable[..., Any], *args: Any) -> Any:
        """Around anything that is put in the stream."""
        self.resources.stop_if_cancelled()
        for block in blocks:
            self._arrive(block)
        result = work(*args)
        if watched := [block for block in blocks if block.last_use is not None]:
            done = self._now()
            for block in watched:
                block.last_use = done
        return result

    def issue(self, action: Action, *args: Any) -> None:
        """Every argument becomes a number: an array its address, and None null."""
        words = [a.address if isinstance(a, DeviceArray) else a or 0 for a in args]
        blocks = [a.block for a in args if isinstance(a, DeviceArray)]
        self._using(blocks, action.issue, words, self._stream)
        if self._recorder is not None:
            self._recorder.add(action, args, words)

    def launch(
        self, module: Module, name: str, threads: int, *args: Any,
        block: int = BLOCK, loops: bool = True,
    ) -> None:  # fmt: skip
        """Every argument goes as 8 bytes. Only a kernel that `loops` may get fewer threads."""
        if threads == 0:
            return
        if (kernels := self.context.modules.get(module)) is None:
            with self.resources.compiling():
                kernels = self.context.load(module)
        blocks = min(pieces(threads, block), MOST_BLOCKS) if loops else pieces(threads, block)
        self.issue(Action(partial(_launch, kernels[name], blocks, block)), *args)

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
        self._recorder = None
        memory = array.block.memory + (array.address - array.block.address)
        with cupy.cuda.using_allocator(self._allocate):
            operand = cupy.ndarray(array.shape, array.dtype, memory)
            result = self._using([array.block], function, operand)
        return DeviceArray(Block(result.data), array.shape, INT64)

    def start_recording(self) -> None:
        self._recorder = Recorder()

    def stop_recording(self) -> Recorder | None:
        """None if something was done that a replay cannot do."""
        recorder, self._recorder = self._recorder, None
        return recorder

    def replay(self, recording: Recording, given: Sequence[Block]) -> None:
        arena = pools.allocate(recording.arena_bytes)
        addresses = (*[block.address for block in given], arena.ptr)

        def run() -> None:
            for part in recording.parts(addresses, self._stream, self.context.capturing):
                self.resources.stop_if_cancelled()
                part()

        self._using(list(itertools.compress(given, recording.uses)), run)


def _launch(kernel: Any, blocks: int, threads: int, words: Sequence[int], stream: Any) -> None:
    kernel((blocks,), (threads,), tuple(map(np.int64, words)), 0, stream)


def _zero(words: Sequence[int], stream: Any) -> None:
    cupy.cuda.runtime.memsetAsync(words[0], 0, words[1], stream.ptr)


def _copy(words: Sequence[int], stream: Any) -> None:
    cupy.cuda.runtime.memcpyAsync(*words, cupy.cuda.runtime.memcpyDeviceToDevice, stream.ptr)


_ZERO, _COPY = Action(_zero), Action(_copy)
