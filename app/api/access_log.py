"""What is known of a request once it has ended, and its line in the log."""

import logging
from typing import NamedTuple

from app import logs

# No reply could be given, or not all of it. The number is the one that nginx uses.
HUNG_UP = 499
# Stands for the route of a request that was refused before routing, or that matched none.
NO_ROUTE = "none"

_POLLED = ("/healthz", "/readyz", "/v2/health/live", "/v2/health/ready", "/v1/status")
# Even on those routes, an operator wants to see these.
_NOTABLE = (401, 403, 500)
_LONGEST_NAME = 300


class RequestRecord(NamedTuple):
    id: str
    # None if no valid key was given, or none was needed.
    user: str | None
    client: str | None
    method: str
    # The template, such as /v1/jobs/{job_id}, and what stood for its variables.
    route: str
    name: str
    # It called an op or a program, or made a job of that.
    is_call: bool
    status: int
    code: str | None
    seconds: float
    # The reply's Server-Timing header.
    phases: str
    bytes_in: int
    bytes_out: int


def log(record: RequestRecord, ended: float) -> None:
    """`ended` is in seconds since 1970."""
    status = record.status
    if record.route in _POLLED and status not in _NOTABLE:
        return
    fields = {
        "id": record.id,
        "user": record.user,
        "client": record.client,
        "method": record.method,
        "route": record.route,
        "name": record.name[:_LONGEST_NAME] or None,
        "status": status,
        "code": record.code,
        "total_ms": round(1000 * record.seconds, 3),
    }
    for phase in record.phases.split(", ") if record.phases else ():
        name, _, milliseconds = phase.partition(";dur=")
        fields[f"{name}_ms"] = float(milliseconds)
    fields["bytes_in"], fields["bytes_out"] = record.bytes_in, record.bytes_out
    level = logging.INFO if status < 400 else logging.WARNING if status < 500 else logging.ERROR
    logs.REQUESTS.log(level, "request", extra={"fields": fields, "ended": ended})
