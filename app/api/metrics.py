"""Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from app.errors import Code
from app.service.moving import Timing
from app.service.service import Service

_SECONDS = (0.0001, 0.001, 0.01, 0.1, 1, 10, 100)


class Metrics:
    def __init__(self, service: Service) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._calls = Counter(
            "gradwire_calls",
            "Calls, by op and by error code or ok",
            ["op", "outcome"],
            registry=registry,
        )
        self._compute = Histogram(
            "gradwire_compute_seconds",
            "Time in the worker",
            ["op"],
            buckets=_SECONDS,
            registry=registry,
        )
        pools = service.devices.pools.values()
        for name, meaning, read in (
            (
                "queued_calls",
                "Calls that wait for a worker",
                lambda: sum(pool.waiting for pool in pools),
            ),
            ("workers_busy", "Workers that have a call", lambda: sum(pool.busy for pool in pools)),
            ("workers_live", "Workers that can compute", lambda: sum(pool.live for pool in pools)),
            (
                "worker_restarts",
                "Workers replaced since the start",
                lambda: sum(pool.restarts for pool in pools),
            ),
            (
                "buffer_bytes_in_use",
                "Bodies and replies in flight",
                lambda: service.buffers.allowance.used,
            ),
            (
                "buffer_bytes_idle",
                "Shared memory kept for reuse",
                lambda: service.buffers.idle_bytes,
            ),
        ):
            Gauge(f"gradwire_{name}", meaning, registry=registry).set_function(read)

    def count_reply(self, op: str, timing: Timing | None) -> None:
        self._calls.labels(op, "ok").inc()
        self._compute.labels(op).observe(timing.compute if timing else 0)

    def count_refusal(self, op: str, code: Code) -> None:
        self._calls.labels(op, code).inc()
