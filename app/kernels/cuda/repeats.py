"""Replays a call that has been made before, with the same sizes, numbers and resident indices.

A call is recorded when it comes a second time, since the first has sorted and checked its indices.
If it then reads nothing back from the GPU, its launches cannot depend on any value of an input, but
for what the memos know of the integer ones. So those must be the very same tensors.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from app.cache import WeighedCache
from app.kernels.cuda.gpu import Gpu, OnGpu
from app.kernels.cuda.recording import Recording
from app.tensors import TensorSpec

Place = Callable[[str, TensorSpec], OnGpu]
Compute = Callable[[Mapping[str, OnGpu], Place], dict[str, OnGpu]]

# Bounds on the calls that have come once, and on the steps of all recordings.
_MOST_SEEN, _MOST_STEPS = 256, 1 << 14


class _Recorded(NamedTuple):
    recording: Recording
    # The results in the order that they were placed in, and their names as they were returned.
    placed: list[tuple[str, TensorSpec]]
    names: list[str]


class Repeats:
    def __init__(self) -> None:
        self._seen: WeighedCache[bool] = WeighedCache(_MOST_SEEN)
        self._recorded: WeighedCache[_Recorded] = WeighedCache(_MOST_STEPS)

    def run(
        self, gpu: Gpu, call: Hashable, inputs: Mapping[str, OnGpu], place: Place, compute: Compute
    ) -> dict[str, OnGpu]:
        """All arrays are on the GPU, and each result has a new block."""
        blocks = [array.block for array in inputs.values()]
        key = call, _identity(inputs)
        known = self._recorded.get(key)
        if known is not None and (borrowed := known.recording.borrow()) is not None:
            results = {name: place(name, spec) for name, spec in known.placed}
            gpu.replay(known.recording, [*blocks, *(x.block for x in results.values())])
            del borrowed
            return {name: results[name] for name in known.names}
        if known is None and not self._seen.get(key):
            self._seen.put(key, True, weight=1)
            return compute(inputs, place)

        placed = []

        def noting(name: str, spec: TensorSpec) -> OnGpu:
            placed.append((name, spec))
            blocks.append((array := place(name, spec)).block)
            return array

        gpu.start_recording()
        try:
            results = compute(inputs, noting)
        finally:
            recorder = gpu.stop_recording()
        if recorder is not None and len(recorder.steps) < _MOST_STEPS:
            recording = Recording(recorder, blocks)
            self._recorded.put(key, _Recorded(recording, placed, list(results)), 1 + len(recording))
        return results


def _identity(inputs: Mapping[str, OnGpu]) -> Hashable:
    """Which inputs share a block, where each lies in its own, and which the integer ones are."""
    firsts: dict[int, int] = {}
    return tuple(
        [
            (
                firsts.setdefault(x.block.serial, number),
                x.address - x.block.address,
                x.dtype.kind in "iu" and x.block.serial,
            )
            for number, x in enumerate(inputs.values())
        ]
    )
