"""Calls of an op or a program: plain, as a batch, or as a job."""

import re
from functools import cached_property

from fastapi import FastAPI
from starlette.types import Receive, Scope, Send

from app.api.metrics import Metrics
from app.api.requests import accepted, continued_query, headers_of, raw_query
from app.api.routes.jobs import in_full
from app.api.transfers import Transfer, serve_admitted
from app.calls.options import Callee, CallOptions
from app.errors import Code, Problem
from app.ops import find_op
from app.service.calls import CallRun, refuse_keep
from app.service.service import Service
from app.service.threads import in_thread

_PATH = re.compile(r"/v1/(ops/[^/]+|programs/[^/]+(/[^/]+)?)")
_RESPOND_ASYNC = re.compile(r"(?i)(^|,)\s*respond-async\s*($|[,;])")
_TRUE = ("true", "1", "yes", "on", "t", "y")
_LONGEST_IDEMPOTENCY_KEY = 256
# What parsing a query costs for each input and output, in bytes that take as long to go through.
_BYTES_FOR_A_NAME = 128


def is_a_call(scope: Scope) -> bool:
    return scope["method"] == "POST" and _PATH.fullmatch(scope["path"]) is not None


def add_routes(api: FastAPI) -> None:
    """So that the router knows their methods. `openapi.add_calls` describes them."""
    for path in ("ops/{name}", "programs/{name}", "programs/{owner}/{name}"):
        api.add_route(f"/v1/{path}", Calls(api), ["POST"], include_in_schema=False)  # type: ignore[arg-type]


class Calls:
    """A plain ASGI application, which needs none of FastAPI's layers before it."""

    def __init__(self, api: FastAPI) -> None:
        self._api = api

    @cached_property
    def _parts(self) -> tuple[Service, Metrics]:
        return self._api.state.service, self._api.state.metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        _, _, kind, name = scope["path"].split("/", 3)
        scope["template"], scope["path_params"] = f"/v1/{kind}/{{name}}", {"name": name}
        service, metrics = self._parts
        call = _Call(service, metrics, scope, name, is_op=kind == "ops")
        await serve_admitted(service, call.serve, scope, receive, send)


class _Call:
    def __init__(
        self, service: Service, metrics: Metrics, scope: Scope, name: str, is_op: bool
    ) -> None:
        self._service, self._metrics, self._scope, self._name = service, metrics, scope, name
        self._owner, self._headers = scope["user"].name, headers_of(scope)
        self._op = find_op(name) if is_op else None
        # A label for each program would let users grow the metrics without bound.
        self._label = scope["op"] = self._op.name if self._op else "program"
        self._query = raw_query(scope)

    async def serve(self, transfer: Transfer) -> None:
        if rest := await transfer.rest_of_the_query():
            self._query = await in_thread(lambda: continued_query(self._scope, rest), len(rest))
        await (self.as_a_job if self.is_a_job else self.now)(transfer)

    @property
    def is_a_job(self) -> bool:
        asked = "prefer" in self._headers and bool(_RESPOND_ASYNC.search(self._headers["prefer"]))
        return asked and self._query.get("dry_run", "").lower() not in _TRUE

    async def _options(self) -> tuple[Callee, CallOptions]:
        accepted_format = accepted(self._scope)
        if self._op is not None:
            return self._op, CallOptions.of(self._op, self._query, accepted_format)
        program = await self._service.programs.find(self._owner, self._name)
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
        try:
            await transfer.send(reply)
        finally:
            self._metrics.count_reply(self._label, reply.timing)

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
