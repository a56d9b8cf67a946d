"""Calls of an op or a program: plain, as a batch, or as a job."""

import re

from fastapi import FastAPI
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from app.api.context import context_of
from app.api.requests import SERVICE_KEY, accepted, continued_query, raw_query
from app.api.routes.jobs import in_full
from app.api.transfers import QUERY_LENGTH_KEY, Transfer
from app.calls.options import Callee, CallOptions
from app.errors import Code, Problem
from app.ops import find_op
from app.service.calls import CallRun, refuse_keep
from app.service.service import Service
from app.service.threads import in_thread

_RESPOND_ASYNC = re.compile(r"(?i)(^|,)\s*respond-async\s*($|[,;])")
_TRUE = ("true", "1", "yes", "on", "t", "y")
_LONGEST_IDEMPOTENCY_KEY = 256
# What parsing a query costs for each input and output, in bytes that take as long to go through.
_BYTES_FOR_A_NAME = 128


def add_routes(api: FastAPI) -> None:
    """`openapi.add_calls` describes them, with a route for each op."""
    for path in ("programs/{owner}/{name}", "programs/{name}", "ops/{name}"):
        endpoint = _Endpoint(is_op=path.startswith("ops/"))
        # First, since the router tries its routes in order.
        api.routes.insert(0, Route(f"/v1/{path}", endpoint, methods=["POST"]))


class _Endpoint:
    """Plain ASGI, as a call has no parameter that FastAPI would have to resolve."""

    def __init__(self, is_op: bool) -> None:
        self._is_op = is_op

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call, transfer = _Call(scope, self._is_op), Transfer(scope, receive, send)
        with transfer.admission:
            if QUERY_LENGTH_KEY in transfer.context.headers:
                await call.read_the_rest_of_the_query(transfer)
            await (call.as_a_job if call.is_a_job else call.now)(transfer)


class _Call:
    def __init__(self, scope: Scope, is_op: bool) -> None:
        self._service: Service = scope[SERVICE_KEY]
        self._scope, context = scope, context_of(scope)
        self._name = "/".join(scope["path_params"].values())
        self._owner, self._headers = context.owner or "", context.headers
        self._op = find_op(self._name) if is_op else None
        # A label for each program would let users grow the metrics without bound.
        context.op = self._op.name if self._op else "program"
        self._query = raw_query(scope)

    async def read_the_rest_of_the_query(self, transfer: Transfer) -> None:
        rest = await transfer.rest_of_the_query()
        self._query = await in_thread(lambda: continued_query(self._scope, rest), len(rest))

    @property
    def is_a_job(self) -> bool:
        asked = "prefer" in self._headers and bool(_RESPOND_ASYNC.search(self._headers["prefer"]))
        return asked and self._query.get("dry_run", "").lower() not in _TRUE

    async def _options(self) -> tuple[Callee, CallOptions]:
        accepted_format = accepted(self._scope)
        if self._op is not None:
            return self._op, CallOptions.of(self._op, self._query, accepted_format)
        program = await self._service.programs.find(self._owner, self._name)
        program.check_steps(self._headers.get("gradwire-steps"))
        names = len(program.names.inputs) + len(program.names.outputs) + program.argument_count
        cost = _BYTES_FOR_A_NAME * names + sum(map(len, self._query.values()))
        return program, await in_thread(
            lambda: CallOptions.of(program, self._query, accepted_format), cost
        )

    async def now(self, transfer: Transfer) -> None:
        service, (_, options) = self._service, await self._options()
        call = CallRun(options, transfer.io, service.residents)
        service.devices.check_room(self._owner, options.device, call.residents)
        async with transfer.body(options.timeout) as body:
            reply = await call.answer(body)
        await call.commit()
        await transfer.send(reply)

    async def as_a_job(self, transfer: Transfer) -> None:
        service, key = self._service, self._headers.get("idempotency-key") or None
        if len(key or "") > _LONGEST_IDEMPOTENCY_KEY:
            detail = f"Idempotency-Key may have {_LONGEST_IDEMPOTENCY_KEY} characters at most"
            raise Problem(Code.INVALID_PARAMETER, detail, "Idempotency-Key")
        # First, since the program or a resident may have gone meanwhile.
        job = service.jobs.made_before(self._owner, key)
        if job is None:
            callee, options = await self._options()
            refuse_keep(options, "a job")
            transfer.io.admission.account.jobs.check(1)
            call = CallRun(options, transfer.io, service.residents)
            async with transfer.body() as body:
                prepared = await service.jobs.prepare(call, callee, self._query, body)
            job = await service.jobs.add(transfer.io, prepared, key)
        headers = {"location": f"/v1/jobs/{job.row.id}", "preference-applied": "respond-async"}
        await transfer.send_json(await in_full(service, job), 202, headers)
