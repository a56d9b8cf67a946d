"""Prepares runs of launches, so that on small tensors each costs little more than its kernel.

A run's results are allocated at its start, and those that die pass their memory on. So all
addresses are known at once, and one lookup gives the arguments of all its maps and products.
"""

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from app.engine.lower_maps import MAP
from app.engine.schedule import NOTHING, Launch, Output, Schedule
from app.graph.core import RESHAPE, Kind
from app.graph.products import PRODUCT
from app.kernels.interface import Prepared, PreparingBackend
from app.memory import host_address
from app.tensors import Array, DType, is_float

# Fewer gain less than preparing costs. A cancel waits for a whole run.
_LEAST_LAUNCHES, _MOST_LAUNCHES = 4, 256
_WORD_BYTES = 8


class _Size(NamedTuple):
    slot: int


class _Address(NamedTuple):
    # Among the run's arrays.
    place: int


class Member(NamedTuple):
    launch: Launch
    # With the offset of its words in bytes, and the shapes that must be small.
    prepared: Prepared | None = None
    offset: int = 0
    shapes: frozenset[int] = frozenset()


class PreparedRun(NamedTuple):
    members: list[Member]
    # Its arrays are first those to allocate, each with the launch that needs it, and then these
    # registers.
    allocations: list[tuple[Output, Launch]]
    inputs: list[int]
    # The array of each register that a launch fills.
    places: dict[int, int]
    # Picks all words from the constants, the arrays' addresses and the sizes, laid end to end.
    constants: list[int]
    pick: Callable[[list[int]], Sequence[int]]
    dead: list[int]
    # All that its launches have, and for those that it allocates, the bytes for each element.
    shapes: set[int]
    itemsizes: list[tuple[int, int]]

    def words(self, arrays: list[Array], sizes: list[int]) -> "array[int]":
        return array("q", self.pick([*self.constants, *map(host_address, arrays), *sizes]))


def in_runs(plan: Schedule, backend: PreparingBackend) -> Iterator[Launch | PreparedRun]:
    """The plan's launches, in order."""

    def can_join(launch: Launch) -> bool:
        """Where any other puts its result is not known before it has run."""
        return launch.primitive.kind is Kind.FILLS or launch.primitive is RESHAPE

    for joins, group in groupby(plan.launches, can_join):
        launches = list(group)
        for start in range(0, len(launches), _MOST_LAUNCHES):
            run = launches[start : start + _MOST_LAUNCHES]
            if joins and sum(each.primitive in (MAP, PRODUCT) for each in run) >= _LEAST_LAUNCHES:
                yield _run_of(run, plan, backend)
            else:
                yield from run


def _allocated(launches: list[Launch]) -> tuple[list[tuple[Output, Launch]], dict[int, int]]:
    """The arrays to make, and for each register that lies in one of them, its place."""
    allocations: list[tuple[Output, Launch]] = []
    places: dict[int, int] = {}
    free: dict[tuple[DType, int], list[int]] = defaultdict(list)
    living = Counter[int]()
    for launch in launches:
        for output in launch.outputs:
            if output.register == NOTHING:
                continue
            if launch.primitive is RESHAPE:
                if launch.inputs[0] not in places:
                    continue
                place = places[launch.inputs[0]]
            elif output.destination is None and (spare := free[output.dtype, output.shape]):
                place = spare.pop()
            else:
                place = len(allocations)
                allocations.append((output, launch))
            places[output.register] = place
            living[place] += 1
        for place in (places[register] for register in launch.dead if register in places):
            living[place] -= 1
            output, _ = allocations[place]
            # What is derived from an index is found by its address.
            if not living[place] and output.destination is None and is_float(output.dtype):
                free[output.dtype, output.shape].append(place)
    return allocations, places


def _run_of(launches: list[Launch], plan: Schedule, backend: PreparingBackend) -> PreparedRun:
    allocations, places = _allocated(launches)
    # A reshaped input has the address of its source.
    sources: dict[int, int] = {}
    inputs: dict[int, int] = {}

    def address(register: int) -> _Address:
        if register in places:
            return _Address(places[register])
        source = sources.get(register, register)
        return _Address(inputs.setdefault(source, len(allocations) + len(inputs)))

    members, words = [], list[Any]()
    for launch in launches:
        if launch.primitive is RESHAPE:
            sources[launch.outputs[0].register] = sources.get(launch.inputs[0], launch.inputs[0])
        if launch.primitive not in (MAP, PRODUCT):
            members.append(Member(launch))
            continue
        registers = (*launch.inputs, *(each.register for each in launch.outputs))
        made = _prepared(launch, [*map(address, registers)], plan, backend)
        shapes = frozenset(plan.registers[each] for each in registers)
        members.append(Member(launch, made, _WORD_BYTES * len(words), shapes))
        words += made.words

    constants = {word: None for word in words if isinstance(word, int)}
    table: dict[object, int] = {word: number for number, word in enumerate(constants)}
    starts = {_Address: len(table), _Size: len(table) + len(allocations) + len(inputs)}
    picks = [table[w] if isinstance(w, int) else starts[type(w)] + w[0] for w in words]
    filled = {
        output.register: places[output.register]
        for launch in launches
        for output in launch.outputs
        if launch.primitive is not RESHAPE and output.register != NOTHING
    }
    dead = [register for launch in launches for register in launch.dead]
    itemsizes = Counter[int]()
    for output, _ in allocations:
        itemsizes[output.shape] += output.dtype.itemsize
    return PreparedRun(
        members, allocations, [*inputs], filled, [*constants], itemgetter(*picks), dead,
        set(itemsizes).union(*(member.shapes for member in members)), [*itemsizes.items()],
    )  # fmt: skip


def _prepared(
    launch: Launch, addresses: list[_Address], plan: Schedule, backend: PreparingBackend
) -> Prepared:
    params = launch.params
    if launch.primitive is MAP:
        sizes = [size if isinstance(size, int) else _Size(size.slot) for size in params["sizes"]]
        return backend.prepare_map(params["kernel"], sizes, params["constants"], addresses)
    (out,) = launch.outputs
    *stack, rows, columns = map(_Size, plan.shapes[out.shape])
    depth = _Size(plan.shapes[plan.registers[launch.inputs[0]]][-2 if params["flip_a"] else -1])
    return backend.prepare_product(
        out.dtype, params["flip_a"], params["flip_b"],
        [stack[0] if stack else 1, rows, columns, depth], addresses,
    )  # fmt: skip
