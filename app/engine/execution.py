"""Runs a planned call: finds or compiles its schedule, and goes through the launches."""

from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

import numpy as np

from app.cache import WeighedCache
from app.engine.calls import Signature, build
from app.engine.planning import MOST_VARIANTS, Plan
from app.engine.program import blamed
from app.engine.schedule import NOTHING, Launch, Output, Schedule, schedule
from app.errors import Problem
from app.graph.core import Graph, Kind, Late, Node
from app.graph.sizes import Values, evaluated
from app.kernels.interface import Backend
from app.tensors import Array, TensorSpec

# Gives the memory for a result, by its name.
Place = Callable[[str, TensorSpec], Array]

# By their launches. Some 100 MB at most.
_SCHEDULES: WeighedCache[tuple[Schedule, ...]] = WeighedCache(100_000)


def execute(
    plan: Plan, tensors: Mapping[str, Array], backend: Backend, place: Place,
    runner: "Callable[..., Run] | None" = None,
) -> dict[str, Array]:  # fmt: skip
    """`tensors` are contiguous, aligned and in native byte order. None of them is changed."""
    with (
        np.errstate(all="ignore"),
        backend.session(),
        closing((runner or Run)(plan.signature, tensors, backend, place)) as run,
    ):
        # A schedule is tried before the data's sizes are known, and stops at a guard that fails.
        key = plan.signature.key, run.has_loops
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
            _SCHEDULES.put(key, variants, sum(8 + len(v.launches) for v in variants))
        return results


class Run:
    """The tensors of one call. None is changed once it is made, so they may share memory."""

    def __init__(
        self, signature: Signature, tensors: Mapping[str, Array], backend: Backend, place: Place
    ) -> None:
        self._signature, self._tensors = signature, tensors
        self._backend, self._place = backend, place
        self.has_loops = hasattr(backend, "loop")
        self._uploaded: dict[str, Array] = {}
        self._watched: list[object] = []
        # The sizes that the data has decided so far.
        self._measured: list[int] = []
        # Each result where it is computed, and where the caller wants it.
        self._placed: dict[str, tuple[Array, Array]] = {}

    def close(self) -> None:
        for key in self._watched:
            self._backend.memos.forget(key)

    def compiled(self) -> Schedule:
        stop = self._backend.stop_if_cancelled

        def measure(node: Node, number: int) -> int:
            """The graph cannot go on without this size, so what it needs is run at once."""
            if number == len(self._measured):
                self._launch_all(
                    schedule(graph, {}, [node], (), stop, self.has_loops), first_measure=number
                )
            return self._measured[number]

        graph = Graph(measure)
        results, _ = build(graph, self._signature, stop, differentiates=True)
        return schedule(graph, results, list(graph.measures), graph.effects, stop, self.has_loops)

    def attempt(self, plan: Schedule) -> dict[str, Array] | None:
        """None if the sizes do not meet its guards."""
        if (outcome := self._launch_all(plan)) is None:
            # Another schedule may number them otherwise, as sizes that are equal merge nodes.
            self._measured.clear()
            return None
        registers, values = outcome
        for name, result in plan.results.items():
            if name not in self._placed:
                self._backend.copy(registers[result.register], self._reserve(name, result, values))
        for name in plan.results:
            self._backend.download(*self._placed[name])
        return {name: self._placed[name][1] for name in plan.results}

    def _reserve(self, name: str, result: Output, values: Values) -> Array:
        placed = self._place(name, TensorSpec(result.dtype, evaluated(result.shape, values)))
        self._placed[name] = self._backend.counterpart(placed), placed
        return self._placed[name][0]

    def _input(self, name: str) -> Array:
        if name not in self._uploaded:
            self._uploaded[name] = self._watch(self._backend.upload(self._tensors[name]))
        return self._uploaded[name]

    def _watch(self, array: Array) -> Array:
        """So that checks, steps and gradients go over an index once."""
        if array.dtype.kind in "iu" and array.ndim:
            self._watched.append(object())
            self._backend.memos.watch(self._watched[-1], array)
        return array

    def _launch_all(
        self, plan: Schedule, first_measure: int = 0
    ) -> tuple[list[Any], Values] | None:
        given, measured = self._signature.sizes, self._measured
        if (values := plan.sizes.evaluate(given, measured)) is None:
            return None
        registers: list[Any] = [None] * plan.registers
        for name, register in plan.inputs.items():
            registers[register] = self._input(name)
        next_measure = first_measure
        for launch in plan.launches:
            try:
                if launch.primitive.kind is not Kind.MEASURES:
                    self._launch(plan, launch, registers, values)
                elif (next_measure := next_measure + 1) > len(measured):
                    measured.append(self._run(launch, registers, values))
                    if (values := plan.sizes.evaluate(given, measured)) is None:
                        return None
            except Problem as problem:
                raise blamed(problem, launch.origin) from None
            for register in launch.dead:
                registers[register] = None
        return registers, values

    def _run(self, launch: Launch, registers: list[Any], values: Values, *outputs: Any) -> Any:
        run, params = launch.primitive.run, dict(launch.params)
        for name in launch.symbolic:
            param = params[name]
            late = isinstance(param, Late)
            params[name] = param.of(self._signature.values) if late else evaluated(param, values)
        assert run is not None
        return run(self._backend, *[registers[each] for each in launch.inputs], *outputs, **params)

    def _launch(self, plan: Schedule, launch: Launch, registers: list[Any], values: Values) -> None:
        if launch.primitive.kind is Kind.RETURNS:
            made = self._run(launch, registers, values)
            made = made if isinstance(made, tuple) else (made,)
        else:
            made = [self._allocate(plan, output, values) for output in launch.outputs]
            self._run(launch, registers, values, *made)
        for output, array in zip(launch.outputs, made, strict=True):
            if output.register != NOTHING:
                registers[output.register] = self._watch(array)

    def _allocate(self, plan: Schedule, output: Output, values: Values) -> Array | None:
        if output.register == NOTHING:
            return None
        shape = evaluated(output.shape, values)
        if output.destination is None:
            return self._backend.empty(shape, output.dtype)
        return self._reserve(output.destination, plan.results[output.destination], values).reshape(
            shape
        )
