"""What a run counts, from all its threads."""

import threading
from collections import Counter, defaultdict

WRONG, LOST, OTHER = "wrong answers", "acknowledged things lost", "other failures"
_FAILURES_SHOWN = 10


class Tally:
    def __init__(self):
        self.counts = defaultdict(Counter)
        self.failures = {WRONG: [], LOST: [], OTHER: []}
        self._lock = threading.Lock()

    def count(self, group, what, number=1):
        with self._lock:
            self.counts[group][what] += number

    def fail(self, kind, what):
        self.failures[kind].append(what)

    @property
    def passed(self):
        return not any(self.failures.values())

    def lines(self):
        for group, counts in sorted(self.counts.items()):
            yield f"{group}: {counts.total()}"
            yield from (f"  {what}: {number}" for what, number in counts.most_common())
        for kind, failures in self.failures.items():
            yield f"{kind}: {len(failures)}"
            yield from (f"  {what}" for what in failures[:_FAILURES_SHOWN])
