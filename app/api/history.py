"""The totals and the last minutes of calls, for the status page."""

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

    def add(self, record: RequestContext, latency_bin: int) -> None:
        self.bytes_in += record.bytes_in
        self.bytes_out += record.bytes_out
        if record.is_call:
            self.calls += 1
            if record.status < 400:
                self.latencies[latency_bin] += 1
            else:
                self.failed += 1

    def merge(self, other: "_Step") -> None:
        self.calls += other.calls
        self.failed += other.failed
        self.bytes_in += other.bytes_in
        self.bytes_out += other.bytes_out
        self.latencies.update(other.latencies)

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
        # The sum of the steps that have been dropped from there.
        self._earlier: dict[str | None, _Step] = defaultdict(_Step)

    def add(self, record: RequestContext) -> None:
        now = int(self._clock() / STEP_SECONDS)
        position = round(_BINS_TO_DOUBLE * math.log2(max(record.seconds, _SHORTEST)))
        for whose in {None, record.owner}:
            steps = self._steps[whose]
            if (step := steps.get(now)) is None:
                step = steps[now] = _Step()
                if len(steps) > STEPS + 1:
                    self._earlier[whose].merge(steps.pop(next(iter(steps))))
            step.add(record, position)

    def of(self, user: str | None) -> Chart:
        """Everyone's for None."""
        steps, now = self._steps[user], int(self._clock() / STEP_SECONDS)
        moments = [steps.get(number, _IDLE).moment for number in range(now - STEPS, now)]
        recent, total = _Step(), _Step()
        for number, step in steps.items():
            (recent if number >= now - STEPS else total).merge(step)
        total.merge(recent)
        total.merge(self._earlier[user])
        return Chart(
            step_seconds=STEP_SECONDS, steps=moments, recent=recent.moment, total=total.moment
        )
