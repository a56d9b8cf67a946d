"""Runs a planned call."""

import math
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

import numpy as np

from app.engine.graph import Number, Slot, blaming
from app.engine.instructions import Instruction, spec_of
from app.engine.planning import Plan
from app.errors import Code, Problem
from app.kernels.interface import Backend
from app.ops.checks import check_grad_out, converted
from app.ops.record import GRAD_OUT, Role
from app.tensors import Array, DType, Shape, TensorSpec, is_float, name_of

# Gives the memory for a result, by its name.
Place = Callable[[str, TensorSpec], Array]


def execute(
    plan: Plan, tensors: Mapping[str, Array], backend: Backend, place: Place
) -> dict[str, Array]:
    """`tensors` are contiguous, aligned and in native byte order. None of them is changed."""
    with (
        np.errstate(all="ignore"),
        backend.session(),
        closing(_Run(plan, tensors, backend, place)) as run,
    ):
        for instruction, dead in zip(plan.instructions, plan.dead, strict=True):
            with blaming(instruction.blame):
                _Step(instruction, run).compute()
            for slot in dead:
                run.live.pop(slot, None)
        return run.finish()


class _Run:
    """The tensors of one call. None is changed once it is made, so they may share memory."""

    def __init__(
        self, plan: Plan, tensors: Mapping[str, Array], backend: Backend, place: Place
    ) -> None:
        self.plan = plan
        self.backend = backend
        self.specs = dict(plan.specs)
        self.live: dict[Slot, Array] = {}
        self._given = tensors
        self._place = place
        self._watched: list[tuple[int, Slot]] = []
        self._results: dict[str, tuple[Array, Array]] = {}

    def read(self, slot: Slot) -> Array:
        if slot not in self.live:
            assert not slot.step
            self.live[slot] = array = self.backend.upload(self._given[slot.name])
            if array.dtype.kind in "iu":
                # So that checks, steps and gradients go over an index once.
                self._watched.append((id(self), slot))
                self.backend.memos.watch(self._watched[-1], array)
        return self.live[slot]

    def on_host(self, slot: Slot) -> Array:
        given = None if slot.step else self._given[slot.name]
        return given if isinstance(given, np.ndarray) else self.backend.fetch(self.read(slot))

    def bind(self, slot: Slot, array: Array) -> Array:
        self.live[slot], self.specs[slot] = array, TensorSpec.of(array)
        return array

    def make(self, slot: Slot, spec: TensorSpec) -> Array:
        name = self.plan.destinations.get(slot)
        if name is None:
            return self.bind(slot, self.backend.empty(spec.shape, spec.dtype))
        placed = self._place(name, spec)
        self._results[name] = self.backend.counterpart(placed), placed
        return self.bind(slot, self._results[name][0])

    def close(self) -> None:
        for key in self._watched:
            self.backend.memos.forget(key)

    def finish(self) -> dict[str, Array]:
        for name in self.plan.results:
            self.backend.download(*self._results[name])
        return {name: self._results[name][1] for name in self.plan.results}


class _Unread:
    """Stands in for an input whose values are gone, and fails loudly if they are asked for."""

    def __init__(self, shape: Shape, dtype: DType) -> None:
        self.shape, self.dtype, self.ndim, self.size = shape, dtype, len(shape), math.prod(shape)

    def __len__(self) -> int:
        return self.shape[0]


class _Step:
    def __init__(self, instruction: Instruction, run: _Run) -> None:
        self._instruction, self._run = instruction, run
        self._rule = instruction.rule or instruction.rule_for(run.specs)
        self._specs = self._rule.forward | self._rule.gradients
        self._stand_ins: list[tuple[Array, Array]] = []
        self.name, self.params, self.backend = instruction.name, instruction.params, run.backend
        if run.plan.late is not None and self.name in run.plan.late.params:
            self.params = {**self.params, **run.plan.late.params[self.name]}
        self.saved = None if instruction.saved is None else run.read(instruction.saved)
        self.inputs = {name: self._input(name) for name in instruction.inputs}

    def _input(self, name: str) -> Any:
        source, run = self._instruction.inputs[name], self._run
        spec = spec_of(source, run.specs)
        is_value = self._instruction.op.tensors[name].role is Role.VALUE
        dtype = self._rule.value_dtype if is_value else spec.dtype
        if name in self._instruction.unread:
            return _Unread(spec.shape, dtype)
        if isinstance(source, Slot) and spec.dtype == dtype:
            return run.read(source)
        if isinstance(source, Number) and source.variable and run.plan.late is not None:
            source = run.plan.late.numbers[source.variable]
        number = source.as_array() if isinstance(source, Number) else run.on_host(source)
        return self.backend.upload(_as_dtype(name, number, dtype))

    def compute(self) -> None:
        self._instruction.op.compute(self)
        for stand_in, result in self._stand_ins:
            self.backend.copy(stand_in, result)

    def wants(self, name: str) -> bool:
        return name in self._instruction.results

    def result(self, name: str, dtype: DType | None = None, open_size: int = 0) -> Array | None:
        if not self.wants(name):
            return None
        spec = self._specs[name].closed(open_size)
        result = self._run.make(self._instruction.results[name], spec)
        if dtype is None:
            dtype = self._rule.value_dtype if name in self._rule.gradients else spec.dtype
        if dtype == spec.dtype:
            return result
        self._stand_ins.append((self.backend.empty(spec.shape, dtype), result))
        return self._stand_ins[-1][0]

    def forward(self, name: str, array: Array) -> None:
        if not self.wants(name):
            return
        slot, spec = self._instruction.results[name], self._specs[name]
        as_it_is = TensorSpec.of(array) == spec and array.flags.c_contiguous
        if as_it_is and slot not in self._run.plan.destinations:
            self._run.bind(slot, array)
        else:
            self.backend.copy(array, self._run.make(slot, spec))

    def grad_out(self, shape: Shape, dtype: DType) -> Array | None:
        if GRAD_OUT not in self.inputs:
            return None
        grad, out = self.inputs[GRAD_OUT], self._rule.forward.get("out")
        check_grad_out(grad.shape, TensorSpec(dtype, shape))
        if out is None:
            return converted(self.backend, grad, dtype, shape)
        if not any(map(self.wants, self._rule.gradients)):
            return None
        return converted(self.backend, converted(self.backend, grad, out.dtype), dtype, shape)


def _as_dtype(name: str, array: Array, dtype: DType) -> Array:
    """Only a single number can differ from the call's dtype. It rounds, but never wraps."""
    if array.dtype == dtype:
        return array
    if is_float(dtype):
        return array.astype(np.float64).astype(dtype)
    number = array.item()
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if not (least <= number <= most and number == int(number)):
        detail = f"{name} is {number}, which the call's dtype, {name_of(dtype)}, cannot hold"
        raise Problem(Code.INVALID_VALUE, detail, name)
    return np.array(int(number), dtype)
