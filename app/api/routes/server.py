"""What the server says of itself."""

import asyncio
import dataclasses
import json
from functools import cache
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from app.api.metrics import Metrics
from app.api.protocol import LONGEST_HEAD
from app.api.requests import service_of, user_of
from app.api.routes.status import status_of
from app.api.routes.users import limits_of
from app.api.status import StatusQuery
from app.calls.items import MAX_BATCH_ITEMS, MAX_BATCH_RESULTS
from app.calls.programs import MAX_PROGRAM_BYTES, MAX_PROGRAM_STEPS
from app.formats.arrow.framing import MOST_BATCHES
from app.formats.npz import LARGEST_DIRECTORY
from app.ops import OPS, find_op
from app.schemas.descriptions import LimitsDescription, OpDescription, OpList
from app.schemas.query import MAX_TIMEOUT
from app.service.jobs.manager import MAX_STORED_JOBS
from app.service.programs import MAX_PROGRAMS
from app.service.residents import MAX_TENSORS
from app.service.threads import in_thread
from app.tensors import MAX_RANK

router = APIRouter(tags=["server"])

_PUBLIC: dict[str, Any] = {"openapi_extra": {"security": []}}


@router.get("/v1/ops")
async def list_ops() -> OpList:
    return OpList(ops=[OpDescription.of(op) for op in OPS.values()])


@router.get("/v1/ops/{op}")
async def describe_op(op: str) -> OpDescription:
    return OpDescription.of(find_op(op))


@router.get("/v1/limits")
async def limits(request: Request) -> LimitsDescription:
    service = service_of(request)
    return LimitsDescription(
        **dataclasses.asdict(service.limits),
        max_unpacked_bytes=service.limits.max_body_bytes,
        max_rank=MAX_RANK,
        max_header_bytes=LONGEST_HEAD,
        max_arrow_batches=MOST_BATCHES,
        max_zip_directory_bytes=LARGEST_DIRECTORY,
        max_timeout=MAX_TIMEOUT,
        max_batch_items=MAX_BATCH_ITEMS,
        max_batch_results=MAX_BATCH_RESULTS,
        max_program_steps=MAX_PROGRAM_STEPS,
        max_program_bytes=MAX_PROGRAM_BYTES,
        max_programs=MAX_PROGRAMS,
        max_tensors=MAX_TENSORS,
        max_stored_jobs=MAX_STORED_JOBS,
        user=limits_of(service, user_of(request).name),
        user_name=user_of(request).name,
    )


_MAKING_THE_DOCUMENT = asyncio.Lock()


@cache
def _openapi_text(api: FastAPI) -> str:
    return json.dumps(api.openapi(), ensure_ascii=False, separators=(",", ":"))


@router.get("/openapi.json", include_in_schema=False)
async def openapi_document(request: Request) -> Response:
    """FastAPI's own route would make the document on the event loop, and encode it each time."""
    # Each request that came meanwhile would make it too, and together they would starve the loop.
    async with _MAKING_THE_DOCUMENT:
        text = await in_thread(lambda: _openapi_text(request.app))
    return Response(text, media_type="application/json")


@router.get("/healthz", **_PUBLIC)
async def health() -> dict[str, str]:
    """200 while the server process answers, however busy its workers are."""
    return {"status": "ok"}


@router.get("/readyz", **_PUBLIC)
async def readiness(request: Request) -> dict[str, str]:
    """200 once a worker can compute; 503 before that, and while the server drains."""
    service_of(request).check_ready()
    return {"status": "ready"}


@router.get("/metrics", response_class=Response)
async def prometheus_metrics(request: Request) -> Response:
    """An admin sees all. Others see the devices, and their own use."""
    metrics: Metrics = request.app.state.metrics
    status = status_of(request, StatusQuery.model_validate({"limit": 0}))
    return Response(metrics.exposition(status), media_type=CONTENT_TYPE_LATEST)
