"""Ops and programs under one list of names, and what each user's inferences on them took."""

import time
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from app.calls.options import Callee
from app.errors import Code, Problem, excerpt
from app.ops import OPS, find_op
from app.schemas.models import ModelStatistics
from app.service.programs import MAX_PROGRAMS, Programs
from app.service.tensor_io import Timing

# For each user. Past it, the model that was called longest ago is forgotten.
_MOST_COUNTED = 2 * MAX_PROGRAMS


class Models:
    def __init__(self, programs: Programs) -> None:
        self._programs = programs
        self._statistics = defaultdict[str, OrderedDict[tuple[str, int], ModelStatistics]](
            OrderedDict
        )

    def names(self, owner: str) -> list[str]:
        return sorted({*OPS, *self._programs.of(owner)})

    async def find(self, owner: str, name: str) -> Callee:
        """A program hides an op of its name, so that a new op breaks nobody."""
        if name in self._programs.of(owner):
            return await self._programs.find(owner, name)
        try:
            return find_op(name)
        except Problem:
            detail = f"there is no model {excerpt(name)}; POST /v2/repository/index lists them"
            raise Problem(Code.NOT_FOUND, detail) from None

    def statistics(self, owner: str, name: str) -> ModelStatistics:
        return self._statistics[owner].get(self._key(owner, name)) or ModelStatistics(name=name)

    @contextmanager
    def counting(self, owner: str, name: str) -> Iterator[ModelStatistics]:
        """Around one inference, which has failed if it raises."""
        own, key = self._statistics[owner], self._key(owner, name)
        statistics = own[key] = self.statistics(owner, name)
        own.move_to_end(key)
        if len(own) > _MOST_COUNTED:
            own.popitem(last=False)
        statistics.last_inference = time.time_ns() // 1_000_000
        started, outcome = time.perf_counter(), statistics.inference_stats.fail
        try:
            yield statistics
            outcome = statistics.inference_stats.success
        finally:
            outcome.add(time.perf_counter() - started)

    def _key(self, owner: str, name: str) -> tuple[str, int]:
        """Another program under the same name is another model."""
        return name, hash(self._programs.of(owner).get(name))


def count_execution(statistics: ModelStatistics, timing: Timing) -> None:
    statistics.inference_count += 1
    statistics.execution_count += 1
    durations = statistics.inference_stats
    durations.compute_input.add(timing.decode)
    durations.queue.add(timing.queue)
    durations.compute_infer.add(timing.compute)
    durations.compute_output.add(timing.encode)
