"""Resident tensors."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fastapi import APIRouter, Request, Response

from app.api.listings import listing
from app.api.openapi import TENSORS_BODY, TENSORS_REPLY, taking
from app.api.requests import accepted, query_of, service_of, user_of
from app.api.transfers import Transfer, TransferResponse
from app.calls.names import check_name
from app.errors import Code, Problem, excerpt
from app.formats.common import Selection
from app.formats.reply import Format, FormatPreference
from app.pool.placement import HostTensor
from app.schemas.query import Strict
from app.schemas.stored import (
    DeleteGroupQuery,
    FetchQuery,
    PersistGroupQuery,
    PersistQuery,
    PostQuery,
    PutQuery,
    ResidentDescription,
    ResidentList,
    ResidentPage,
    TensorListQuery,
)
from app.service.residents import Entry, key_of
from app.service.tensor_io import Reply
from app.service.threads import BYTES_FOR_A_STEP, in_thread
from app.store.tensors import Key
from app.tensors import name_of

router = APIRouter(prefix="/v1/tensors", tags=["tensors"])


def _described(reader: str, owner: str, name: str, entry: Entry) -> ResidentDescription:
    assert entry.resident is not None
    spec = entry.resident.spec
    return ResidentDescription(
        name=name if owner == reader else f"{owner}/{name}",
        owner=owner,
        dtype=name_of(spec.dtype),
        shape=list(spec.shape),
        bytes=spec.nbytes,
        durable=entry.file is not None,
        shared=entry.shared,
        device=entry.resident.gpu or "cpu",
        ttl=entry.ttl,
    )


async def _all_described(owner: str, entries: Mapping[str, Entry]) -> list[ResidentDescription]:
    def describe() -> list[ResidentDescription]:
        return [_described(owner, owner, name, entry) for name, entry in entries.items()]

    return await in_thread(describe, len(entries) * BYTES_FOR_A_STEP)


@router.get("", response_model=ResidentPage, openapi_extra=taking(TensorListQuery))
async def list_tensors(request: Request) -> Response:
    """By owner and name. Of another user's, an admin sees all, and others those that are shared."""
    user, residents = user_of(request), service_of(request).residents
    query = query_of(request, TensorListQuery)
    if query.name is not None and (query.prefix or (query.owner, query.after) != (None, None)):
        detail = "name cannot go with prefix, owner or after; another user's tensor is owner/name"
        raise Problem(Code.INVALID_PARAMETER, detail, "name")
    whose, prefix = key_of(user.name if query.owner is None else query.owner, query.prefix)

    def found() -> Iterator[tuple[Key, Entry]]:
        if query.name is not None:
            entry = residents.look(user.name, query.name, admin=user.admin)
            yield key_of(user.name, query.name), entry
            return
        after = ("", "") if query.after is None else key_of(user.name, query.after)
        for owner in sorted(residents.owners) if whose == "*" else [whose]:
            private_too = owner == user.name or user.admin
            if query.complete:
                residents.refuse_lost(owner, prefix, private_too)
            yield from residents.listed(owner, prefix, after, private_too)

    def entries() -> Iterator[tuple[str, ResidentDescription]]:
        for key, entry in found():
            described = _described(user.name, *key, entry)
            yield described.name, described

    return await listing(request, "tensors", entries, query.limit)


def _group_named(reader: str, prefix: str) -> tuple[str, str]:
    """Its owner, and what its names begin with."""
    owner, start = key_of(reader, prefix)
    if not start:
        detail = "prefix is empty, which would mean every tensor; name a group, as in prefix=w."
        raise Problem(Code.INVALID_PARAMETER, detail, "prefix")
    return owner, start


@router.delete("", status_code=204, openapi_extra=taking(DeleteGroupQuery))
async def delete_tensors(request: Request) -> None:
    """Remove a group, all or none. An admin may name anyone's, as `owner/prefix`."""
    user = user_of(request)
    owner, prefix = _group_named(user.name, query_of(request, DeleteGroupQuery).prefix)
    if owner != user.name and not user.admin:
        raise Problem(Code.FORBIDDEN, f"only {excerpt(owner)} may delete that user's tensors")
    residents = service_of(request).residents
    if owner in residents.owners:
        await residents.delete_group(owner, prefix)


def _storing(
    request: Request,
    query: PutQuery,
    unnamed: str,
    name_them: Callable[[Mapping[str, HostTensor]], dict[str, HostTensor]],
    summarise: Callable[[list[ResidentDescription]], Any],
) -> Response:
    owner = user_of(request).name

    async def serve(transfer: Transfer) -> None:
        io, selection = transfer.io, Selection((unnamed,), None, columns=query.columns)
        async with transfer.body() as body:
            _, parts = await io.unpacked(await io.outlined(body, selection))
        if not parts:
            raise Problem(Code.MISSING_TENSOR, "the body holds no tensor")
        residents = service_of(request).residents
        named, arrived = name_them(parts), io.admission.arrived
        stored = await residents.store(owner, named, query.share, query.ttl, arrived)
        await transfer.send_json(summarise(await _all_described(owner, stored)))

    return TransferResponse(serve)


@router.post("", response_model=ResidentList, openapi_extra=taking(PostQuery, TENSORS_BODY))
async def store_tensors(request: Request) -> Response:
    """Store each tensor of the body under its name, on disk: all or none."""
    query = query_of(request, PostQuery)

    def prefixed(parts: Mapping[str, HostTensor]) -> dict[str, HostTensor]:
        return {check_name(query.prefix + name, "a tensor"): part for name, part in parts.items()}

    return _storing(request, query, "arr_0", prefixed, lambda all_: ResidentList(tensors=all_))


