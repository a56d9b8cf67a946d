"""An admin's routes: who uses what, stopping them, and their limits."""

import dataclasses

from fastapi import APIRouter, Request, Response
from pydantic import ValidationError

from app.api.openapi import json_body, taking
from app.api.requests import query_of, require_admin, service_of, user_of
from app.api.transfers import Transfer, TransferResponse
from app.calls.query import reason_of
from app.errors import Code, Problem, excerpt
from app.schemas.descriptions import UserLimitsDescription
from app.schemas.query import Strict
from app.schemas.stored import LimitChanges, Stopped, StopQuery, Usage, UserUsage
from app.service.service import Service
from app.store.keys import LOCAL_USER

router = APIRouter(prefix="/v1", tags=["users"])

_LONGEST_BODY = 1 << 12


def limits_of(service: Service, name: str) -> UserLimitsDescription:
    return UserLimitsDescription(**dataclasses.asdict(service.accounts[name].limits))


def users_of(service: Service) -> dict[str, bool]:
    """All who have had a key, and whether each is an admin now."""
    users = {key.owner: key.admin and not key.revoked for key in service.keys.records()}
    return users or {LOCAL_USER.name: LOCAL_USER.admin}


def usage_of(service: Service, name: str, admin: bool) -> UserUsage:
    account, pools = service.accounts[name], service.devices.pools.values()
    queued, running = map(sum, zip(*(pool.load_of(name) for pool in pools), strict=True))
    return UserUsage(
        name=name,
        admin=admin,
        compute_seconds=sum(pool.compute_seconds.get(name, 0) for pool in pools),
        calls=account.calls.used,
        queued=queued,
        running=running,
        jobs=account.jobs.used,
        buffer_bytes=account.buffers.used,
        kept_bytes=account.kept.used,
        storage_bytes=account.storage.used,
        limits=limits_of(service, name),
    )


def _check_known(service: Service, name: str) -> None:
    if name not in users_of(service):
        detail = f"no key was ever made for {excerpt(name)}; GET /v1/usage lists the users"
        raise Problem(Code.USER_NOT_FOUND, detail)


@router.get("/usage")
async def usage(request: Request) -> Usage:
    """Compute, queue and storage for each user."""
    require_admin(request, "see what users use")
    query_of(request, Strict)
    service = service_of(request)
    return Usage(users=[usage_of(service, *user) for user in users_of(service).items()])


@router.delete("/users/{name}/calls", openapi_extra=taking(StopQuery))
async def stop_user(request: Request, name: str) -> Stopped:
    """Stop the user's calls in flight, and cancel their jobs. They can make new ones."""
    require_admin(request, "stop a user's calls")
    _check_known(service := service_of(request), name)
    calls, jobs = await service.stop_user(name, query_of(request, StopQuery).jobs)
    return Stopped(calls=calls, jobs=jobs)


@router.get("/users/{name}/limits")
async def user_limits(request: Request, name: str) -> UserLimitsDescription:
    if name != user_of(request).name:
        require_admin(request, "see another user's limits")
    query_of(request, Strict)
    _check_known(service := service_of(request), name)
    return limits_of(service, name)


@router.put(
    "/users/{name}/limits",
    response_model=UserLimitsDescription,
    openapi_extra=taking(Strict, json_body(LimitChanges, {"max_calls": 16})),
)
async def set_user_limits(request: Request, name: str) -> Response:
    """A limit that is left out stays, and `null` brings back its default."""
    require_admin(request, "set limits")
    query_of(request, Strict)
    _check_known(service := service_of(request), name)

    async def serve(transfer: Transfer) -> None:
        changes = _changes(await transfer.small_body(_LONGEST_BODY))
        await service.accounts.set_limits(name, changes.model_dump(exclude_unset=True))
        await transfer.send_json(limits_of(service, name))

    # Not counted, or an admin's limit of 0 calls could never be lifted.
    return TransferResponse(serve, counted=False)


def _changes(text: bytes) -> LimitChanges:
    try:
        return LimitChanges.model_validate_json(text)
    except ValidationError as error:
        fault = error.errors()[0]
    if not fault["loc"]:
        detail = f'the body must be a JSON object such as {{"max_calls": 16}}: {fault["msg"]}'
        raise Problem(Code.DAMAGED_BODY, detail)
    name = str(fault["loc"][0])[:80]
    if fault["type"] == "extra_forbidden":
        detail = f"there is no limit {name}; there are {', '.join(LimitChanges.model_fields)}"
        raise Problem(Code.UNKNOWN_PARAMETER, detail, name)
    detail = f"{name} is {excerpt(fault['input'])}, but {reason_of(fault['msg'])}"
    raise Problem(Code.INVALID_PARAMETER, detail, name)
