"""The FastAPI application."""

import dataclasses
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import RedirectResponse
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

import app as package
from app.api import openapi
from app.api.access import DOCS_ASSETS, Gate
from app.api.calls import CallResponse
from app.api.front import Front
from app.api.metrics import Metrics
from app.api.problems import response_for
from app.api.protocol import LONGEST_HEAD
from app.errors import Code, Problem, excerpt
from app.formats.arrow.framing import MOST_BATCHES
from app.formats.npz import LARGEST_DIRECTORY
from app.ops import OPS, find_op
from app.schemas.calls import inputs_model
from app.schemas.descriptions import LimitsDescription, OpDescription, OpList
from app.schemas.query import MAX_TIMEOUT, query_model
from app.service.calls import Service
from app.tensors import MAX_RANK

_PUBLIC: dict[str, Any] = {"tags": ["server"], "openapi_extra": {"security": []}}


def create_app(service: Service, gate: Gate | None) -> FastAPI:
    """With no gate the application serves only to describe itself."""
    api: FastAPI = FastAPIOffline(
        title="gradwire",
        version=package.__version__,
        description=openapi.INTRODUCTION,
        static_url=DOCS_ASSETS,
        redoc_url=None,
        responses=openapi.PROBLEM_RESPONSES,
        generate_unique_id_function=lambda route: route.name,
    )
    if gate is not None:
        api.add_middleware(Front, gate=gate)
    metrics = Metrics(service)
    for name in OPS:
        query_model(name)
        inputs_model(name)

    # One route serves all ops. The OpenAPI document lists each under its own path.
    @api.post("/v1/ops/{op}", include_in_schema=False)
    async def call(request: Request) -> Response:
        return CallResponse(service, metrics, find_op(request.path_params["op"]), request)

    @api.get("/v1/ops", tags=["server"])
    async def list_ops() -> OpList:
        return OpList(ops=[OpDescription.of(op) for op in OPS.values()])

    @api.get("/v1/ops/{op}", tags=["server"])
    async def describe_op(op: str) -> OpDescription:
        return OpDescription.of(find_op(op))

    @api.get("/v1/limits", tags=["server"])
    async def limits() -> LimitsDescription:
        return LimitsDescription(
            **dataclasses.asdict(service.limits) | {"max_buffer_bytes": service.buffers.limit},
            max_unpacked_bytes=service.limits.max_body_bytes,
            max_rank=MAX_RANK,
            max_header_bytes=LONGEST_HEAD,
            max_arrow_batches=MOST_BATCHES,
            max_zip_directory_bytes=LARGEST_DIRECTORY,
            max_timeout=MAX_TIMEOUT,
        )

    @api.head("/healthz", include_in_schema=False)
    @api.get("/healthz", **_PUBLIC)
    async def health() -> dict[str, str]:
        """200 while the server process answers, however busy its workers are."""
        return {"status": "ok"}

    @api.head("/readyz", include_in_schema=False)
    @api.get("/readyz", **_PUBLIC)
    async def readiness() -> dict[str, str]:
        """200 once a worker can compute; 503 before that, and while the server drains."""
        service.check_ready()
        return {"status": "ready"}

    @api.get("/metrics", tags=["server"], response_class=Response)
    async def prometheus_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @api.get("/", include_in_schema=False)
    async def home() -> Response:
        return RedirectResponse("docs")

    @api.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        path = excerpt(request.scope["path"])
        if error.status_code != 405:
            return response_for(Problem(Code.NOT_FOUND, f"there is no route {path}; see /docs"))
        response = response_for(
            Problem(Code.METHOD_NOT_ALLOWED, f"{path} does not take {request.method}")
        )
        response.headers.update(error.headers or {})
        return response

    openapi.add_ops(api)
    return api
