"""Replays a call that has been made before, with the same sizes and the same resident indices.

A call is recorded when it comes a second time, since the first has sorted and checked its indices.
Its launches can depend on the values of its inputs in only two ways. One is what the memos know, so
each input that they knew must be the very same tensor. The other is what it reads back from the
GPU, so a replay reads the same, and gives up if a value differs.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from app.cache import WeighedCache
from app.kernels.cuda.arrays import Block
from app.kernels.cuda.gpu import Gpu, OnGpu
from app.kernels.cuda.recording import Diverged, Recording
from app.kernels.memos import Memos
from app.tensors import TensorSpec

Place = Callable[[str, TensorSpec], OnGpu]
Compute = Callable[[Mapping[str, OnGpu], Place], dict[str, OnGpu]]

# Bounds on the kinds of call that are remembered, and on the weight of all recordings.
_MOST_KINDS, _MOST_WEIGHT = 256, 1 << 14
# So a call that reads back something new each time loses little to replays that give up.
_PLAIN_RUNS_AFTER_A_MISS = 32


class _Result(NamedTuple):
    name: str
    spec: TensorSpec
    # On the GPU.
    stays: bool


class _Recorded(NamedTuple):
    recording: Recording
    # The results in the order that they were placed in, and their names as they were returned.
    placed: list[_Result]
    names: list[str]


class _Kind:
    """The calls that differ only in the values of their inputs and variables."""

    def __init__(self) -> None:
        # The places of the inputs that the memos knew in the latest recording.
        self.indices: list[int] = []
        # The calls to come that are neither recorded nor replayed.
        self.plain_runs = 1

    def key(self, blocks: Sequence[Block]) -> Hashable:
        return self, *[(place, blocks[place].serial) for place in self.indices]


class Repeats:
    def __init__(self) -> None:
        self._forget()

    def _forget(self) -> None:
        self._kinds: WeighedCache[_Kind] = WeighedCache(_MOST_KINDS)
        self._recorded: WeighedCache[_Recorded | None] = WeighedCache(_MOST_WEIGHT)

    def run(
        self, gpu: Gpu, call: Hashable, arguments: Mapping[str, Any],
        inputs: Mapping[str, OnGpu], place: Place, compute: Compute,
    ) -> dict[str, OnGpu]:  # fmt: skip
        """All arrays are on the GPU. A replay places only the results that stay there."""
        key = call, _layout(inputs, gpu.resources.memos)
        if (kind := self._kinds.get(key)) is None:
            self._kinds.put(key, kind := _Kind(), weight=1)
        try:
            if kind.plain_runs:
                kind.plain_runs -= 1
                return compute(inputs, place)
            blocks = [array.block for array in inputs.values()]
            known = self._recorded.get(recorded_as := kind.key(blocks))
            if known is None or (borrowed := known.recording.borrow()) is None:
                return self._record(gpu, kind, inputs, place, compute)
            with suppress(Diverged):
                return _replayed(gpu, known, blocks, borrowed, arguments, place)
            self._recorded.put(recorded_as, None, weight=1)
            kind.plain_runs = _PLAIN_RUNS_AFTER_A_MISS
            return compute(inputs, place)
        except MemoryError:
            # Graphs take memory, and an arena can need more than its arrays would one by one.
            self._forget()
            raise

    def _record(
        self, gpu: Gpu, kind: _Kind, inputs: Mapping[str, OnGpu], place: Place, compute: Compute
    ) -> dict[str, OnGpu]:
        blocks, placed = [array.block for array in inputs.values()], []

        def noting(name: str, spec: TensorSpec) -> OnGpu:
            blocks.append((array := place(name, spec)).block)
            placed.append(_Result(name, spec, stays=array.block.last_use is None))
            return array

        with gpu.recorded() as recorder, gpu.resources.memos.traced() as trace:
            results = compute(inputs, noting)
        # A call that has left memos has done work that the next one is spared.
        if recorder.is_whole and recorder.weight <= _MOST_WEIGHT and not trace.left_memos:
            kind.indices = [n for n in range(len(inputs)) if id(blocks[n]) in trace.relied_on]
            recorded = _Recorded(Recording(recorder, blocks), placed, list(results))
            self._recorded.put(kind.key(blocks), recorded, recorder.weight)
        return results


def _replayed(
    gpu: Gpu, known: _Recorded, inputs: list[Block], borrowed: list[Block],
    arguments: Mapping[str, Any], place: Place,
) -> dict[str, OnGpu]:  # fmt: skip
    """`borrowed` is only held. No room in the reply is taken, as the sizes may yet prove wrong."""
    results = {
        name: place(name, spec) if stays else gpu.watched(spec.shape, spec.dtype)
        for name, spec, stays in known.placed
    }
    gpu.replay(known.recording, inputs + [x.block for x in results.values()], arguments)
    return {name: results[name] for name in known.names}


def _layout(inputs: Mapping[str, OnGpu], memos: Memos) -> Hashable:
    """Which inputs share a block, where each lies in its own, and which are resident indices."""
    firsts: dict[Block, int] = {}
    return tuple(
        [
            (
                firsts.setdefault(x.block, number),
                x.address - x.block.address,
                x.dtype.kind in "iu" and memos.is_watched(x),
            )
            for number, x in enumerate(inputs.values())
        ]
    )
