"""The status page, and the one route that feeds it."""

import heapq
import time
from collections import Counter
from functools import cache
from itertools import islice
from pathlib import Path
from typing import get_args

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException

import app
from app.api.auth import PAGE_ASSETS
from app.api.hardware import model_of
from app.api.metrics import Metrics
from app.api.requests import query_of, service_of, user_of
from app.api.routes.jobs import described
from app.api.routes.users import usage_of, users_of
from app.api.status import DeviceStatus, Fill, MemoryStatus, Status
from app.errors import Problem
from app.schemas.query import Strict
from app.schemas.stored import UserUsage
from app.service.jobs import Job
from app.service.jobs.job import State
from app.service.service import Service

router = APIRouter(tags=["server"])

_UNFINISHED_JOBS_SHOWN = 40
_ENDED_JOBS_SHOWN = 8
# A limit this large stands for none.
_BOUNDLESS = 1 << 53

_PAGE = Path(__file__).parent.parent / "page"
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def status_of(request: Request) -> Status:
    """All that an admin may see, or else the devices and what is the user's own."""
    service, user = service_of(request), user_of(request)
    metrics: Metrics = request.app.state.metrics
    whose = None if user.admin else user.name
    roles = users_of(service) if user.admin else {user.name: False}
    users = [usage_of(service, *role) for role in roles.items()]
    jobs = service.jobs.of(whose)
    counts = Counter(map(service.jobs.state_of, jobs))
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
        users=users,
        job_counts={state: counts[state] for state in get_args(State)},
        jobs=[
            described(service, job, dict(islice(job.errors.items(), 1)))
            for job in _worth_showing(jobs)
        ],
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


def _worth_showing(jobs: list[Job]) -> list[Job]:
    unfinished = [job for job in jobs if job.row.ended is None]
    ended = (job for job in reversed(jobs) if job.row.ended is not None)
    latest = heapq.nlargest(_ENDED_JOBS_SHOWN, ended, key=lambda job: job.row.ended or 0)
    return unfinished[:_UNFINISHED_JOBS_SHOWN] + latest


@router.get("/v1/status")
async def status(request: Request, response: Response) -> Status:
    """What the status page shows. Who is no admin sees the devices, and only their own use."""
    query_of(request, Strict)
    response.headers["Cache-Control"] = "no-store"
    return status_of(request)


@cache
def _page_files() -> dict[str, tuple[bytes, str]]:
    return {
        path.name: (path.read_bytes(), _MEDIA_TYPES[path.suffix])
        for path in _PAGE.iterdir()
        if path.suffix in _MEDIA_TYPES
    }


@router.get(PAGE_ASSETS + "/{name}", include_in_schema=False)
async def page_file(name: str) -> Response:
    if name not in _page_files():
        raise HTTPException(404)
    content, media_type = _page_files()[name]
    return Response(content, headers=_PAGE_HEADERS, media_type=media_type)


@router.get("/", include_in_schema=False)
async def page() -> Response:
    return await page_file("index.html")
