"""The route that feeds the status page."""

import math
import shutil
import time
from collections import Counter
from collections.abc import Callable
from itertools import islice
from typing import get_args

from fastapi import APIRouter, Request, Response

import app
from app.api.hardware import model_of
from app.api.metrics import Metrics
from app.api.openapi import taking
from app.api.requests import query_of, service_of, user_of
from app.api.routes.jobs import described
from app.api.routes.users import usage_of, users_of
from app.api.status import DeviceStatus, Fill, JobFilter, MemoryStatus, Status, StatusQuery
from app.errors import Problem
from app.schemas.stored import UserUsage
from app.service.jobs import Job
from app.service.jobs.job import State
from app.service.service import Service

router = APIRouter(tags=["server"])

_JOB_FILTERS: dict[JobFilter, Callable[[Job], bool]] = {
    "all": lambda job: True,
    "unfinished": lambda job: job.row.ended is None,
    "failures": lambda job: job.failed > 0,
    "succeeded": lambda job: job.row.state in ("done", "failed") and not job.failed,
    "cancelled": lambda job: job.row.state == "cancelled",
}
# A limit this large stands for none.
_BOUNDLESS = 1 << 53


def status_of(request: Request, query: StatusQuery) -> Status:
    """All that an admin may see, or else the devices and what is the user's own."""
    service, user = service_of(request), user_of(request)
    metrics: Metrics = request.app.state.metrics
    whose = None if user.admin else user.name
    roles = users_of(service) if user.admin else {user.name: False}
    users = [usage_of(service, *role) for role in roles.items()]
    jobs = service.jobs.of(whose)
    counts = Counter(map(service.jobs.state_of, jobs))
    listed = _listed(jobs, query)
    return Status(
        version=app.__version__,
        state=_state_of(service),
        uptime_seconds=int(time.monotonic() - metrics.started),
        user=user.name,
        admin=user.admin,
        devices=[
            DeviceStatus(
                name=name,
                model=model_of(name) if service.devices.on_this_machine else None,
                workers=pool.workers,
                live=pool.live,
                busy=pool.busy,
                restarts=pool.restarts,
                queued=pool.waiting,
            )
            for name, pool in service.devices.pools.items()
        ],
        memory=_memory_of_all(service, users) if user.admin else _memory_of(users[0]),
        disk=_disk_of(service) if user.admin else None,
        users=users,
        job_counts={state: counts[state] for state in get_args(State)},
        jobs_with_failures=sum(map(_JOB_FILTERS["failures"], jobs)),
        jobs=[
            described(service, job, dict(islice(job.errors.items(), 1)))
            for job in listed[query.offset : query.offset + query.limit]
        ],
        jobs_matching=len(listed),
        history=metrics.chart(whose),
    )


def _state_of(service: Service) -> str:
    try:
        service.check_ready()
    except Problem as problem:
        return problem.code
    return "ready"


def _fill(used: int, limit: int) -> Fill:
    return Fill(used=used, limit=limit if limit < _BOUNDLESS else None)


def _memory_of_all(service: Service, users: list[UserUsage]) -> MemoryStatus:
    buffers, kept = service.buffers.quota, service.accounts.totals.kept_bytes
    return MemoryStatus(
        buffers=_fill(buffers.used, buffers.limit),
        kept=_fill(kept.used, kept.limit),
        stored=Fill(used=sum(user.storage_bytes for user in users), limit=None),
    )


def _memory_of(user: UserUsage) -> MemoryStatus:
    return MemoryStatus(
        buffers=_fill(user.buffer_bytes, user.limits.max_buffer_bytes),
        kept=_fill(user.kept_bytes, user.limits.max_kept_bytes),
        stored=_fill(user.storage_bytes, user.limits.max_storage_bytes),
    )


def _listed(jobs: list[Job], query: StatusQuery) -> list[Job]:
    """The unfinished ones, the oldest first, and then the others, the last to end first."""
    wanted = _JOB_FILTERS[query.jobs]
    jobs = [job for job in jobs if query.owner in (None, job.row.owner) and wanted(job)]
    return sorted(jobs, key=lambda job: -(job.row.ended or math.inf))


def _disk_of(service: Service) -> Fill | None:
    try:
        total, _, free = shutil.disk_usage(service.state_folder)
    except OSError:
        # The page and the metrics are needed most when the disk has failed.
        return None
    return Fill(used=total - free, limit=total)


@router.get("/v1/status", openapi_extra=taking(StatusQuery))
async def status(request: Request, response: Response) -> Status:
    """What the status page shows. Who is no admin sees the devices, and only their own use."""
    response.headers["Cache-Control"] = "no-store"
    return status_of(request, query_of(request, StatusQuery))
