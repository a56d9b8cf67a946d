"""What every request passes through: an id, authentication, errors as replies, and the log.

Plain ASGI, since Starlette's middleware class halves the throughput and hides disconnects.
"""

import asyncio
import logging
import time
from contextlib import suppress
from functools import partial

from fastapi import FastAPI
from fastapi.middleware.asyncexitstack import AsyncExitStackMiddleware
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.types import Message, Receive, Scope, Send

from app.api import access_log
from app.api.auth import HEALTH_PATHS, Authenticator, is_open_with_no_calls
from app.api.context import HUNG_UP, NO_ROUTE, SCOPE_KEY, RequestContext
from app.api.metrics import Metrics
from app.api.problems import response_for
from app.api.requests import SERVICE_KEY, outside_path, read_headers
from app.api.zero_copy import RawSocket
from app.errors import Code, Problem, Shortage, excerpt, shortage
from app.service.service import Service
from app.service.threads import on_behalf_of
from app.store.keys import LOCAL_USER

# The bounds on reading a body that was refused, and on a pause in it.
_DRAIN_SECONDS = 10
_DRAIN_PAUSE = 1
# A job, and the router's redirect of a path with a slash too many.
_WITH_A_LOCATION = (202, 307)

_log = logging.getLogger(__name__)


class _Exchange:
    """One request's two channels, watched."""

    def __init__(self, context: RequestContext, receive: Receive, send: Send) -> None:
        self.responded = False
        self._context, headers = context, context.headers
        self._receive, self._send = receive, send
        self._body_pending = (
            "transfer-encoding" in headers or headers.get("content-length", "0") != "0"
        )
        # Such a client sends nothing until it is asked to, which the first read does.
        self._client_waits = headers.get("expect", "").lower() == "100-continue"

    async def receive(self) -> Message:
        self._client_waits = False
        message = await self._receive()
        self._body_pending = message.get("more_body", False)
        self._context.bytes_in += len(message.get("body", b""))
        return message

    async def send(self, message: Message) -> None:
        context = self._context
        if context.method != "HEAD":
            context.bytes_out += len(message.get("body", b""))
        if message["type"] == "http.response.start":
            self.responded, context.status = True, message["status"]
            message["headers"] = [*message["headers"], (b"x-request-id", context.id.encode())]
            if context.status in _WITH_A_LOCATION:
                reply = MutableHeaders(scope=message)
                reply["location"] = outside_path(reply["location"], context.headers)
            if self._body_pending:
                message["headers"].append((b"connection", b"close"))
        elif self._body_pending and not self._client_waits and not message.get("more_body"):
            # Closing on unread bytes resets the connection, and the client would lose the reply.
            await self._send({**message, "more_body": True})
            await self._drain()
            message = {"type": "http.response.body"}
        await self._send(message)

    async def _drain(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_SECONDS):
                while self._body_pending:
                    async with asyncio.timeout(_DRAIN_PAUSE):
                        await self.receive()


class RequestMiddleware:
    """The only layer before FastAPI's router. FastAPI's own would add a tenth to a small call."""

    def __init__(self, api: FastAPI, service: Service) -> None:
        self._api, self._service = api, service
        self._router = AsyncExitStackMiddleware(api.router)
        self._authenticator = Authenticator(service.keys)
        self._metrics = api.state.metrics = Metrics(service)
        # FastAPI's own routes put themselves in the scope, and the others only their endpoint.
        self._templates: dict[object, str] = {
            route.endpoint if isinstance(route, Route) else route.app: route.path_format
            for route in api.routes
            if isinstance(route, Route | Mount)
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, client = time.perf_counter(), scope.get("client")
        context = RequestContext(scope["method"], read_headers(scope), client and client[0])
        scope["app"], scope[SERVICE_KEY], scope[SCOPE_KEY] = self._api, self._service, context
        if context.method == "HEAD":
            # Each GET route answers it. uvicorn still sees HEAD in its scope, and drops the body.
            scope = {**scope, "method": "GET"}
        exchange = _Exchange(context, receive, send)
        try:
            try:
                await self._route(scope, context, exchange)
                return
            except ClientDisconnect:
                context.status = HUNG_UP
                return
            except Exception as error:
                response = self._response_to(error, scope["path"], context)
            if not exchange.responded:
                await response(scope, exchange.receive, exchange.send)
        finally:
            context.seconds = time.perf_counter() - started
            self._complete(context, scope)
            self._metrics.backlog.add(self._record, context, time.time())

    async def _route(self, scope: Scope, context: RequestContext, exchange: _Exchange) -> None:
        context.user = user = self._authenticator.admit(scope["path"], context.headers)
        account = self._service.accounts[(user or LOCAL_USER).name]
        if user is not LOCAL_USER:
            await self._service.settle_inheritance()
            if user is not None and not is_open_with_no_calls(scope["path"], user):
                account.check_let_in()
        answer = partial(self._router, scope, exchange.receive, exchange.send)
        # A check of the server's health waits for nobody's turn.
        await (answer() if scope["path"] in HEALTH_PATHS else on_behalf_of(account.threads, answer))

    def _response_to(self, error: Exception, path: str, context: RequestContext) -> Response:
        allowed = None
        if isinstance(error, Problem):
            problem = error
        elif isinstance(error, HTTPException) and error.status_code == 405:
            methods = set((error.headers or {}).get("Allow", "GET").split(", "))
            allowed = ", ".join(sorted(methods | {"HEAD"} if "GET" in methods else methods))
            detail = f"{excerpt(path)} does not take {context.method}"
            problem = Problem(Code.METHOD_NOT_ALLOWED, detail)
        elif isinstance(error, HTTPException):
            problem = Problem(Code.NOT_FOUND, f"there is no route {excerpt(path)}; see /docs")
        elif isinstance(error, OSError | MemoryError) and (lacking := shortage(error)):
            problem = Shortage.of(lacking)
        else:
            _log.exception("request %s failed", context.id)
            detail = f"the request met a fault in gradwire; the server's log has it as {context.id}"
            problem = Problem(Code.INTERNAL_ERROR, detail)
        if isinstance(problem, Shortage):
            self._service.buffers.discard_idle()
        context.code, response = problem.code, response_for(problem, path)
        if allowed is not None:
            response.headers["allow"] = allowed
        return response

    def _complete(self, context: RequestContext, scope: Scope) -> None:
        template = getattr(scope.get("route"), "path_format", None)
        context.route = template or self._templates.get(scope.get("endpoint"), NO_ROUTE)
        context.name = "/".join(scope.get("path_params", {}).values())
        if raw_socket := RawSocket.of(scope):
            context.bytes_in += raw_socket.received
            context.bytes_out += raw_socket.sent

    def _record(self, context: RequestContext, ended: float) -> None:
        self._metrics.count(context)
        access_log.log(context, ended)
