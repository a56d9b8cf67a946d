"""What fills a user's storage, for the status page."""

import heapq
from collections.abc import Mapping

from fastapi import APIRouter, Request, Response

from app.api.openapi import taking
from app.api.requests import query_of, require_admin, service_of, user_of
from app.api.status import Kind, Storage, StorageQuery, StoredItem, Total
from app.service.residents import Entry
from app.tensors import name_of

router = APIRouter(tags=["server"])


def _form_of(entry: Entry) -> str:
    assert entry.resident is not None
    spec = entry.resident.spec
    return f"{name_of(spec.dtype)} {list(spec.shape)}"


@router.get("/v1/status/storage", openapi_extra=taking(StorageQuery))
async def storage(request: Request, response: Response) -> Storage:
    """One user's tensors, jobs and programs by size. An admin may name any user."""
    service, reader = service_of(request), user_of(request).name
    query = query_of(request, StorageQuery)
    owner, prefix = reader if query.owner is None else query.owner, query.prefix
    if owner != reader:
        require_admin(request, "see another user's storage")
    response.headers["Cache-Control"] = "no-store"

    # A damaged tensor is listed too, as it still takes room.
    tensors = {n: e for n, e in service.residents.group(owner, prefix).items() if not e.lost}
    jobs = {job.row.id: job for job in service.jobs.of(owner) if job.row.id.startswith(prefix)}
    programs = service.programs.of(owner)
    sizes: Mapping[Kind, dict[str, int]] = {
        "tensor": {name: entry.nbytes for name, entry in tensors.items() if entry.durable},
        "kept": {name: entry.nbytes for name, entry in tensors.items() if not entry.durable},
        "job": {name: job.bytes_held for name, job in jobs.items()},
        "program": {name: len(text) for name, text in programs.items() if name.startswith(prefix)},
    }
    # Not even an admin may read or delete another user's programs.
    kinds = [kind for kind in sizes if kind != "program" or owner == reader]
    rows = [(-size, kind, name) for kind in kinds for name, size in sizes[kind].items()]

    def item(kind: Kind, name: str) -> StoredItem:
        if kind == "job":
            detail = jobs[name].heading.name
        else:
            detail = "" if kind == "program" else _form_of(tensors[name])
        return StoredItem(kind=kind, name=name, detail=detail, bytes=sizes[kind][name])

    page = heapq.nsmallest(query.offset + query.limit, rows)[query.offset :]
    return Storage(
        totals={k: Total(count=len(each), bytes=sum(each.values())) for k, each in sizes.items()},
        items=[item(kind, name) for _, kind, name in page],
        matching=len(rows),
    )
