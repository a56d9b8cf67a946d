"""Storing programs. `calls.py` has the route that calls one."""

from collections.abc import Iterator

from fastapi import APIRouter, Request, Response

from app.api.listings import listing
from app.api.openapi import json_body, taking
from app.api.requests import query_of, service_of, user_of
from app.api.transfers import Transfer, TransferResponse
from app.calls.names import check_name
from app.calls.programs import MAX_PROGRAM_BYTES
from app.errors import Code, Problem, excerpt
from app.schemas.programs import ProgramSource
from app.schemas.query import Strict
from app.schemas.stored import ListQuery, ProgramList, ProgramSummary, ShareQuery

router = APIRouter(prefix="/v1/programs", tags=["programs"])

_EXAMPLE = {
    "inputs": ["x", "ids"],
    "steps": [
        {"name": "scaled", "op": "multiply", "inputs": {"a": "x", "b": "$scale"}},
        {"name": "pooled", "op": "segment_reduce", "inputs": {"x": "scaled", "segment_ids": "ids"}},
    ],
    "outputs": {"out": "pooled"},
}


@router.get("", response_model=ProgramList, openapi_extra=taking(ListQuery))
async def list_programs(request: Request) -> Response:
    """By owner and name. Of another user's, those that are shared."""
    reader, query = user_of(request).name, query_of(request, ListQuery)
    whose = reader if query.owner is None else query.owner

    def entries() -> Iterator[tuple[str, ProgramSummary]]:
        for summary in service_of(request).programs.visible(reader, whose, query.after):
            yield summary.name, summary

    return await listing(request, "programs", entries, query.limit)


@router.put(
    "/{name}",
    response_model=ProgramSummary,
    openapi_extra=taking(ShareQuery, json_body(ProgramSource, _EXAMPLE)),
)
async def store_program(request: Request, name: str) -> Response:
    """Check a graph of ops, and store it on disk."""
    shared = query_of(request, ShareQuery).share
    check_name(name, "a program")

    async def serve(transfer: Transfer) -> None:
        text = await transfer.small_body(MAX_PROGRAM_BYTES, Code.PROGRAM_TOO_LARGE)
        service, owner = service_of(request), user_of(request).name
        with transfer.io.admission.deadline.within(service.limits.default_timeout):
            program = await service.parser.parse(owner, name, text)
        await service.programs.put(owner, program, shared)
        await transfer.send_json(program.names.summary(name, shared))

    return TransferResponse(serve)


@router.get("/{name}", response_model=ProgramSource)
async def fetch_program(request: Request, name: str) -> Response:
    query_of(request, Strict)
    text = service_of(request).programs.text(user_of(request).name, name)
    return Response(text, media_type="application/json")


@router.get("/{owner}/{name}", response_model=ProgramSource)
async def fetch_shared_program(request: Request, owner: str, name: str) -> Response:
    return await fetch_program(request, f"{owner}/{name}")


@router.delete("/{owner}/{name}", status_code=204)
async def delete_shared_program(request: Request, owner: str, name: str) -> None:
    """Only its owner may."""
    if owner != user_of(request).name:
        raise Problem(Code.FORBIDDEN, f"only {excerpt(owner)} may delete that user's programs")
    await delete_program(request, name)


@router.delete("/{name}", status_code=204)
async def delete_program(request: Request, name: str) -> None:
    """Calls and jobs that are using it finish."""
    query_of(request, Strict)
    await service_of(request).programs.delete(user_of(request).name, name)
