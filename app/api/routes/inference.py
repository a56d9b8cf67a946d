"""The Open Inference Protocol: each op, and each of the caller's programs, as a model."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response

import app as package
from app.api.context import context_of
from app.api.requests import query_of, service_of, user_of
from app.api.transfers import ENCODINGS, Transfer, TransferResponse
from app.calls.options import Callee
from app.calls.signatures import configuration_of, metadata_of
from app.errors import Code, Problem, excerpt
from app.formats.compression import Encoding
from app.formats.inference.header import LENGTH_HEADER
from app.formats.inference.writing import VERSION
from app.ops.record import Op
from app.schemas.models import (
    PLATFORM,
    IndexEntry,
    ModelConfiguration,
    ModelMetadata,
    ServerMetadata,
    StatisticsList,
)
from app.schemas.query import Strict
from app.service.inference import Framing, InferenceCall
from app.service.models import count_execution
from app.service.tensor_io import Timing
from app.service.threads import in_thread

Handler = TypeVar("Handler", bound=Callable[..., Any])

_EXTENSIONS = ["binary_tensor_data", "parameters", "model_configuration", "statistics"]
_BINARY = "application/octet-stream"
_COMPRESSIONS: tuple[Encoding, ...] = ("gzip", "deflate")
_RULED_OUT = re.compile(r"q=0(\.0*)?")

_ERROR = {
    "description": "A refusal or a failure",
    "content": {
        "application/json": {
            "schema": {"type": "object", "properties": {"error": {"type": "string"}}}
        }
    },
}
_PUBLIC: dict[str, Any] = {"openapi_extra": {"security": []}}
_EXAMPLE = {
    "inputs": [{"name": "x", "datatype": "FP32", "shape": [2, 2], "data": [1, 2, 3, 4]}],
    "parameters": {"axis": 0},
}
_BODIES = {
    "application/json": {"schema": {"type": "object"}},
    _BINARY: {"schema": {"type": "string", "format": "binary"}},
}
_INFERENCE = {
    "parameters": [
        {
            "name": LENGTH_HEADER,
            "in": "header",
            "description": "The length of the JSON, where binary tensors follow it.",
            "schema": {"type": "integer"},
        }
    ],
    "requestBody": {
        "required": True,
        "content": _BODIES | {"application/json": {"example": _EXAMPLE}},
    },
    "responses": {"200": {"description": "The outputs", "content": _BODIES}},
}

router = APIRouter(
    prefix="/v2", tags=["inference protocol"], responses={"4XX": _ERROR, "5XX": _ERROR}
)


def _model_route(method: str, suffix: str, **options: Any) -> Callable[[Handler], Handler]:
    def add(handler: Handler) -> Handler:
        router.add_api_route(f"/models/{{name}}{suffix}", handler, methods=[method], **options)
        versioned = f"/models/{{name}}/versions/{{version}}{suffix}"
        router.add_api_route(versioned, handler, methods=[method], include_in_schema=False)
        return handler

    return add


async def _model(request: Request, name: str) -> Callee:
    callee = await service_of(request).models.find(user_of(request).name, name)
    if (version := request.path_params.get("version", VERSION)) != VERSION:
        detail = f"{name} has no version {excerpt(version)}; each model has only version {VERSION}"
        raise Problem(Code.NOT_FOUND, detail)
    return callee


def _header_length(request: Request) -> int | None:
    text = request.headers.get(LENGTH_HEADER)
    if text is not None and not re.fullmatch(r"[0-9]{1,19}", text):
        detail = f"{LENGTH_HEADER} is {excerpt(text)}, but must be a number of bytes"
        raise Problem(Code.DAMAGED_BODY, detail)
    return None if text is None else int(text)


def _encoding_insisted_on(request: Request) -> Encoding | None:
    """Most HTTP libraries offer a list unasked, and packing numbers costs more than it saves."""
    header = request.headers.get("accept-encoding", "").lower().replace(" ", "")
    entries = [entry.partition(";") for entry in header.split(",")]
    welcome = {coding: not _RULED_OUT.fullmatch(quality) for coding, _, quality in entries}
    if len(welcome) > 1 and welcome.get("identity", welcome.get("*", True)):
        return None
    return next((coding for coding in _COMPRESSIONS if welcome.get(coding)), None)


@_model_route("POST", "/infer", response_class=Response, openapi_extra=_INFERENCE)
async def infer(request: Request, name: str) -> Response:
    """Call an op or a program. Its parameters or variables are the request's `parameters`."""
    callee, service, owner = await _model(request, name), service_of(request), user_of(request).name
    context_of(request.scope).op = callee.name if isinstance(callee, Op) else "program"
    query_of(request, Strict)
    framing = Framing(name, _header_length(request), _encoding_insisted_on(request))

    async def serve(transfer: Transfer) -> None:
        inference = InferenceCall(callee, framing, transfer.io, service.residents)
        with service.models.counting(owner, name) as statistics:
            service.devices.check_room(owner, "auto", {})
            async with transfer.body(encodings=(*ENCODINGS, "deflate")) as body:
                reply = await inference.answer(body)
            await inference.call.commit()
        count_execution(statistics, reply.timing or Timing())
        headers: dict[str, str] = {}
        if inference.header_length is not None:
            headers = {"content-type": _BINARY, LENGTH_HEADER: str(inference.header_length)}
        if framing.reply_encoding is not None:
            headers["content-encoding"] = framing.reply_encoding
        await transfer.send(reply, extra=headers)

    return TransferResponse(serve)


