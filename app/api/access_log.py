"""A request's line in the log."""

import logging

from app import logs
from app.api.context import RequestContext
from app.service.tensor_io import Timing

POLLED = (
    "/healthz",
    "/readyz",
    "/v2/health/live",
    "/v2/health/ready",
    "/v1/status",
    "/v1/status/storage",
)
# Even on those routes, an operator wants to see these.
_NOTABLE = (401, 403, 500)
_LONGEST_NAME = 300
_PHASES = [f"{phase}_ms" for phase in Timing._fields]


def log(context: RequestContext, ended: float) -> None:
    """`ended` is in seconds since 1970."""
    status = context.status
    if context.route in POLLED and status not in _NOTABLE:
        return
    fields = {
        "id": context.id,
        "user": context.owner,
        "client": context.client,
        "method": context.method,
        "route": context.route,
        "name": context.name[:_LONGEST_NAME] or None,
        "status": status,
        "code": context.code,
        "total_ms": round(1000 * context.seconds, 3),
    }
    for phase, seconds in zip(_PHASES, context.timing or (), strict=False):
        fields[phase] = round(1000 * seconds, 3)
    fields["bytes_in"], fields["bytes_out"] = context.bytes_in, context.bytes_out
    level = logging.INFO if status < 400 else logging.WARNING if status < 500 else logging.ERROR
    logs.REQUESTS.log(level, "request", extra={"fields": fields, "ended": ended})
