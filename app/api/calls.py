"""`POST /v1/ops/{op}`: the body streams in, and the reply streams out."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from functools import lru_cache

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from app.api.metrics import Metrics
from app.errors import Code, Problem, excerpt
from app.formats.common import Piece
from app.formats.reply import MEDIA_TYPES, Format
from app.ops.record import Op
from app.pool.messages import Caller
from app.schemas.calls import Order
from app.schemas.query import parse_query
from app.service.calls import AdmittedCall, Reply, Service

_SEND_BYTES = 1 << 19
_BY_MEDIA_TYPE = {media: chosen for chosen, media in reversed(MEDIA_TYPES.items())}


@lru_cache(maxsize=64)
def _accepted(header: str) -> Format | None:
    """The format that `Accept` likes best. None if any will do, or it names none of ours."""
    best, best_quality = None, 0.0
    for entry in header.lower().replace(" ", "").split(","):
        media, *options = entry.split(";")
        try:
            quality = next((float(option[2:]) for option in options if option[:2] == "q="), 1.0)
        except ValueError:
            continue
        named = _BY_MEDIA_TYPE.get(media)
        beats = quality > best_quality or (quality == best_quality > 0 and best is None)
        if beats and (named or media in ("*/*", "application/*")):
            best, best_quality = named, quality
    return best


class CallResponse(Response):
    """The whole call happens as this is sent, so that its buffers live exactly that long."""

    def __init__(self, service: Service, metrics: Metrics, op: Op, request: Request) -> None:
        self.background = None
        self._service = service
        self._metrics = metrics
        self._op = op
        self._request = request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._serve(receive, send)
        except Problem as problem:
            self._metrics.count_refusal(self._op.name, problem.code)
            raise

    async def _serve(self, receive: Receive, send: Send) -> None:
        headers = self._request.headers
        query = parse_query(self._op, self._request.query_params.multi_items())
        order = Order.of(self._op, query, _accepted(headers.get("accept", "")))
        if (encoding := headers.get("content-encoding", "identity")).lower() != "identity":
            detail = f"Content-Encoding {excerpt(encoding)} is not read; use numpy.savez_compressed"
            raise Problem(Code.UNSUPPORTED_FORMAT, detail)
        size = int(headers["content-length"]) if "content-length" in headers else None
        timeout = query.timeout or self._service.limits.default_timeout

        caller = Caller(self._request.user.name, self._request.scope["request_id"])
        with self._service.admit(caller, order, size) as call:
            async with call.within(timeout):
                await call.upload(self._chunks(receive))
                with _watching_for_hang_up(call, receive):
                    reply = await call.answer()
            self._metrics.count_reply(self._op.name, reply.timing)
            await self._send(reply, send)

    async def _chunks(self, receive: Receive) -> AsyncIterator[bytes]:
        patience, more = self._service.limits.stall_timeout, True
        while more:
            try:
                async with asyncio.timeout(patience):
                    message = await receive()
            except TimeoutError:
                detail = f"the body is incomplete, and no more of it came for {patience} s"
                raise Problem(Code.DAMAGED_BODY, detail) from None
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            more = message.get("more_body", False)
            yield message["body"]

    async def _send(self, reply: Reply, send: Send) -> None:
        remaining = sum(map(len, reply.pieces))
        timing = ", ".join(
            f"{name};dur={1000 * s:.3f}" for name, s in reply.timing._asdict().items()
        )
        headers = {
            "content-type": MEDIA_TYPES[reply.format],
            "content-length": str(remaining),
            "gradwire-device": reply.device,
            "server-timing": timing,
        }
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": encoded})
        for block in _blocks(reply.pieces):
            remaining -= len(block)
            try:
                async with asyncio.timeout(self._service.limits.stall_timeout):
                    await send(
                        {"type": "http.response.body", "body": block, "more_body": remaining > 0}
                    )
            except TimeoutError:
                raise ClientDisconnect from None
            if remaining:
                # `send` does not yield while the client keeps up, or once it has left.
                await asyncio.sleep(0)


def _blocks(pieces: list[Piece]) -> Iterator[bytes]:
    """Copies: the transport may hold what it is given after the buffer has gone to another call."""
    parts: list[Piece] = []
    size = 0
    for piece in pieces:
        for start in range(0, len(piece), _SEND_BYTES):
            parts.append(piece[start : start + _SEND_BYTES])
            size += len(parts[-1])
            if size >= _SEND_BYTES:
                yield b"".join(parts)
                parts, size = [], 0
    if parts:
        yield b"".join(parts)


@contextmanager
def _watching_for_hang_up(call: AdmittedCall, receive: Receive) -> Iterator[None]:
    async def watch() -> None:
        # Once the body is read, the only message left to receive is a disconnect.
        await receive()
        call.interrupt(ClientDisconnect())

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()
