"""Runs a planned call."""

from collections.abc import Callable, Mapping

import numpy as np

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
    with np.errstate(all="ignore"), backend.session():
        step = _Step(plan, tensors, backend, place)
        plan.op.compute(step)
        return step.finish()


class _Step:
    def __init__(
        self, plan: Plan, tensors: Mapping[str, Array], backend: Backend, place: Place
    ) -> None:
        self.name = plan.op.name
        self.saved = None
        self.backend = backend
        self.params = plan.params
        self.inputs: dict[str, Array] = {}
        for name, array in tensors.items():
            is_value = plan.op.tensors[name].role is Role.VALUE
            self.inputs[name] = backend.upload(
                _as_dtype(name, array, plan.value_dtype) if is_value else array
            )
        self._plan = plan
        self._place = place
        self._results: dict[str, Array] = {}
        self._computed: dict[str, Array] = {}
        self._stand_ins: dict[str, Array] = {}

    def result(self, name: str, dtype: DType | None = None, open_size: int = 0) -> Array | None:
        if name not in self._plan.results:
            return None
        spec = self._plan.results[name].closed(open_size)
        self._results[name] = self._place(name, spec)
        self._computed[name] = self.backend.counterpart(self._results[name])
        if dtype is None or dtype == spec.dtype:
            return self._computed[name]
        self._stand_ins[name] = self.backend.empty(spec.shape, dtype)
        return self._stand_ins[name]

    def wants(self, name: str) -> bool:
        return name in self._plan.results

    def forward(self, name: str, array: Array) -> None:
        if (result := self.result(name)) is not None:
            self.backend.copy(array, result)

    def grad_out(self, shape: Shape, dtype: DType) -> Array | None:
        if GRAD_OUT not in self.inputs:
            return None
        grad = self.inputs[GRAD_OUT]
        check_grad_out(grad.shape, TensorSpec(dtype, shape))
        if not self._plan.wants_gradients:
            return None
        return converted(
            self.backend,
            converted(
                self.backend, grad, dtype if self._plan.out_dtype is None else self._plan.out_dtype
            ),
            dtype,
            shape,
        )

    def finish(self) -> dict[str, Array]:
        for name, stand_in in self._stand_ins.items():
            self.backend.copy(stand_in, self._computed[name])
        for name in self._plan.results:
            self.backend.download(self._computed[name], self._results[name])
        return {name: self._results[name] for name in self._plan.results}


def _as_dtype(name: str, array: Array, dtype: DType) -> Array:
    """Only a single number can differ from the call's dtype. It rounds, but never wraps."""
    if array.dtype == dtype:
        return array
    if is_float(dtype):
        return array.astype(np.float64).astype(dtype)
    number, limits = array.item(), np.iinfo(dtype)
    if not (limits.min <= number <= limits.max and number == int(number)):
        detail = f"{name} is {number}, which the call's dtype, {name_of(dtype)}, cannot hold"
        raise Problem(Code.INVALID_VALUE, detail, name)
    return np.array(int(number), dtype)
