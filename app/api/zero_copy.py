"""Large bodies, straight between the socket and shared memory.

Through uvicorn each byte of an upload is copied four times, and each of a reply once more. Here the
system copies it once. With TLS, or with no `Content-Length`, bodies go the usual way.
"""

import asyncio
import os
import socket
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.types import Scope

SCOPE_KEY = "gradwire.direct"
# For less, a second descriptor costs more than the copies.
ZERO_COPY_BYTES = 1 << 20

_FILLER = memoryview(bytes(1 << 17))


class RawSocket:
    """For one request. `protocol` and `cycle` are uvicorn's, which are kept in step."""

    def __init__(self, protocol: Any) -> None:
        self.received = self.sent = 0
        self.skipping = False
        self._protocol = protocol
        self._cycle: Any = weakref.proxy(protocol.cycle)
        self._socket: socket.socket

    @staticmethod
    def of(scope: Scope) -> "RawSocket | None":
        raw_socket: RawSocket | None = scope.get(SCOPE_KEY)
        return raw_socket

    @property
    def body_has_come(self) -> bool:
        return not self._cycle.more_body

    @property
    def can_send_at_once(self) -> bool:
        """Nothing waits to be sent, so a head and one piece after it will not have to."""
        return not self._protocol.transport.get_write_buffer_size()

    @contextmanager
    def opened(self) -> Iterator[bool]:
        """The event loop lets only the transport wait on its own descriptor.

        Gives False if there is no descriptor to spare, and the body must go the usual way.
        """
        transport = self._protocol.transport
        if transport.is_closing():
            raise ClientDisconnect
        try:
            fd = os.dup(transport.get_extra_info("socket").fileno())
        except OSError:
            fd = None
        if fd is None:
            yield False
            return
        try:
            with socket.socket(fileno=fd) as self._socket:
                self._socket.setblocking(False)
                yield True
        except ConnectionError:
            transport.abort()
            self._cycle.disconnected = True
            raise ClientDisconnect from None

    async def receive_into(self, space: memoryview) -> int:
        """Only after an ASGI `receive`, with no wait between, and for no more than the body."""
        self._protocol.flow.pause_reading()
        count = await asyncio.get_running_loop().sock_recv_into(self._socket, space)
        if count == 0:
            raise ConnectionResetError
        self.received += count
        # The parser counts the body's bytes, but does not look at them.
        self.skipping = True
        for start in range(0, count, len(_FILLER)):
            self._protocol.parser.feed_data(_FILLER[: count - start])
        self.skipping = False
        return count

    async def send(self, block: bytes | memoryview) -> None:
        """Unlike the transport, this holds no view once it has returned or been cancelled."""
        transport, pause = self._protocol.transport, 0.0
        while transport.get_write_buffer_size():
            await asyncio.sleep(pause)
            pause = 0.001
        await asyncio.get_running_loop().sock_sendall(self._socket, block)
        self.sent += len(block)
        self._cycle.expected_content_length -= len(block)
