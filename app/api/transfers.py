"""A request that moves tensors: its body streams in, and its reply streams out."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager

from pydantic import BaseModel
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from app.api.requests import service_of, user_of
from app.errors import Code, Problem, excerpt, in_units
from app.formats.common import Piece
from app.formats.reply import MEDIA_TYPES, Format
from app.pool.buffers import Lease
from app.service.moving import Mover, Reply

_SEND_BYTES = 1 << 19
# A compressed body is told by its first bytes, like any other.
ENCODINGS = ("identity", "gzip", "x-gzip", "zstd")


class Transfer:
    def __init__(self, request: Request, mover: Mover, receive: Receive, send: Send) -> None:
        self.mover = mover
        self._request, self._receive, self._send = request, receive, send
        self._admission, self._limits = mover.admission, mover.limits

    @asynccontextmanager
    async def body(
        self, timeout: float | None = None, encodings: tuple[str, ...] = ENCODINGS
    ) -> AsyncIterator[Lease]:
        """What runs in here is stopped by the deadline, by an admin, or if the client hangs up."""
        headers = self._request.headers
        if (encoding := headers.get("content-encoding", "identity")).lower() not in encodings:
            detail = f"Content-Encoding {excerpt(encoding)} is not read; use gzip or zstd"
            raise Problem(Code.UNSUPPORTED_FORMAT, detail)
        size = int(headers["content-length"]) if "content-length" in headers else None
        async with self._admission.within(timeout or self._limits.default_timeout):
            lease = await self._admission.upload(self._chunks(), size, self._limits.max_body_bytes)
            watcher = asyncio.create_task(self._watch_for_a_hang_up())
            try:
                yield lease
            finally:
                watcher.cancel()

    async def small_body(self, limit: int, too_large: Code = Code.BODY_TOO_LARGE) -> bytes:
        text = b""
        async with self._admission.within(self._limits.default_timeout):
            async for chunk in self._chunks():
                if len(text := text + chunk) > limit:
                    raise Problem(too_large, f"the body is over the limit of {in_units(limit)}")
        return text

    async def _watch_for_a_hang_up(self) -> None:
        # Once the body is read, the only message left to receive is a disconnect.
        await self._receive()
        self._admission.interrupt(ClientDisconnect())

    async def _chunks(self) -> AsyncIterator[bytes]:
        patience, more = self._limits.stall_timeout, True
        while more:
            try:
                async with asyncio.timeout(patience):
                    message = await self._receive()
            except TimeoutError:
                detail = f"the body is incomplete, and no more of it came for {patience} s"
                raise Problem(Code.DAMAGED_BODY, detail) from None
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            more = message.get("more_body", False)
            yield message["body"]

    async def send_json(
        self, model: BaseModel, status: int = 200, headers: dict[str, str] | None = None
    ) -> None:
        await self.send(Reply(Format.JSON, [model.model_dump_json().encode()]), status, headers)

    async def send(
        self, reply: Reply, status: int = 200, extra: dict[str, str] | None = None
    ) -> None:
        remaining, headers = sum(map(len, reply.pieces)), dict(extra or {})
        if reply.format is None:
            status = 204
        else:
            headers.setdefault("content-type", MEDIA_TYPES[reply.format])
            headers["content-length"] = str(remaining)
        if reply.device is not None:
            headers["gradwire-device"] = reply.device
        if reply.timing is not None:
            times = reply.timing._asdict().items()
            headers["server-timing"] = ", ".join(f"{n};dur={1000 * s:.3f}" for n, s in times)
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        async with self._admission.within(None):
            await self._send({"type": "http.response.start", "status": status, "headers": encoded})
            for block in _blocks(reply.pieces) if remaining else [b""]:
                remaining -= len(block)
                message = {"type": "http.response.body", "body": block, "more_body": remaining > 0}
                try:
                    async with asyncio.timeout(self._limits.stall_timeout):
                        await self._send(message)
                except TimeoutError:
                    raise ClientDisconnect from None
                if remaining:
                    # `send` does not yield while the client keeps up, or once it has left.
                    await asyncio.sleep(0)


class Transferring(Response):
    """All the work happens as this is sent, so that its buffers live exactly that long."""

    def __init__(
        self, request: Request, serve: Callable[[Transfer], Awaitable[None]], counted: bool = True
    ) -> None:
        self.background = None
        self._request = request
        self._serve = serve
        self._counted = counted

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = self._request
        service, user = service_of(request), user_of(request)
        with service.admit(user, scope["request_id"], self._counted) as mover:
            await self._serve(Transfer(request, mover, receive, send))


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
