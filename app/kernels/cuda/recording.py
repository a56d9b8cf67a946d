"""What a call put in the stream, kept so that it can be put there again with little Python.

A replay gets new inputs and results, and one arena for all else that the call allocated. Once the
same addresses come a second time, its kernels are captured as CUDA graphs. CuPy lets no cuBLAS
call be captured, so those run between the graphs.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from app.cache import WeighedCache
from app.kernels.cuda.arrays import Block, DeviceArray
from app.kernels.cuda.pacing import BUS_FACTOR, PART_BYTES
from app.kernels.interface import Variable

# That of CuPy's pool, so that cuBLAS picks the same kernels for an array in the arena.
_ALIGNMENT = 512
# A pool in a steady state goes round a few addresses.
_MOST_PLACEMENTS = 8
# So many bytes of kept values weigh as much as a step.
_BYTES_A_STEP = 1024


class Diverged(Exception):
    """A replay has read back another value than the recorded call did."""


class Action(NamedTuple):
    """Puts one thing in a stream, from its arguments as numbers."""

    issue: Callable[[Sequence[int], Any], object]
    can_be_captured: bool = True


class _Step(NamedTuple):
    action: Action
    words: list[int]
    # For each word that is an address: its place, its block's serial, and its offset in that.
    addresses: list[tuple[int, int, int]]
    work: int


class Part(NamedTuple):
    """A graph or a single step, with its work as `Pace` counts it."""

    issue: Callable[[], object]
    work: int


class Recorder:
    def __init__(self) -> None:
        self.steps: list[_Step] = []
        # Those that a replay puts off until its end.
        self.last_steps: list[_Step] = []
        # By serial: the size of each block that the call allocated, and each block that it used.
        self.allocated: dict[int, int] = {}
        self.used: dict[int, weakref.ref[Block]] = {}
        # By the serial of its block.
        self.variables: dict[int, Variable] = {}
        self.constants: list[Block] = []
        # What the recording would cost to keep, in steps.
        self.weight = 1
        # False once the call has done something that a replay cannot do.
        self.is_whole = True

    def keep(self, constant: Block) -> None:
        self.weight += self.allocated.pop(constant.serial) // _BYTES_A_STEP
        self.constants.append(constant)

    def expect(self, action: Action, array: DeviceArray, last: bool) -> None:
        """`action` holds the values that were read from `array`, and checks them."""
        self.add(action, [array], [array.address], array.nbytes * BUS_FACTOR)
        self.weight += array.nbytes // _BYTES_A_STEP
        if last:
            self.last_steps.append(self.steps.pop())

    def add(self, action: Action, args: Sequence[Any], words: list[int], work: int) -> None:
        addresses = []
        for place, arg in enumerate(args):
            if isinstance(arg, DeviceArray):
                self.used[arg.block.serial] = weakref.ref(arg.block)
                addresses.append((place, arg.block.serial, arg.address - arg.block.address))
        self.steps.append(_Step(action, words, addresses, work))
        self.weight += 1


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
        self._steps = recorder.steps + recorder.last_steps
        self._given = [block.serial for block in given]
        self._constants, own = recorder.constants, set(self._given)
        sizes = {serial: n for serial, n in recorder.allocated.items() if serial not in own}
        self._offsets, self.arena_bytes = _arena(self._steps, sizes)
        # Each with its offset in the arena. All are written first, so none shares its place.
        self.variables: list[tuple[Variable, int]] = []
        for serial, number in recorder.variables.items():
            self.variables.append((number, self.arena_bytes))
            self._offsets[serial] = self.arena_bytes
            self.arena_bytes += _ALIGNMENT
        self.uses = [serial in recorder.used for serial in self._given]
        # What earlier calls derived from resident indices. The memos decide how long it is kept.
        others = recorder.used.keys() - own - self._offsets.keys()
        self._borrowed = [recorder.used[serial] for serial in others]
        self._placements: WeighedCache[list[Part]] = WeighedCache(_MOST_PLACEMENTS)

    def borrow(self) -> list[Any] | None:
        """The blocks to hold during a replay, or None if one is gone."""
        blocks = [each() for each in self._borrowed]
        return None if None in blocks else blocks

    def parts(self, addresses: tuple[int, ...], stream: Any, capturing: Any) -> Sequence[Part]:
        """What to issue in turn, for these addresses of the given blocks and then of the arena."""
        if known := self._placements.get(addresses):
            return known
        starts = {block.serial: block.address for block in self.borrow() or ()}
        starts.update((serial, addresses[-1] + offset) for serial, offset in self._offsets.items())
        starts.update(zip(self._given, addresses, strict=False))
        steps = []
        for action, words, pointers, work in self._steps:
            steps.append(_Step(action, words := words.copy(), pointers, work))
            for place, serial, offset in pointers:
                words[place] = starts[serial] + offset
        if known is None:
            # A graph costs more to make than one run saves.
            self._placements.put(addresses, [], weight=1)
            return [_alone(step, stream) for step in steps]
        parts = [
            Part(partial(_captured(run, capturing).launch, stream), sum(s.work for s in run))
            if len(run) > 1
            else _alone(run[0], stream)
            for run in _runs(steps)
        ]
        self._placements.put(addresses, parts, weight=1)
        return parts


def _alone(step: _Step, stream: Any) -> Part:
    return Part(partial(step.action.issue, step.words, stream), step.work)


def _runs(steps: Sequence[_Step]) -> list[list[_Step]]:
    """The steps that can share a graph. A graph cannot be left midway, so it is at most a part."""
    runs: list[list[_Step]] = []
    room = 0
    for step in steps:
        if not step.action.can_be_captured or step.work > room:
            runs.append([])
            room = PART_BYTES if step.action.can_be_captured else 0
        runs[-1].append(step)
        room -= step.work
    return runs


def _captured(steps: Sequence[_Step], stream: Any) -> Any:
    stream.begin_capture()
    try:
        for step in steps:
            step.action.issue(step.words, stream)
    finally:
        graph = stream.end_capture()
    return graph
