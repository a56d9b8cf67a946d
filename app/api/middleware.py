"""What every request passes through: an id, authentication, errors as replies, and the log.

Plain ASGI, since Starlette's middleware class halves the throughput and hides disconnects.
"""

import asyncio
import logging
import os
import time
from contextlib import suppress
from functools import cache, partial

from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.routing import Mount, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.api import access_log
from app.api.auth import HEALTH_PATHS, Authenticator, is_open_with_no_calls
from app.api.metrics import Metrics
from app.api.problems import response_for
from app.api.requests import HEAD_KEY, Headers, outside_path, read_headers
from app.api.zero_copy import RawSocket
from app.errors import Code, Problem, Shortage, reporting_a_shortage
from app.service.service import Service
from app.service.threads import on_behalf_of
from app.store.keys import LOCAL_USER

# The bounds on reading a body that was refused, and on a pause in it.
_DRAIN_SECONDS = 10
_DRAIN_PAUSE = 1
# The router gives these replies itself.
_ROUTING_CODES = {404: Code.NOT_FOUND, 405: Code.METHOD_NOT_ALLOWED}
# A job, and the router's redirect of a path with a slash too many.
_WITH_A_LOCATION = (202, 307)

_log = logging.getLogger(__name__)


@cache
def _plain_templates(app: Starlette) -> dict[object, str]:
    return {
        route.endpoint if isinstance(route, Route) else route.app: route.path_format
        for route in app.routes
        if isinstance(route, Route | Mount)
    }


def _template_of(scope: Scope) -> str:
    """FastAPI's own routes put themselves in the scope, and the others only their endpoint."""
    template: str | None = scope.get("template") or getattr(scope.get("route"), "path_format", None)
    return template or _plain_templates(scope["app"]).get(
        scope.get("endpoint"), access_log.NO_ROUTE
    )


class _Exchange:
    """One request's two channels, watched."""

    def __init__(self, method: str, headers: Headers, receive: Receive, send: Send) -> None:
        self.id = os.urandom(12).hex()
        self.responded = False
        self.status = access_log.HUNG_UP
        self.code: Code | None = None
        self._method, self._headers = method, headers
        self._started = time.perf_counter()
        self._reply_headers: list[tuple[bytes, bytes]] = []
        self._bytes_in = self._bytes_out = 0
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
        self._bytes_in += len(message.get("body", b""))
        return message

    async def send(self, message: Message) -> None:
        if self._method != "HEAD":
            self._bytes_out += len(message.get("body", b""))
        if message["type"] == "http.response.start":
            self.responded, self.status = True, message["status"]
            self._reply_headers = message["headers"]
            message["headers"] = [*message["headers"], (b"x-request-id", self.id.encode())]
            if self.status in _WITH_A_LOCATION:
                reply = MutableHeaders(scope=message)
                reply["location"] = outside_path(reply["location"], self._headers)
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

    def summary(self, scope: Scope) -> access_log.RequestRecord:
        user, client = scope.get("user"), scope.get("client")
        if raw_socket := RawSocket.of(scope):
            self._bytes_in += raw_socket.received
            self._bytes_out += raw_socket.sent
        return access_log.RequestRecord(
            id=self.id,
            user=user.name if user else None,
            client=client[0] if client else None,
            method=self._method,
            route=_template_of(scope),
            name="/".join(map(str, scope.get("path_params", {}).values())),
            is_call="op" in scope,
            status=self.status,
            code=self.code or _ROUTING_CODES.get(self.status),
            seconds=time.perf_counter() - self._started,
            phases=dict(self._reply_headers).get(b"server-timing", b"").decode(),
            bytes_in=self._bytes_in,
            bytes_out=self._bytes_out,
        )


class RequestMiddleware:
    def __init__(
        self, app: ASGIApp, authenticator: Authenticator, service: Service, metrics: Metrics
    ) -> None:
        self._app = app
        self._authenticator = authenticator
        self._service = service
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = read_headers(scope)
        exchange = _Exchange(scope["method"], headers, receive, send)
        if scope["method"] == "HEAD":
            # Each GET route answers it. uvicorn still sees HEAD in its scope, and drops the body.
            scope = {**scope, "method": "GET", HEAD_KEY: True}
        try:
            await self._answer(scope, headers, exchange)
        finally:
            self._metrics.backlog.add(self._record, exchange.summary(scope), time.time())

    def _record(self, summary: access_log.RequestRecord, ended: float) -> None:
        self._metrics.count_request(summary)
        access_log.log(summary, ended)

    async def _answer(self, scope: Scope, headers: Headers, exchange: _Exchange) -> None:
        try:
            scope["request_id"] = exchange.id
            scope["user"] = user = self._authenticator.admit(scope["path"], headers)
            account = self._service.accounts[(user or LOCAL_USER).name]
            if user is not LOCAL_USER:
                await self._service.settle_inheritance()
                if user is not None and not is_open_with_no_calls(scope["path"], user):
                    account.check_let_in()
            with reporting_a_shortage():
                answer = partial(self._app, scope, exchange.receive, exchange.send)
                # A check of the server's health waits for nobody's turn.
                exempt = scope["path"] in HEALTH_PATHS
                await (answer() if exempt else on_behalf_of(account.threads, answer))
            return
        except ClientDisconnect:
            exchange.status = access_log.HUNG_UP
            return
        except Problem as refusal:
            if "op" in scope:
                self._metrics.count_refusal(scope["op"], refusal.code)
            if isinstance(refusal, Shortage):
                self._service.buffers.discard_idle()
            exchange.code = refusal.code
            response = response_for(refusal, scope["path"])
        except Exception:
            _log.exception("request %s failed", exchange.id)
            detail = (
                f"the request met a fault in gradwire; the server's log has it as {exchange.id}"
            )
            exchange.code = Code.INTERNAL_ERROR
            response = response_for(Problem(Code.INTERNAL_ERROR, detail), scope["path"])
        if not exchange.responded:
            await response(scope, exchange.receive, exchange.send)