@router.get("")
async def server_metadata() -> ServerMetadata:
    return ServerMetadata(name=PLATFORM, version=package.__version__, extensions=_EXTENSIONS)


@router.get("/health/live", **_PUBLIC)
async def server_live() -> dict[str, bool]:
    """As `/healthz`."""
    return {"live": True}


@router.get("/health/ready", **_PUBLIC)
async def server_ready(request: Request) -> dict[str, bool]:
    """As `/readyz`."""
    service_of(request).check_ready()
    return {"ready": True}


@router.post("/repository/index")
async def list_models(request: Request) -> list[IndexEntry]:
    """The ops, and your programs."""
    service, reason = service_of(request), ""
    try:
        service.check_ready()
    except Problem as obstacle:
        reason = obstacle.detail
    return [
        IndexEntry(name=name, state="UNAVAILABLE" if reason else "READY", reason=reason)
        for name in service.models.names(user_of(request).name)
    ]


# Before the next route, which would take `stats` for a name.
@router.get("/models/stats")
async def statistics_of_all_models(request: Request) -> StatisticsList:
    models, owner = service_of(request).models, user_of(request).name
    return StatisticsList(model_stats=[models.statistics(owner, n) for n in models.names(owner)])


@_model_route("GET", "")
async def model_metadata(request: Request, name: str) -> ModelMetadata:
    """This route and those below it are also served under `/v2/models/{name}/versions/1`."""
    return await in_thread(partial(metadata_of, name, await _model(request, name)))


@_model_route("GET", "/ready")
async def model_ready(request: Request, name: str) -> dict[str, str | bool]:
    await _model(request, name)
    return {"name": name, **await server_ready(request)}


@_model_route("GET", "/config")
async def model_configuration(request: Request, name: str) -> ModelConfiguration:
    return await in_thread(partial(configuration_of, name, await _model(request, name)))


@_model_route("GET", "/stats")
async def model_statistics(request: Request, name: str) -> StatisticsList:
    """Of your own requests to `/infer`, since the server started."""
    await _model(request, name)
    statistics = service_of(request).models.statistics(user_of(request).name, name)
    return StatisticsList(model_stats=[statistics])


@router.api_route("/systemsharedmemory/{_:path}", methods=["GET", "POST"], include_in_schema=False)
@router.api_route("/cudasharedmemory/{_:path}", methods=["GET", "POST"], include_in_schema=False)
async def refuse_shared_memory() -> None:
    detail = "shared memory is not offered; PUT /v1/tensors/{name} leaves a tensor on the server"
    raise Problem(Code.NOT_FOUND, detail)


@router.post("/repository/models/{_:path}", include_in_schema=False)
async def refuse_loading() -> None:
    detail = "models are not loaded or unloaded; PUT and DELETE /v1/programs/{name} change them"
    raise Problem(Code.NOT_FOUND, detail)
