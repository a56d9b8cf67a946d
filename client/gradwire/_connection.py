"""One HTTP connection, which listens for an early reply while it sends."""

import io
import socket
import ssl
import time
from collections.abc import Iterable, Iterator
from http.client import HTTPResponse
from typing import Any, cast

Piece = bytes | memoryview

_CONNECT_SECONDS = 10
_SEND_BYTES = 1 << 20
# Copying less than this costs less than waking the server once more.
_SMALL_BYTES = 1 << 18
# These notice a vanished host within two minutes, however long a call may compute.
_KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 4}


class _Incoming(io.RawIOBase):
    """The bytes of one reply, beginning with those that were heard while sending."""

    def __init__(self, source: socket.socket, heard: bytes) -> None:
        self._source, self._heard = source, heard

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._heard:
            return self._source.recv_into(buffer)
        buffer[:1], self._heard = self._heard, b""
        return 1

    def makefile(self, mode: str) -> io.BufferedIOBase:
        """All that `HTTPResponse` asks of a socket."""
        return io.BufferedReader(self)


class Connection:
    def __init__(self, host: str, port: int, tls: ssl.SSLContext | None) -> None:
        plain = socket.create_connection((host, port), _CONNECT_SECONDS)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        plain.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            if hasattr(socket, option):
                plain.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
        self._socket = plain if tls is None else tls.wrap_socket(plain, server_hostname=host)
        self._heard = b""
        self.used_at = time.monotonic()
        # Until this is true, the server cannot have acted on the request.
        self.sent_whole = False

    def has_spoken(self) -> bool:
        """Whether the server has sent something, or has hung up."""
        patience = self._socket.gettimeout()
        # A read, not a select: TLS has messages of its own, which are no reply.
        self._socket.setblocking(False)
        try:
            self._heard = self._socket.recv(1)
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
            return False
        except OSError:
            return True
        finally:
            self._socket.settimeout(patience)
        return True

    def exchange(self, pieces: Iterable[Piece], patience: float | None) -> HTTPResponse:
        """`patience` is the longest silence, in seconds."""
        self._socket.settimeout(patience)
        self.sent_whole = self._send(pieces)
        response = HTTPResponse(cast(socket.socket, _Incoming(self._socket, self._heard)))
        self._heard = b""
        response.begin()
        return response

    def _send(self, pieces: Iterable[Piece]) -> bool:
        for count, block in enumerate(_blocks(pieces)):
            if count and self.has_spoken():
                return False
            try:
                self._socket.sendall(block)
            except (ConnectionError, ssl.SSLError):
                # A refusal may have come before the reset.
                return False
        return True

    def close(self) -> None:
        self._socket.close()

    def __del__(self) -> None:
        if hasattr(self, "_socket"):
            self.close()


def _blocks(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Small pieces are joined, to share a packet. Large ones go as views."""
    joined = bytearray()
    for piece in pieces:
        small = len(piece) < _SMALL_BYTES
        if small:
            joined += piece
        if joined and (not small or len(joined) >= _SEND_BYTES):
            yield memoryview(joined)
            joined = bytearray()
        for start in () if small else range(0, len(piece), _SEND_BYTES):
            yield memoryview(piece)[start : start + _SEND_BYTES]
    if joined:
        yield memoryview(joined)