@router.put(
    "/{name:path}", response_model=ResidentDescription, openapi_extra=taking(PutQuery, TENSORS_BODY)
)
async def store_tensor(request: Request, name: str) -> Response:
    """Store the body's one tensor, on disk."""
    check_name(name, "a tensor")

    def only(parts: Mapping[str, HostTensor]) -> dict[str, HostTensor]:
        if len(parts) > 1:
            detail = f"the body holds {excerpt(list(parts))}, but PUT stores one tensor: pick it "
            raise Problem(Code.INVALID_VALUE, detail + "with columns=, or POST to /v1/tensors")
        return dict.fromkeys([name], *parts.values())

    return _storing(request, query_of(request, PutQuery), name, only, lambda all_: all_[0])


@router.get(
    "/{name:path}",
    response_class=Response,
    responses=TENSORS_REPLY,
    openapi_extra=taking(FetchQuery),
)
async def fetch_tensor(request: Request, name: str) -> Response:
    """As npy by default. One that another user shares is `owner/name`."""
    preference = FormatPreference(
        query_of(request, FetchQuery).format, accepted(request.scope) or Format.NPY
    )

    async def serve(transfer: Transfer) -> None:
        io, residents = transfer.io, service_of(request).residents
        resident = io.admission.own(residents.pin(user_of(request).name, name))
        tensors = {name.rpartition("/")[2]: resident}
        specs = dict.fromkeys(tensors, resident.spec)
        chosen = preference.choose(Format.NPY, specs, shares_rows=resident.spec.rank > 0)
        async with transfer.body():
            await io.bring_to_host(tensors)
            pieces = await io.framed(chosen, tensors)
        await transfer.send(Reply(chosen, pieces))

    return TransferResponse(serve)


@router.delete("/{name:path}", status_code=204)
async def delete_tensor(request: Request, name: str) -> None:
    """An admin may name anyone's, as `owner/name`. Calls that are using it finish."""
    query_of(request, Strict)
    user, residents = user_of(request), service_of(request).residents
    owner, slash, own_name = name.rpartition("/")
    if slash and owner != user.name and not user.admin:
        residents.find(user.name, name)
        raise Problem(Code.FORBIDDEN, f"{name} is shared for reading; only {owner} may delete it")
    await residents.delete(owner if slash else user.name, own_name)


@router.post(
    "/{name:path}/persist", response_model=ResidentDescription, openapi_extra=taking(PersistQuery)
)
async def persist_tensor(request: Request, name: str) -> Response:
    """Make a kept tensor durable, or with `as` make a durable copy of any that you can read."""
    query, owner = query_of(request, PersistQuery), user_of(request).name
    target = name.removeprefix(f"{owner}/") if query.copy_name is None else query.copy_name

    async def serve(transfer: Transfer) -> None:
        (described,) = await _persisted(request, transfer, query, {target: name})
        await transfer.send_json(described)

    return TransferResponse(serve)


@router.post("/persist", response_model=ResidentList, openapi_extra=taking(PersistGroupQuery))
async def persist_tensors(request: Request) -> Response:
    """Checkpoint a group, all or none: the values that its names had when this request arrived."""
    query, reader = query_of(request, PersistGroupQuery), user_of(request).name
    owner, prefix = _group_named(reader, query.prefix)
    whose = "" if owner == reader else f"{owner}/"
    start = whose + prefix if query.copy_name is None else query.copy_name
    if not whose and start != prefix and start.startswith(prefix):
        detail = f"as is {excerpt(start)}, so the copies would join the group {excerpt(prefix)}"
        raise Problem(Code.INVALID_PARAMETER, f"{detail}; let it begin with something else", "as")

    async def serve(transfer: Transfer) -> None:
        sources = {
            start + name.removeprefix(prefix): whose + name
            for name, entry in service_of(request).residents.group(owner, prefix).items()
            if not whose or entry.shared
        }
        if not sources:
            detail = f"no tensor's name begins with {excerpt(query.prefix)}"
            raise Problem(Code.TENSOR_NOT_FOUND, detail, "prefix")
        described = await _persisted(request, transfer, query, sources)
        await transfer.send_json(ResidentList(tensors=described))

    return TransferResponse(serve)


async def _persisted(
    request: Request, transfer: Transfer, query: PersistQuery, sources: Mapping[str, str]
) -> list[ResidentDescription]:
    """`sources` has, for each name that is to be durable, the tensor that gives its value."""
    owner, residents = user_of(request).name, service_of(request).residents
    admission, in_place = transfer.io.admission, query.copy_name is None
    entries = {target: residents.find(owner, source) for target, source in sources.items()}
    for target in sources:
        if in_place and "/" in target:
            raise Problem(Code.FORBIDDEN, f"{target} is not yours; make a copy with as=NAME")
        check_name(target, "a tensor", "as")
    tensors = {name: admission.own(residents.pin(owner, path)) for name, path in sources.items()}
    async with transfer.body():
        await transfer.io.bring_to_host({sources[name]: each for name, each in tensors.items()})
    if in_place:
        shared = {
            n for n, e in entries.items() if (e.shared if query.share is None else query.share)
        }
        changed = {
            name: tensors[name]
            for name, entry in entries.items()
            if not (entry.file and entry.shared == (name in shared) and entry.ttl is None)
        }
        if changed:
            entries |= await residents.persist(owner, changed, shared, entries)
    else:
        entries = await residents.store(owner, tensors, bool(query.share), None, admission.arrived)
    return await _all_described(owner, entries)
