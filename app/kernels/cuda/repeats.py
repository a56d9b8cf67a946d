"""Replays a call that has been made before, with the same sizes and the same resident indices.

A call is recorded when it comes a second time, since the first has sorted and checked its indices.
If it then reads nothing back from the GPU, its launches depend on the values of an input only
through what the memos know of it. So each input that the memos knew must be the very same tensor.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from app.cache import WeighedCache
from app.kernels.cuda.arrays import Block
from app.kernels.cuda.gpu import Gpu, OnGpu
from app.kernels.cuda.recording import Recording
from app.tensors import TensorSpec

Place = Callable[[str, TensorSpec], OnGpu]
Compute = Callable[[Mapping[str, OnGpu], Place], dict[str, OnGpu]]

# Bounds on the kinds of call that are remembered, and on the weight of all recordings.
_MOST_KINDS, _MOST_WEIGHT = 256, 1 << 14


class _Recorded(NamedTuple):
    recording: Recording
    # The results in the order that they were placed in, and their names as they were returned.
    placed: list[tuple[str, TensorSpec]]
    names: list[str]


class _Kind:
    """The calls that differ only in the values of their inputs and variables."""

    def __init__(self) -> None:
        # The places of the inputs that the memos knew in the latest recording.
        self.indices: list[int] = []

    def key(self, blocks: Sequence[Block]) -> Hashable:
        return self, *[(place, blocks[place].serial) for place in self.indices]


class Repeats:
    def __init__(self) -> None:
        self._forget()

    def _forget(self) -> None:
        self._kinds: WeighedCache[_Kind] = WeighedCache(_MOST_KINDS)
        self._recorded: WeighedCache[_Recorded] = WeighedCache(_MOST_WEIGHT)

    def run(
        self, gpu: Gpu, call: Hashable, arguments: Mapping[str, Any],
        inputs: Mapping[str, OnGpu], place: Place, compute: Compute,
    ) -> dict[str, OnGpu]:  # fmt: skip
        """All arrays are on the GPU, and each result has a new block."""
        blocks = [array.block for array in inputs.values()]
        try:
            if (kind := self._kinds.get(key := (call, _layout(inputs)))) is None:
                self._kinds.put(key, _Kind(), weight=1)
                return compute(inputs, place)
            known = self._recorded.get(kind.key(blocks))
            if known is None or (borrowed := known.recording.borrow()) is None:
                return self._record(gpu, kind, inputs, place, compute)
            results = {name: place(name, spec) for name, spec in known.placed}
            gpu.replay(known.recording, blocks + [x.block for x in results.values()], arguments)
            del borrowed
            return {name: results[name] for name in known.names}
        except MemoryError:
            # Graphs take memory, and an arena can need more than its arrays would one by one.
            self._forget()
            raise

    def _record(
        self, gpu: Gpu, kind: _Kind, inputs: Mapping[str, OnGpu], place: Place, compute: Compute
    ) -> dict[str, OnGpu]:
        blocks, placed = [array.block for array in inputs.values()], []

        def noting(name: str, spec: TensorSpec) -> OnGpu:
            placed.append((name, spec))
            blocks.append((array := place(name, spec)).block)
            return array

        with gpu.recorded() as recorder, gpu.resources.memos.noting_hits() as known:
            results = compute(inputs, noting)
        if recorder.is_whole and recorder.weight <= _MOST_WEIGHT:
            kind.indices = [n for n in range(len(inputs)) if id(blocks[n]) in known]
            recorded = _Recorded(Recording(recorder, blocks), placed, list(results))
            self._recorded.put(kind.key(blocks), recorded, recorder.weight)
        return results


def _layout(inputs: Mapping[str, OnGpu]) -> Hashable:
    """Which inputs share a block, and where each lies in its own."""
    firsts: dict[Block, int] = {}
    return tuple(
        [
            (firsts.setdefault(x.block, number), x.address - x.block.address)
            for number, x in enumerate(inputs.values())
        ]
    )
