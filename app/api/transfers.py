"""A request that moves tensors: its body streams in, and its reply streams out."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import TypeVar

from pydantic import BaseModel
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from app.api.context import context_of
from app.api.requests import SERVICE_KEY
from app.api.zero_copy import ZERO_COPY_BYTES, RawSocket
from app.errors import Code, Problem, excerpt, in_units
from app.formats.common import Piece
from app.formats.reply import MEDIA_TYPES, Format
from app.pool.buffers import Lease
from app.service.admission import Upload
from app.service.service import Service
from app.service.tensor_io import Reply, TensorIO, Timing

# For a query that is too long for a URL.
QUERY_LENGTH = "Gradwire-Query-Length"
QUERY_LENGTH_KEY = QUERY_LENGTH.lower()
MAX_QUERY_BYTES = 1 << 23
# What is moved between two turns of the event loop.
_BLOCK_BYTES = 1 << 20
_JOINED_BYTES = 1 << 18
_UNWATCHED_SECONDS = 0.01
# A compressed body is told by its first bytes, like any other.
ENCODINGS = ("identity", "gzip", "x-gzip", "zstd")
_SERVER_TIMING = ", ".join(f"{phase};dur=%.3f" for phase in Timing._fields).encode()

Read = TypeVar("Read")
Serve = Callable[["Transfer"], Awaitable[None]]


class Transfer:
    """Use it inside `with transfer.admission`, for which time the request holds its buffers."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, counted: bool = True) -> None:
        self.context = context = context_of(scope)
        service: Service = scope[SERVICE_KEY]
        assert context.user is not None
        self.admission = admission = service.admit(context.user, context.id, counted)
        self.io = TensorIO(admission, service.devices, service.limits)
        self._headers, self._receive, self._send = context.headers, receive, send
        self._limits, self._deadline = service.limits, admission.deadline
        self._watcher: asyncio.TimerHandle | asyncio.Task[None]
        # What came with the part of the query that is in the body, and whether more follows.
        self._ahead: tuple[bytes, bool] | None = None
        self._query_bytes = 0
        self._raw_socket, self._head_only = RawSocket.of(scope), self.context.method == "HEAD"

    def body(
        self, timeout: float | None = None, encodings: tuple[str, ...] = ENCODINGS
    ) -> AbstractAsyncContextManager[Lease]:
        """What runs in here is stopped by the deadline, by an admin, or if the client hangs up."""
        if (encoding := self._headers.get("content-encoding", "identity")).lower() not in encodings:
            detail = f"Content-Encoding {excerpt(encoding)} is not read; use gzip or zstd"
            raise Problem(Code.UNSUPPORTED_FORMAT, detail)
        self._deadline.within(timeout or self._limits.default_timeout)
        return self

    async def __aenter__(self) -> Lease:
        length = self._headers.get("content-length")
        size = None if length is None else int(length) - self._query_bytes
        try:
            upload = self.admission.room_for_a_body(size, self._limits.max_body_bytes)
            await self._upload(upload, size or 0)
        except BaseException as error:
            self._deadline.__exit__(type(error))
            raise
        # Most calls are done before watching would be worth its task.
        loop = asyncio.get_running_loop()
        self._watcher = loop.call_later(_UNWATCHED_SECONDS, self._start_watching)
        return upload.lease

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._watcher.cancel()
        self._deadline.__exit__(kind)

    def _start_watching(self) -> None:
        self._watcher = asyncio.create_task(self._watch_for_a_hang_up())

    async def small_body(self, limit: int, too_large: Code = Code.BODY_TOO_LARGE) -> bytes:
        text, _ = await self._read_ahead(limit + 1)
        if len(text) > limit:
            raise Problem(too_large, f"the body is over the limit of {in_units(limit)}")
        return text

    async def rest_of_the_query(self) -> bytes:
        """The first bytes of the body, which a header says continue the query."""
        length = self._headers[QUERY_LENGTH_KEY]
        if not (length.isdecimal() and len(length) < 20) or (size := int(length)) > MAX_QUERY_BYTES:
            detail = f"{QUERY_LENGTH} is {excerpt(length)}, but must be 0 to {MAX_QUERY_BYTES}"
            raise Problem(Code.INVALID_PARAMETER, detail, QUERY_LENGTH)
        # It holds no buffer, and only counts the bytes as memory in flight.
        text, more = await self._read_ahead(size, self.admission.lease(None))
        if len(text) < size:
            detail = f"{QUERY_LENGTH} is {size}, but the body has only {len(text)} bytes"
            raise Problem(Code.DAMAGED_BODY, detail, QUERY_LENGTH)
        self._ahead, self._query_bytes = (text[size:], more), size
        return text[:size]

    async def _read_ahead(self, size: int, counted: Lease | None = None) -> tuple[bytes, bool]:
        """At least that many bytes, if the body has them, and whether more follow."""
        text, more = bytearray(), True
        with self._deadline.within(self._limits.default_timeout):
            while more and len(text) < size:
                chunk, more = await self._next_chunk()
                text += chunk
                if counted is not None:
                    counted.resize(min(len(text), size))
        return bytes(text), more

    async def _upload(self, upload: Upload, size: int) -> None:
        raw_socket, (chunk, more) = self._raw_socket, self._ahead or (b"", True)
        upload.append(chunk)
        while more:
            chunk, more = await self._next_chunk()
            upload.append(chunk)
            if raw_socket is not None and size - upload.lease.size >= ZERO_COPY_BYTES:
                with raw_socket.opened() as opened:
                    while opened and (left := size - upload.lease.size):
                        space = upload.space(min(left, _BLOCK_BYTES))
                        upload.arrived(await self._unless_stalled(raw_socket.receive_into(space)))

    async def _watch_for_a_hang_up(self) -> None:
        # Once the body is read, the only message left to receive is a disconnect.
        await self._receive()
        self._deadline.interrupt(ClientDisconnect())

    async def _next_chunk(self) -> tuple[bytes, bool]:
        """And whether more follow."""
        at_hand = self._raw_socket is not None and self._raw_socket.body_has_come
        message = await (self._receive() if at_hand else self._unless_stalled(self._receive()))
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        return message["body"], message.get("more_body", False)

    async def _unless_stalled(self, reading: Awaitable[Read]) -> Read:
        try:
            async with asyncio.timeout(patience := self._limits.stall_timeout):
                return await reading
        except TimeoutError:
            detail = f"the body is incomplete, and no more of it came for {patience} s"
            raise Problem(Code.DAMAGED_BODY, detail) from None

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
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        if reply.timing is not None:
            self.context.timing = reply.timing
            encoded.append((b"server-timing", _SERVER_TIMING % (*[1e3 * s for s in reply.timing],)))
        start = {"type": "http.response.start", "status": status, "headers": encoded}
        if remaining < ZERO_COPY_BYTES or self._head_only:
            # A copy: the transport may hold it after the buffer has gone to another call.
            sending = self._send_whole(start, b"" if self._head_only else _joined(reply.pieces))
            at_once = self._raw_socket is not None and self._raw_socket.can_send_at_once
            await (sending if at_once else self._unless_blocked(sending))
            return
        with self._deadline.within(None):
            await self._unless_blocked(self._send(start))
            raw_socket = self._raw_socket
            with raw_socket.opened() if raw_socket else nullcontext() as opened:
                send = raw_socket.send if raw_socket and opened else self._send_a_copy
                for block in _blocks(reply.pieces):
                    await self._unless_blocked(send(block))
                    # Sending does not yield while the client keeps up, or once it has left.
                    await asyncio.sleep(0)
            await self._unless_blocked(self._send(_body(b"", more=False)))

    async def _send_a_copy(self, block: Piece) -> None:
        await self._send(_body(bytes(block), more=True))

    async def _send_whole(self, start: Message, data: bytes) -> None:
        await self._send(start)
        await self._send(_body(data, more=False))

    async def _unless_blocked(self, sending: Awaitable[None]) -> None:
        try:
            async with asyncio.timeout(self._limits.stall_timeout):
                await sending
        except TimeoutError:
            raise ClientDisconnect from None


