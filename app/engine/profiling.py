"""`debug=profile`: runs a call, and adds a table of its launches to the results."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from app.engine.execution import Run, execute
from app.engine.planning import PROFILE, Plan
from app.engine.schedule import Launch
from app.graph.core import RESHAPE
from app.kernels.interface import Backend, Place
from app.tensors import BOOLEAN, Array, TensorSpec

# As the columns of `PROFILE`.
_Row = tuple[str, str, float, int]


def profiled(
    plan: Plan, tensors: Mapping[str, Array], backend: Backend, place: Place
) -> dict[str, Array]:
    rows: list[_Row] = []
    results = execute(plan, tensors, backend, place, partial(_TimedRun, rows))
    for number, (name, spec) in enumerate(PROFILE.items()):
        column = np.array([row[number] for row in rows], spec.dtype.type)
        results[name] = place(name, TensorSpec.of(column))
        results[name][...] = column
    return results


class _TimedRun(Run):
    def __init__(self, rows: list[_Row], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._rows = rows

    def call(self, launch: Launch, outputs: Sequence[Array | None]) -> Any:
        self._wait()
        started = time.perf_counter()
        made = super().call(launch, outputs)
        self._wait()
        seconds = time.perf_counter() - started
        arrays = [self.registers[each] for each in set(launch.inputs)]
        arrays += [*outputs, *(made if isinstance(made, tuple) else [made])]
        nbytes = 0 if launch.primitive is RESHAPE else sum(getattr(x, "nbytes", 0) for x in arrays)
        self._rows.append((launch.primitive.name, ", ".join(launch.steps), seconds, nbytes))
        return made

    def _wait(self) -> None:
        """A GPU's kernels run behind the host, and a copy from it waits for them."""
        self._backend.fetch(self._backend.empty((1,), BOOLEAN))
