"""Copies between the host and the GPU, on a stream of their own.

They go through two pinned buffers in turn, so that one is filled while the other is on the bus.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from app.kernels.cuda.library import cupy
from app.tensors import Array

_STAGE_BYTES = 1 << 23


class _Stage:
    def __init__(self) -> None:
        self.memory = cupy.cuda.alloc_pinned_memory(_STAGE_BYTES)
        self.bytes = np.frombuffer(self.memory, np.uint8, _STAGE_BYTES)
        self.crossed = new_event()


def new_event() -> Any:
    return cupy.cuda.Event(disable_timing=True)


class Transfers:
    """Its `data` are flat arrays of bytes."""

    def __init__(self) -> None:
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self._stages = (_Stage(), _Stage())

    def _parts(self, data: Array) -> Iterator[tuple[_Stage, int, Array]]:
        for turn, start in enumerate(range(0, data.size, _STAGE_BYTES)):
            yield self._stages[turn % 2], start, data[start : start + _STAGE_BYTES]

    def _cross(self, stage: _Stage, target: int, source: int, size: int, direction: int) -> None:
        cupy.cuda.runtime.memcpyAsync(target, source, size, direction, self.stream.ptr)
        stage.crossed.record(self.stream)

    def send(self, data: Array, address: int, after: Any) -> Any:
        """Returns the event of its arrival. The last parts may still be on their way."""
        self.stream.wait_event(after)
        for stage, start, part in self._parts(data):
            stage.crossed.synchronize()
            stage.bytes[: part.size] = part
            direction = cupy.cuda.runtime.memcpyHostToDevice
            self._cross(stage, address + start, stage.memory.ptr, part.size, direction)
        arrived = new_event()
        arrived.record(self.stream)
        return arrived

    def fetch(self, address: int, data: Array, after: Any) -> None:
        def collect(stage: _Stage, part: Array) -> None:
            stage.crossed.synchronize()
            part[:] = stage.bytes[: part.size]

        self.stream.wait_event(after)
        on_the_bus: list[tuple[_Stage, Array]] = []
        for stage, start, part in self._parts(data):
            direction = cupy.cuda.runtime.memcpyDeviceToHost
            self._cross(stage, stage.memory.ptr, address + start, part.size, direction)
            on_the_bus.append((stage, part))
            if len(on_the_bus) == len(self._stages):
                collect(*on_the_bus.pop(0))
        for waiting in on_the_bus:
            collect(*waiting)
