"""Calls of an op or a program: plain, as a batch, or as a job."""

import re

from fastapi import FastAPI, Request, Response

from app.api.metrics import Metrics
from app.api.requests import accepted, raw_query, service_of, user_of
from app.api.routes.jobs import described
from app.api.transfers import Transfer, Transferring
from app.errors import Code, Problem
from app.ops import find_op
from app.ops.record import Op
from app.schemas.calls import Callee, Order
from app.service.calls import CallInFlight, refuse_keep

_RESPOND_ASYNC = re.compile(r"(?i)(^|,)\s*respond-async\s*($|[,;])")
_LONGEST_IDEMPOTENCY_KEY = 256


def add_routes(api: FastAPI) -> None:
    """As plain Starlette routes, which cost less. `openapi.add_calls` describes them."""
    api.add_route("/v1/ops/{name}", _call_op, ["POST"], include_in_schema=False)
    api.add_route("/v1/programs/{name}", _call_program, ["POST"], include_in_schema=False)


async def _call_op(request: Request) -> Response:
    return _calling(request, find_op(request.path_params["name"]))


async def _call_program(request: Request) -> Response:
    programs = service_of(request).programs
    return _calling(request, programs.find(user_of(request).name, request.path_params["name"]))


def _calling(request: Request, callee: Callee) -> Response:
    # A label for each program would let users grow the metrics without bound.
    label = request.scope["op"] = callee.name if isinstance(callee, Op) else "program"
    metrics: Metrics = request.app.state.metrics
    service, query = service_of(request), raw_query(request)
    order = Order.of(callee, query, accepted(request))

    async def call_now(transfer: Transfer) -> None:
        call = CallInFlight(order, transfer.mover, service.residents)
        service.devices.check_room(user_of(request).name, order.device, call.residents)
        async with transfer.body(order.timeout) as body:
            reply = await call.answer(body)
        await call.commit()
        metrics.count_reply(label, reply.timing)
        await transfer.send(reply)

    async def make_a_job(transfer: Transfer) -> None:
        key = request.headers.get("idempotency-key") or None
        if len(key or "") > _LONGEST_IDEMPOTENCY_KEY:
            detail = f"Idempotency-Key may have {_LONGEST_IDEMPOTENCY_KEY} characters at most"
            raise Problem(Code.INVALID_PARAMETER, detail, "Idempotency-Key")
        refuse_keep(order, "a job")
        job = service.jobs.made_before(user_of(request).name, key)
        if job is None:
            transfer.mover.admission.account.jobs.check(1)
            call = CallInFlight(order, transfer.mover, service.residents)
            async with transfer.body() as body:
                prepared = await service.jobs.prepare(call, callee, query, body)
            job = await service.jobs.add(transfer.mover, prepared, key)
        headers = {"location": f"/v1/jobs/{job.row.id}", "preference-applied": "respond-async"}
        await transfer.send_json(described(service, job), 202, headers)

    as_job = any(map(_RESPOND_ASYNC.search, request.headers.getlist("prefer")))
    return Transferring(request, make_a_job if as_job and not order.dry_run else call_now)