class TransferResponse(Response):
    """All the work happens as this is sent, so that its buffers live exactly that long."""

    def __init__(self, serve: Serve, counted: bool = True) -> None:
        self.background = None
        self._serve, self._counted = serve, counted

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        transfer = Transfer(scope, receive, send, self._counted)
        with transfer.admission:
            await self._serve(transfer)


def _body(data: bytes, more: bool) -> Message:
    return {"type": "http.response.body", "body": data, "more_body": more}


def _joined(pieces: list[Piece]) -> bytes:
    try:
        return b"".join(pieces)
    except MemoryError:
        # No 429, which would tell the client to repeat a request that has had its effect.
        raise Problem(Code.INTERNAL_ERROR, "it is done, but the reply found no memory") from None


def _blocks(pieces: list[Piece]) -> Iterator[Piece]:
    """Large pieces cut up, and small ones joined."""
    small: list[Piece] = []
    size = 0
    for piece in pieces:
        if small and size + len(piece) > _JOINED_BYTES:
            yield b"".join(small)
            small, size = [], 0
        if len(piece) > _JOINED_BYTES:
            view = memoryview(piece)
            yield from (view[at : at + _BLOCK_BYTES] for at in range(0, len(view), _BLOCK_BYTES))
        else:
            small.append(piece)
            size += len(piece)
    if small:
        yield b"".join(small)
