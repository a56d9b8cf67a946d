"""The last minutes of calls, for the status page's charts."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cached_property

from app.api.context import RequestContext
from app.api.status import Chart, Moment

STEP_SECONDS = 2
STEPS = 150
# Latencies are counted in bins, so a step's size is bounded and a quantile is within 5%.
_BINS_TO_DOUBLE = 8
_SHORTEST = 1e-6


class _Step:
    def __init__(self) -> None:
        self.calls = self.failed = self.bytes_in = self.bytes_out = 0
        self.latencies: Counter[int] = Counter()

    def _quantile(self, share: float) -> float | None:
        left = share * self.latencies.total()
        for position, count in sorted(self.latencies.items()):
            if (left := left - count) <= 0:
                return round(2 ** (position / _BINS_TO_DOUBLE), 6)
        return None

    @cached_property
    def moment(self) -> Moment:
        """Only once the step is over."""
        return Moment(
            calls=self.calls,
            failed=self.failed,
            bytes_in=self.bytes_in,
            bytes_out=self.bytes_out,
            median_seconds=self._quantile(0.5),
            p95_seconds=self._quantile(0.95),
        )


_IDLE = _Step()


class History:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        # By user, with everyone's under None, and then by step number, the oldest first.
        self._steps: dict[str | None, dict[int, _Step]] = defaultdict(dict)

    def add(self, record: RequestContext) -> None:
        now = int(self._clock() / STEP_SECONDS)
        position = round(_BINS_TO_DOUBLE * math.log2(max(record.seconds, _SHORTEST)))
        for whose in {None, record.owner}:
            steps = self._steps[whose]
            if (step := steps.get(now)) is None:
                step = steps[now] = _Step()
                if len(steps) > STEPS + 1:
                    del steps[next(iter(steps))]
            step.bytes_in += record.bytes_in
            step.bytes_out += record.bytes_out
            if record.is_call:
                step.calls += 1
                if record.status < 400:
                    step.latencies[position] += 1
                else:
                    step.failed += 1

    def of(self, user: str | None) -> Chart:
        """Everyone's for None."""
        steps, now = self._steps[user], int(self._clock() / STEP_SECONDS)
        moments = [steps.get(number, _IDLE).moment for number in range(now - STEPS, now)]
        return Chart(step_seconds=STEP_SECONDS, steps=moments)
