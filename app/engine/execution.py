"""Runs a planned call: finds or compiles its schedule, and goes through the launches."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from app.cache import WeighedCache
from app.engine.calls import Signature, build
from app.engine.planning import MOST_VARIANTS, Plan
from app.engine.prepared import PreparedRun, in_runs
from app.engine.program import blamed
from app.engine.schedule import NOTHING, Abilities, Launch, Output, Schedule, schedule
from app.errors import Problem
from app.graph.core import RESHAPE, Graph, Kind, Node, RuntimeScalar
from app.kernels.interface import SMALL, Backend, GpuBackend, Place, PreparingBackend
from app.tensors import Array, DType, Shape, TensorSpec

Items = Sequence[Launch | PreparedRun]


class Executable(NamedTuple):
    schedule: Schedule
    # Its launches, as they are run.
    items: Items


# By their launches. Some 150 MB at most.
_SCHEDULES: WeighedCache[tuple[Executable, ...]] = WeighedCache(100_000)
# The bytes that a prepared run may allocate ahead.
_MOST_AT_ONCE = 1 << 23


def execute(
    plan: Plan, tensors: Mapping[str, Array], backend: Backend, place: Place,
    runner: "Callable[..., Run] | None" = None,
) -> dict[str, Array]:  # fmt: skip
    """`tensors` are contiguous, aligned and in native byte order. None of them is changed."""
    signature, compute = plan.signature, partial(_compute, plan, backend, runner or Run)
    with np.errstate(all="ignore"), backend.session():
        if runner is None and hasattr(backend, "repeated"):
            call, gpu = (signature.key, *signature.sizes), cast(GpuBackend, backend)
            return gpu.repeated(call, signature.values, tensors, place, compute)
        return compute(tensors, place)


def _number(scalar: RuntimeScalar, dtype: DType, arguments: Mapping[str, Any]) -> Array:
    return np.array(scalar.of(arguments)).astype(dtype)


def _compute(
    plan: Plan, backend: Backend, runner: "Callable[..., Run]",
    tensors: Mapping[str, Array], place: Place,
) -> dict[str, Array]:  # fmt: skip
    with closing(runner(plan.signature, tensors, backend, place)) as run:
        # A schedule is tried before the data's sizes are known, and stops at a guard that fails.
        key = plan.signature.key, run.abilities
        known = _SCHEDULES.get(key) or ()
        for candidate in known:
            if (results := run.attempt(candidate)) is not None:
                break
        else:
            candidate = run.compiled()
            results = run.attempt(candidate)
            assert results is not None
        if not known or candidate is not known[0]:
            variants = (candidate, *(each for each in known if each is not candidate))[
                :MOST_VARIANTS
            ]
            _SCHEDULES.put(key, variants, sum(8 + len(v.schedule.launches) for v in variants))
        return results


class Run:
    """The tensors of one call. None is changed once it is made, so they may share memory."""

    def __init__(
        self, signature: Signature, tensors: Mapping[str, Array], backend: Backend, place: Place
    ) -> None:
        self._signature, self._tensors = signature, tensors
        self._backend, self._place = backend, place
        self.abilities = Abilities(
            *(hasattr(backend, name) for name in ("loop", "multiplies_halves", "run_prepared"))
        )
        # Of the schedule that is running: its tensors, and its sizes and shapes in this call.
        self.registers: list[Any] = []
        self._sizes: list[int] = []
        self._shapes: list[Shape] = []
        self._uploaded: dict[str, Array] = {}
        self._watched: list[object] = []
        # The sizes that the data has decided so far.
        self._measured: list[int] = []
        self._next_measure = 0
        # The launch that is to blame for a problem.
        self._current: Launch
        # Each result where it is computed, and where the caller wants it.
        self._placed: dict[str, tuple[Array, Array]] = {}

    def close(self) -> None:
        self.registers.clear()
        for key in self._watched:
            self._backend.memos.forget(key)

    def compiled(self) -> Executable:
        stop = self._backend.stop_if_cancelled

        def measure(node: Node, number: int) -> int:
            """The graph cannot go on without this size, so what it needs is run at once."""
            if number == len(self._measured):
                part = schedule(graph, {}, [node], (), stop, self.abilities)
                self._launch_all(part, part.launches, first_measure=number)
            return self._measured[number]

        graph = Graph(measure)
        results, _ = build(graph, self._signature, stop, differentiates=True)
        plan = schedule(graph, results, list(graph.measures), graph.effects, stop, self.abilities)
        # A profile times each launch by itself.
        if self.abilities.prepared_runs and graph.trail is None:
            return Executable(plan, [*in_runs(plan, cast(PreparingBackend, self._backend))])
        return Executable(plan, plan.launches)

    def attempt(self, executable: Executable) -> dict[str, Array] | None:
        """None if the sizes do not meet its guards."""
        plan, items = executable
        if not self._launch_all(plan, items):
            # Another schedule may number them otherwise, as sizes that are equal merge nodes.
            self._measured.clear()
            return None
        for name, result in plan.results.items():
            if name not in self._placed:
                self._backend.copy(self.registers[result.register], self._reserve(name, result))
        for name in plan.results:
            self._backend.download(*self._placed[name])
        return {name: self._placed[name][1] for name in plan.results}

    def _reserve(self, name: str, result: Output) -> Array:
        placed = self._place(name, TensorSpec(result.dtype, self._shapes[result.shape]))
        array = self._backend.counterpart(placed)
        self._placed[name] = array, placed
        return array

    def _input(self, name: str) -> Array:
        if name not in self._uploaded:
            self._uploaded[name] = self._watch(self._backend.upload(self._tensors[name]))
        return self._uploaded[name]

    def _watch(self, array: Array) -> Array:
        """So that checks, steps and gradients go over an index once."""
        if array.dtype.kind in "iuSUM" and array.ndim:
            self._watched.append(object())
            self._backend.memos.watch(self._watched[-1], array)
        return array

    def _evaluate_sizes(self, plan: Schedule) -> bool:
        """Tells whether they meet its guards, as far as they are known."""
        values: Any = plan.sizes.evaluate(self._signature.sizes, self._measured)
        if values is not None:
            self._sizes = values
            self._shapes = [tuple([values[slot] for slot in shape]) for shape in plan.shapes]
        return values is not None

    def _launch_all(self, plan: Schedule, items: Items, first_measure: int = 0) -> bool:
        """False if a guard fails."""
        if not self._evaluate_sizes(plan):
            return False
        registers = self.registers = [None] * len(plan.registers)
        for name, register in plan.inputs.items():
            registers[register] = self._input(name)
        self._next_measure = first_measure
        try:
            for item in items:
                if isinstance(item, PreparedRun):
                    self._run_prepared(plan, item)
                elif not self._launch(plan, item):
                    return False
        except Problem as problem:
            raise blamed(problem, self._current.origin) from None
        return True

    def _launch(self, plan: Schedule, launch: Launch) -> bool:
        """False if it measures a size that fails a guard."""
        self._current, registers, kind = launch, self.registers, launch.primitive.kind
        if kind is Kind.MEASURES:
            self._next_measure += 1
            if self._next_measure > len(self._measured):
                self._measured.append(self.call(launch, ()))
                if not self._evaluate_sizes(plan):
                    return False
        elif kind is Kind.FILLS:
            made = [None if x.register == NOTHING else self._empty(plan, x) for x in launch.outputs]
            self.call(launch, made)
            self._hold(launch, made)
        else:
            returned = self.call(launch, ())
            self._hold(launch, returned if isinstance(returned, tuple) else (returned,))
        for register in launch.dead:
            registers[register] = None
        return True

    def _empty(self, plan: Schedule, output: Output) -> Array:
        _, dtype, number, name = output
        if name is None:
            return self._backend.empty(self._shapes[number], dtype)
        array = self._reserve(name, result := plan.results[name])
        return array if result.shape == number else array.reshape(self._shapes[number])

    def _hold(self, launch: Launch, arrays: Sequence[Any]) -> None:
        for (register, dtype, _, _), array in zip(launch.outputs, arrays, strict=True):
            if register != NOTHING:
                self.registers[register] = self._watch(array) if dtype.kind in "iu" else array

    def _run_prepared(self, plan: Schedule, run: PreparedRun) -> None:
        counts = {number: math.prod(self._shapes[number]) for number in run.shapes}
        if sum([counts[number] * nbytes for number, nbytes in run.itemsizes]) > _MOST_AT_ONCE:
            for member in run.members:
                self._launch(plan, member.launch)
            return
        backend, registers, arrays = cast(PreparingBackend, self._backend), self.registers, []
        for output, launch in run.allocations:
            self._current = launch
            arrays.append(self._empty(plan, output))
        for register, place in run.places.items():
            registers[register] = arrays[place]
        words = run.words(arrays + [registers[each] for each in run.inputs], self._sizes)
        start, _ = words.buffer_info()
        unfit = {number for number, count in counts.items() if not 0 < count <= SMALL}
        for launch, prepared, offset, shapes in run.members:
            if prepared and unfit.isdisjoint(shapes):
                backend.run_prepared(prepared, start + offset)
            elif launch.primitive is RESHAPE:
                self._current = launch
                self._hold(launch, [self.call(launch, ())])
            else:
                self._current, made = launch, [registers[each.register] for each in launch.outputs]
                self.call(launch, made)
                self._hold(launch, made)
        for register in run.dead:
            registers[register] = None
        backend.stop_if_cancelled()

    def call(self, launch: Launch, outputs: Sequence[Array | None]) -> Any:
        """Runs its primitive."""
        run: Any = launch.primitive.run
        params, registers = launch.params, self.registers
        if launch.symbolic:
            params = dict(params)
            for name, param in launch.symbolic:
                if isinstance(param, int):
                    params[name] = self._shapes[param]
                elif isinstance(param, RuntimeScalar):
                    if hasattr(self._backend, "variable"):
                        # Only `SCALAR` takes one. A replay must not keep this call's value.
                        number = partial(_number, param, params["dtype"])
                        return self._backend.variable(number, self._signature.values)
                    params[name] = param.of(self._signature.values)
                else:
                    params[name] = self._sizes[param.slot]
        return run(self._backend, *[registers[each] for each in launch.inputs], *outputs, **params)
