"""The metrics that are read from the server's state when they are asked for."""

from collections.abc import Iterable, Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from app import logs
from app.api.status import Status

# Each is a metric's name, the field that it shows, and its meaning.
_OF_ALL_DEVICES = (
    ("queued_calls", "queued", "Calls that wait for a worker"),
    ("workers_busy", "busy", "Workers that have a call"),
    ("workers_live", "live", "Workers that can compute"),
    ("worker_restarts", "restarts", "Workers replaced since the start"),
)
_OF_A_DEVICE = (
    ("device_workers", "workers", "Workers that the device should have"),
    ("device_workers_live", "live", "Workers that can compute"),
    ("device_workers_busy", "busy", "Workers that have a call"),
    ("device_queued_calls", "queued", "Calls that wait for a worker"),
    ("device_worker_restarts_total", "restarts", "Workers replaced since the start"),
)
_OF_A_USER = (
    ("user_compute_seconds_total", "compute_seconds", "Time in workers, jobs included"),
    ("user_calls_in_flight", "calls", "Requests that move tensors"),
    ("user_queued_calls", "queued", "Calls and chunks of items that wait for a worker"),
    ("user_running_calls", "running", "Calls and chunks of items in a worker"),
    ("user_unfinished_jobs", "jobs", "Jobs that are queued or running"),
    ("user_buffer_bytes", "buffer_bytes", "Bodies and replies in flight"),
    ("user_kept_bytes", "kept_bytes", "What keep has made"),
    ("user_stored_bytes", "storage_bytes", "Tensors, programs and jobs on disk"),
)


def _single(name: str, meaning: str, value: float) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    return kind(f"gradwire_{name}", meaning, value)


def _labelled(name: str, meaning: str, label: str, values: Iterable[tuple[str, float]]) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"gradwire_{name}", meaning, labels=[label])
    for key, value in values:
        family.add_metric([key], value)
    return family


def for_anyone(status: Status) -> Iterator[Metric]:
    for name, field, meaning in _OF_ALL_DEVICES:
        yield _single(name, meaning, sum(getattr(each, field) for each in status.devices))
    for name, field, meaning in _OF_A_DEVICE:
        values = ((each.name, getattr(each, field)) for each in status.devices)
        yield _labelled(name, meaning, "device", values)
    for name, field, meaning in _OF_A_USER:
        values = ((each.name, getattr(each, field)) for each in status.users)
        yield _labelled(name, meaning, "user", values)
    limits = ((each.name, each.limits.max_storage_bytes) for each in status.users)
    yield _labelled("user_stored_bytes_limit", "The user's storage quota", "user", limits)


def for_an_admin(status: Status, idle_bytes: int) -> Iterator[Metric]:
    buffers, kept, stored = status.memory.buffers, status.memory.kept, status.memory.stored
    yield _labelled("jobs", "Jobs that the server holds", "state", status.job_counts.items())
    yield _single("buffer_bytes_in_use", "Bodies and replies in flight", buffers.used)
    yield _single("buffer_bytes_limit", "The most that may be in flight", buffers.limit or 0)
    yield _single("buffer_bytes_idle", "Shared memory kept for reuse", idle_bytes)
    yield _single("kept_bytes", "What keep has made", kept.used)
    yield _single("kept_bytes_limit", "The most that may be kept", kept.limit or 0)
    yield _single("stored_bytes", "Tensors, programs and jobs on disk", stored.used)
    if disk := status.disk:
        free = (disk.limit or 0) - disk.used
        yield _single("disk_free_bytes", "Free space on the state folder's disk", free)
    yield _single("log_lines_dropped_total", "Lines that stderr did not take", logs.dropped_lines())
