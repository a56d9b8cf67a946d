"""What the server counts as it serves. No label takes a value that a request can choose."""

import time
from collections.abc import Iterable, Iterator
from functools import cache, partial
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.registry import Collector

from app.api import gauges
from app.api.access_log import POLLED
from app.api.backlog import Backlog
from app.api.context import RequestContext
from app.api.history import History
from app.api.status import Chart, Status
from app.service.service import Service

_SECONDS = (0.0001, 0.001, 0.01, 0.1, 1, 10, 100)
_FINE_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 100)
_METHODS = ("GET", "HEAD", "POST", "PUT", "DELETE")


@cache
def _labelled(metric: Counter | Histogram, *labels: object) -> Any:
    """`labels` checks its arguments anew each time."""
    return metric.labels(*labels)


class _Fixed(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


class Metrics:
    def __init__(self, service: Service) -> None:
        self.started = time.monotonic()
        self.backlog = Backlog()
        self._history = History()
        self._service = service
        # Only an admin sees what is in here.
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter = partial(Counter, namespace="gradwire", registry=registry)
        histogram = partial(Histogram, namespace="gradwire", registry=registry)
        self._calls = counter("calls", "Calls, by op and by error code or ok", ["op", "outcome"])
        self._user_calls = counter("user_calls", "Calls, ok or failed", ["user", "outcome"])
        self._requests = counter("requests", "HTTP requests", ["method", "route", "status"])
        self._received = counter("received_bytes", "Of request bodies")
        self._sent = counter("sent_bytes", "Of reply bodies")
        self._compute = histogram("compute_seconds", "Time in the worker", ["op"], buckets=_SECONDS)
        self._queue = histogram(
            "queue_seconds", "A call's wait for a worker", buckets=_FINE_SECONDS
        )
        self._latency = histogram(
            "request_seconds",
            "From a request's head to the end of its reply",
            ["method", "route"],
            buckets=_FINE_SECONDS,
        )

    def count(self, record: RequestContext) -> None:
        method = record.method if record.method in _METHODS else "other"
        if record.op is not None and (record.code or record.timing):
            _labelled(self._calls, record.op, record.code or "ok").inc()
        if record.op is not None and record.timing is not None:
            _labelled(self._compute, record.op).observe(record.timing.compute)
            self._queue.observe(record.timing.queue)
        _labelled(self._requests, method, record.route, record.status).inc()
        _labelled(self._latency, method, record.route).observe(record.seconds)
        self._received.inc(record.bytes_in)
        self._sent.inc(record.bytes_out)
        if record.is_call:
            outcome = "ok" if record.status < 400 else "failed"
            _labelled(self._user_calls, record.owner, outcome).inc()
        # The charts leave out the page's own files and polling, and what monitors ask for.
        if record.route.startswith(("/v1/", "/v2/")) and record.route not in POLLED:
            self._history.add(record)

    def chart(self, user: str | None) -> Chart:
        self.backlog.flush()
        return self._history.of(user)

    def exposition(self, status: Status) -> bytes:
        """What the user whom `status` was made for may see."""
        self.backlog.flush()
        return generate_latest(_Fixed(self._families(status)))

    def _families(self, status: Status) -> Iterator[Metric]:
        yield from gauges.for_anyone(status)
        if status.admin:
            yield from gauges.for_an_admin(status, self._service.buffers.idle_bytes)
            yield from self._registry.collect()
            return
        for family in self._user_calls.collect():
            family.samples = [s for s in family.samples if s.labels["user"] == status.user]
            yield family
