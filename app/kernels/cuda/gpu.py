"""One call's use of a GPU: memory, launches, and CuPy's sort, scan and matrix product.

All of these go to the default stream, in order. Only transfers run beside them.
"""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import cupy
import numpy as np

from app.errors import Code, Problem, in_units
from app.kernels.cuda.arrays import Block, DeviceArray
from app.kernels.cuda.compiling import cubin_of
from app.kernels.cuda.modules import BLOCK, Module
from app.kernels.cuda.transfers import Transfers, new_event
from app.kernels.interface import DeviceLost, Resources
from app.tensors import INT64, Array, DType, Shape, pieces, span_of

# In the launch code, an array on the GPU. Ops know it as an `Array`.
OnGpu = Any

# Enough to fill any GPU many times over. Kernels loop over what is left.
MOST_BLOCKS = 1 << 13
_NO_GPU_HAS = 1 << 48
_OUT_OF_MEMORY_WORDS = ("out of memory", "ALLOC_FAILED", "bad_alloc")


class Context:
    """What outlasts a call: the loaded modules and the pinned buffers."""

    def __init__(self, number: int) -> None:
        # float32 means float32, whatever the environment asks of CuPy or cuBLAS.
        os.environ.update(CUPY_TF32="0", NVIDIA_TF32_OVERRIDE="0")
        self.device = cupy.cuda.Device(number)
        self.device.use()
        self.transfers = Transfers()
        self.modules: dict[Module, Any] = {}
        self.kernels: dict[tuple[Module, str], Any] = {}

    def load(self, module: Module) -> Any:
        if module not in self.modules:
            loaded = cupy.cuda.Module()
            loaded.load(cubin_of(module, self.device.compute_capability))
            self.modules[module] = loaded
        return self.modules[module]


@cache
def context_of(number: int) -> Context:
    return Context(number)


class Gpu:
    def __init__(self, number: int, resources: Resources) -> None:
        self._context = context_of(number)
        self._stream = cupy.cuda.Stream.null
        self.resources = resources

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
            release_memory()
            detail = f"the GPU has too little free memory for this call ({error}); try device=cpu"
            raise Problem(Code.DEVICE_MEMORY_FULL, detail) from None
        finally:
            self._settle()

    def _settle(self) -> None:
        """A spoiled context fails every later request, this one included."""
        try:
            self._context.device.synchronize()
        except RuntimeError as error:
            raise DeviceLost(str(error)) from error

    def empty(self, shape: Shape, dtype: DType = INT64) -> OnGpu:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes >= _NO_GPU_HAS:
            raise MemoryError(f"it needs {in_units(nbytes)}")
        if not nbytes and span_of(shape) * dtype.itemsize >= 1 << 63:
            raise Problem(Code.RESULT_TOO_LARGE, f"no array can have the shape {shape}")
        return DeviceArray.over(Block(cupy.cuda.alloc(nbytes)), shape, dtype)

    def raw(self, nbytes: int) -> OnGpu:
        """Room for structs that only kernels read."""
        return self.empty((nbytes,), np.dtype(np.uint8))

    def zeros(self, count: int) -> OnGpu:
        array = self.empty((count,))
        self.zero(array)
        return array

    def watched(self, shape: Shape, dtype: DType) -> OnGpu:
        """An array whose transfer need not wait for kernels that do not use it."""
        array = self.empty(shape, dtype)
        array.block.last_use = self._now()
        return array

    def upload(self, host: Array) -> OnGpu:
        """Sent at its first use, so that the kernels before that run meanwhile."""
        array = self.watched(host.shape, host.dtype)
        array.block.unsent = host
        return array

    def download(self, array: OnGpu, host: Array) -> None:
        self._arrive(array.block)
        self._context.transfers.fetch(array.address, host, array.block.last_use or self._now())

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
            sent = self._context.transfers.send(host, block.memory.ptr, block.last_use)
            self._stream.wait_event(sent)

    @contextmanager
    def _using(self, *args: object) -> Iterator[None]:
        """Around anything that is put in the stream."""
        self.resources.stop_if_cancelled()
        blocks = [arg.block for arg in args if isinstance(arg, DeviceArray)]
        for block in blocks:
            self._arrive(block)
        yield
        if watched := [block for block in blocks if block.last_use is not None]:
            done = self._now()
            for block in watched:
                block.last_use = done

    def launch(
        self, module: Module, name: str, threads: int, *args: Any, block: int = BLOCK
    ) -> None:
        """Every argument goes as 8 bytes: an array as its address, and None as null."""
        if threads == 0:
            return
        kernels = self._context.kernels
        if (module, name) not in kernels:
            with self.resources.compiling():
                kernels[module, name] = self._context.load(module).get_function(name)
        words = tuple(np.int64(a.address if isinstance(a, DeviceArray) else a or 0) for a in args)
        with self._using(*args):
            kernels[module, name]((min(pieces(threads, block), MOST_BLOCKS),), (block,), words)

    def zero(self, array: OnGpu) -> None:
        with self._using(array):
            if array.size:
                cupy.cuda.runtime.memsetAsync(array.address, 0, array.nbytes, self._stream.ptr)

    def copy_bytes(self, source: OnGpu, target: OnGpu) -> None:
        runtime = cupy.cuda.runtime
        with self._using(source, target):
            direction = runtime.memcpyDeviceToDevice
            runtime.memcpyAsync(
                target.address, source.address, target.nbytes, direction, self._stream.ptr
            )

    def argsort(self, keys: OnGpu) -> OnGpu:
        """CuPy's sort is stable."""
        with self._using(keys):
            order = cupy.argsort(_as_cupy(keys))
        return DeviceArray.over(Block(order.data), keys.shape, INT64)

    def running_sum(self, counts: OnGpu) -> OnGpu:
        with self._using(counts):
            sums = cupy.cumsum(_as_cupy(counts))
        return DeviceArray.over(Block(sums.data), counts.shape, INT64)

    def matmul(self, a: OnGpu, b: OnGpu, out: OnGpu) -> None:
        if max(*a.shape, *b.shape) >= 1 << 31:
            detail = "cuBLAS takes no matrix with 2^31 or more rows or columns; use device=cpu"
            raise Problem(Code.RESULT_TOO_LARGE, detail)
        if not out.flags.c_contiguous:
            a, b, out = b.T, a.T, out.T
        with self._using(a, b, out):
            cupy.dot(_as_cupy(a), _as_cupy(b), out=_as_cupy(out))


def _as_cupy(array: OnGpu) -> Any:
    memory = array.block.memory
    order = "C" if array.flags.c_contiguous else "F"
    return cupy.ndarray(
        array.shape, array.dtype, memory + (array.address - memory.ptr), order=order
    )


def release_memory() -> None:
    """Give the blocks that CuPy keeps for reuse back to the GPU's other users."""
    cupy.get_default_memory_pool().free_all_blocks()
