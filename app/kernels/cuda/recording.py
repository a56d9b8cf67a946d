"""What a call put in the stream, kept so that it can be put there again with little Python.

A replay gets new inputs and results, and one arena for all else that the call allocated. Once the
same addresses come a second time, its kernels are captured as CUDA graphs. CuPy lets no cuBLAS
call be captured, so those run between the graphs.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from app.cache import WeighedCache
from app.kernels.cuda.arrays import Block, DeviceArray

# That of CuPy's pool, so that cuBLAS picks the same kernels for an array in the arena.
_ALIGNMENT = 512
# A cancel is seen between graphs.
_MOST_IN_A_GRAPH = 256
# A pool in a steady state goes round a few addresses.
_MOST_PLACEMENTS = 8


class Action(NamedTuple):
    """Puts one thing in a stream, from its arguments as numbers."""

    issue: Callable[[Sequence[int], Any], object]
    can_be_captured: bool = True


class _Step(NamedTuple):
    action: Action
    words: list[int]
    # For each word that is an address: its place, its block's serial, and its offset in that.
    addresses: list[tuple[int, int, int]]


class Recorder:
    def __init__(self) -> None:
        self.steps: list[_Step] = []
        # By serial: the size of each block that the call allocated, and each block that it used.
        self.allocated: dict[int, int] = {}
        self.used: dict[int, weakref.ref[Block]] = {}

    def add(self, action: Action, args: Sequence[Any], words: list[int]) -> None:
        addresses = []
        for place, arg in enumerate(args):
            if isinstance(arg, DeviceArray):
                self.used[arg.block.serial] = weakref.ref(arg.block)
                addresses.append((place, arg.block.serial, arg.address - arg.block.address))
        self.steps.append(_Step(action, words, addresses))


def _arena(steps: Sequence[_Step], sizes: dict[int, int]) -> tuple[dict[int, int], int]:
    """Each block's offset, and the whole size. A block takes the first gap that is large enough."""
    last = {serial: n for n, step in enumerate(steps) for _, serial, _ in step.addresses}
    offsets: dict[int, int] = {}
    # The start, the end and the last step of each block in use.
    taken: list[tuple[int, int, int]] = []
    whole = 0
    for number, step in enumerate(steps):
        for _, serial, _ in step.addresses:
            if serial in offsets or serial not in sizes:
                continue
            taken = sorted(each for each in taken if each[2] >= number)
            size, start = sizes[serial] + -sizes[serial] % _ALIGNMENT, 0
            for begin, end, _ in taken:
                if begin - start >= size:
                    break
                start = end
            taken.append((start, start + size, last[serial]))
            offsets[serial], whole = start, max(whole, start + size)
    return offsets, whole


class Recording:
    def __init__(self, recorder: Recorder, given: Sequence[Block]) -> None:
        """`given` are the blocks of the inputs and the results, which each replay has anew."""
        self._steps, self._given = recorder.steps, [block.serial for block in given]
        own = set(self._given)
        sizes = {serial: n for serial, n in recorder.allocated.items() if serial not in own}
        self._offsets, self.arena_bytes = _arena(self._steps, sizes)
        self.uses = [serial in recorder.used for serial in self._given]
        # What earlier calls derived from resident indices. The memos decide how long it is kept.
        others = recorder.used.keys() - own - sizes.keys()
        self._borrowed = [recorder.used[serial] for serial in others]
        self._placements: WeighedCache[list[Callable[[], object]]] = WeighedCache(_MOST_PLACEMENTS)

    def __len__(self) -> int:
        return len(self._steps)

    def borrow(self) -> list[Any] | None:
        """The blocks to hold during a replay, or None if one is gone."""
        blocks = [each() for each in self._borrowed]
        return None if None in blocks else blocks

    def parts(
        self, addresses: tuple[int, ...], stream: Any, capturing: Any
    ) -> Sequence[Callable[[], object]]:
        """What to call in turn, for these addresses of the given blocks and then of the arena."""
        known = self._placements.get(addresses)
        if known:
            return known
        starts = {block.serial: block.address for block in self.borrow() or ()}
        starts.update((serial, addresses[-1] + offset) for serial, offset in self._offsets.items())
        starts.update(zip(self._given, addresses, strict=False))
        placed = []
        for action, words, pointers in self._steps:
            placed.append((action, words := words.copy()))
            for place, serial, offset in pointers:
                words[place] = starts[serial] + offset
        if known is None:
            # A graph costs more to make than one run saves.
            self._placements.put(addresses, [], weight=1)
            return [partial(action.issue, words, stream) for action, words in placed]
        parts: list[Callable[[], object]] = []
        for captured, group in itertools.groupby(placed, lambda step: step[0].can_be_captured):
            while steps := list(itertools.islice(group, _MOST_IN_A_GRAPH if captured else 1)):
                if len(steps) == 1:
                    parts.append(partial(steps[0][0].issue, steps[0][1], stream))
                else:
                    parts.append(partial(_captured(steps, capturing).launch, stream))
        self._placements.put(addresses, parts, weight=1)
        return parts


def _captured(steps: Sequence[tuple[Action, list[int]]], stream: Any) -> Any:
    stream.begin_capture()
    try:
        for action, words in steps:
            action.issue(words, stream)
    finally:
        graph = stream.end_capture()
    return graph
