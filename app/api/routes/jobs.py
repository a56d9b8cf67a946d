"""Following, fetching and stopping jobs. A call with `Prefer: respond-async` makes one."""

import asyncio
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime

from fastapi import APIRouter, Request, Response

from app.api import problems
from app.api.listings import listing
from app.api.openapi import TENSORS_REPLY, taking
from app.api.requests import accepted, query_of, require_admin, service_of, user_of
from app.api.transfers import Transfer, TransferResponse
from app.errors import Code, Problem, excerpt
from app.formats.reply import FormatPreference
from app.schemas.query import Strict
from app.schemas.stored import MAX_WAIT, FetchQuery, JobDescription, JobList, ListQuery, WaitQuery
from app.service.jobs import Job
from app.service.service import Service

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])

_PLACE = re.compile(r"[0-9]{13}\.[0-9]{6}-.+")


def described(service: Service, job: Job, errors: Mapping[str, Problem]) -> JobDescription:
    row = job.row
    return JobDescription(
        id=row.id,
        owner=row.owner,
        name=job.heading.name,
        state=service.jobs.state_of(job),
        items=row.items,
        finished=job.finished,
        failed=job.failed,
        errors={item or "0": problems.described(problem) for item, problem in errors.items()},
        waiting_for=problems.described(job.obstacle) if job.obstacle else None,
        bytes=job.bytes_held,
        created=datetime.fromtimestamp(row.created, UTC),
        expires=datetime.fromtimestamp(row.ended + service.jobs.retention, UTC)
        if row.ended
        else None,
    )


async def in_full(service: Service, job: Job) -> JobDescription:
    return described(service, job, await service.jobs.errors_of(job))


def _managed(request: Request, job_id: str) -> Job:
    """An admin may follow and stop anyone's job, but not read its results."""
    user = user_of(request)
    return service_of(request).jobs.find(None if user.admin else user.name, job_id)


def _place_of(job: Job) -> str:
    """Its place among all jobs. Unlike its id alone, that still means something once it is gone."""
    return f"{job.row.created:020.6f}-{job.row.id}"


@router.get("", response_model=JobList, openapi_extra=taking(ListQuery))
async def list_jobs(request: Request) -> Response:
    """The oldest first."""
    service, own = service_of(request), user_of(request).name
    query = query_of(request, ListQuery)
    whose, after = query.owner, query.after or ""
    if whose not in (None, own):
        require_admin(request, "list other users' jobs")
    if query.after is not None and not _PLACE.fullmatch(after):
        detail = f"after is {excerpt(after)}, but must be the `next` of an earlier page"
        raise Problem(Code.INVALID_PARAMETER, detail, "after")

    def entries() -> Iterator[tuple[str, JobDescription]]:
        jobs = service.jobs.of(own if whose is None else None if whose == "*" else whose)
        for place, job in sorted({_place_of(job): job for job in jobs}.items()):
            if place > after:
                yield place, described(service, job, job.errors)

    return await listing(request, "jobs", entries, query.limit)


@router.get("/{job_id}", response_model=JobDescription, openapi_extra=taking(WaitQuery))
async def describe_job(request: Request, job_id: str) -> Response | JobDescription:
    service, job = service_of(request), _managed(request, job_id)
    seconds = min(query_of(request, WaitQuery).wait, MAX_WAIT)
    if not seconds or job.over.is_set() or service.draining:
        return await in_full(service, job)

    async def wait(transfer: Transfer) -> None:
        end = time.monotonic() + seconds
        async with transfer.body(2 * MAX_WAIT):
            while not (job.over.is_set() or service.draining) and time.monotonic() < end:
                with suppress(TimeoutError):
                    await asyncio.wait_for(job.over.wait(), min(end - time.monotonic(), 1))
        await transfer.send_json(await in_full(service, job))

    return TransferResponse(wait)


@router.get(
    "/{job_id}/result",
    response_class=Response,
    responses=TENSORS_REPLY,
    openapi_extra=taking(FetchQuery),
)
async def fetch_result(request: Request, job_id: str) -> Response:
    """The tensors of the items that succeeded, by default in the format that the call asked for."""
    jobs = service_of(request).jobs
    preference = FormatPreference(query_of(request, FetchQuery).format, accepted(request.scope))

    async def serve(transfer: Transfer) -> None:
        job = jobs.find(user_of(request).name, job_id)
        async with transfer.body():
            reply = await jobs.result(job, preference, transfer.io)
        await transfer.send(reply)

    return TransferResponse(serve)


@router.post("/{job_id}/cancel")
async def cancel_job(request: Request, job_id: str) -> JobDescription:
    """Stop it, and keep the items that have finished. One that has ended stays as it is."""
    query_of(request, Strict)
    service, job = service_of(request), _managed(request, job_id)
    await service.jobs.cancel(job)
    return await in_full(service, job)


@router.delete("/{job_id}", status_code=204)
async def delete_job(request: Request, job_id: str) -> None:
    """Stop it and remove it."""
    query_of(request, Strict)
    await service_of(request).jobs.delete(_managed(request, job_id))
