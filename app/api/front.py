"""What every request passes through: an id, the gate, and errors turned into replies.

Plain ASGI, since Starlette's middleware class halves the throughput and hides disconnects.
"""

import asyncio
import logging
import secrets
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.api.access import Gate
from app.api.problems import response_for
from app.errors import Code, Problem
from app.service.service import Service

# The bounds on reading a body that was refused, and on a pause in it.
_DRAIN_SECONDS = 10
_DRAIN_PAUSE = 1

_log = logging.getLogger(__name__)


class _Exchange:
    """One request's two channels, watched."""

    def __init__(self, headers: Headers, receive: Receive, send: Send) -> None:
        self.id = secrets.token_hex(12)
        self.responded = False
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
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.responded = True
            message["headers"] = [*message["headers"], (b"x-request-id", self.id.encode())]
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


class Front:
    def __init__(self, app: ASGIApp, gate: Gate, service: Service) -> None:
        self._app = app
        self._gate = gate
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        exchange = _Exchange(headers, receive, send)
        try:
            scope["request_id"] = exchange.id
            scope["user"] = self._gate.admit(scope["path"], headers)
            await self._service.settle_inheritance()
            await self._app(scope, exchange.receive, exchange.send)
            return
        except ClientDisconnect:
            return
        except Problem as refusal:
            if "op" in scope:
                scope["app"].state.metrics.count_refusal(scope["op"], refusal.code)
            response = response_for(refusal, scope["path"])
        except Exception:
            _log.exception("request %s failed", exchange.id)
            detail = (
                f"the request met a fault in gradwire; the server's log has it as {exchange.id}"
            )
            response = response_for(Problem(Code.INTERNAL_ERROR, detail), scope["path"])
        if not exchange.responded:
            await response(scope, exchange.receive, exchange.send)
