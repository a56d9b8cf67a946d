"""uvicorn's HTTP parser, mended in a few places."""

import asyncio
import re
from collections import Counter
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from app.api.context import SCOPE_KEY as CONTEXT_KEY
from app.api.context import RequestContext
from app.api.problems import response_for
from app.api.zero_copy import SCOPE_KEY, RawSocket
from app.errors import Code, Problem
from app.settings import Limits

LONGEST_HEAD = 1 << 16
_LINGER_SECONDS = 1

_END_OF_HEAD = re.compile(rb"\n\r?\n")
_UPGRADE = re.compile(rb"(?im)^upgrade:[^\n]*\n")


class Protocol(HttpToolsProtocol):
    """Bounds connections and each head's size and time, and passes over an offer to upgrade.

    httptools would drop the body of such a request, and Java's client offers HTTP/2 on each.
    """

    _limits: Limits
    _between_requests = _in_head = True
    _refused = False
    _raw_socket: RawSocket | None = None
    _head_bytes = 0
    # The start of a head that may yet turn out to hold an offer.
    _held = b""
    _patience: asyncio.TimerHandle | None = None

    @classmethod
    def within(cls, limits: Limits) -> type["Protocol"]:
        return type(cls.__name__, (cls,), {"_limits": limits})

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        if len(self.connections) > self._limits.max_connections and not self._make_room():
            self._refuse()
        else:
            self._await_a_head()

    @property
    def _user(self) -> str | None:
        """Whose key the last request had."""
        context = self.cycle and self.cycle.scope.get(CONTEXT_KEY)
        return context.owner if isinstance(context, RequestContext) else None

    def _make_room(self) -> bool:
        """Closes an idle connection of a user who has more than half of them."""
        others = [each for each in self.connections if isinstance(each, Protocol) and each._user]
        for user, count in Counter(each._user for each in others).most_common(1):
            for each in others if 2 * count > self._limits.max_connections else ():
                if each._user == user and each._is_idle:
                    each.transport.close()
                    return True
        return False

    @property
    def _is_idle(self) -> bool:
        answered = self.cycle.response_complete and not self.transport.get_write_buffer_size()
        return (
            answered and self._between_requests and not (self._held or self.transport.is_closing())
        )

    def _refuse(self) -> None:
        detail = f"the server has {self._limits.max_connections} connections; try again shortly"
        response = response_for(Problem(Code.QUEUE_FULL, detail))
        head = b"".join(b"%s: %s\r\n" % header for header in response.raw_headers)
        self.transport.write(b"HTTP/1.1 429 \r\nconnection: close\r\n%s\r\n" % head + response.body)
        self._refused = True
        # Closing on unread bytes would reset the connection, and the client would lose the reply.
        self._patience = self.loop.call_later(_LINGER_SECONDS, self.transport.abort)

    def _await_a_head(self) -> None:
        """uvicorn's own timer stops at the first byte, and never starts on a new connection."""
        if self._patience is None:
            self._patience = self.loop.call_later(self._limits.stall_timeout, self.transport.close)

    def _stop_waiting(self) -> None:
        if self._patience is not None:
            self._patience.cancel()
            self._patience = None

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if not self._refused:
            self._parse(data)
            answering = self.cycle is not None and not self.cycle.response_complete
            if self._in_head and not answering and not self.transport.is_closing():
                self._await_a_head()

    def _parse(self, data: bytes) -> None:
        if self._between_requests:
            searched = max(len(self._held) - 2, 0)
            data, self._held = self._held + data, b""
            end = _END_OF_HEAD.search(data, searched, LONGEST_HEAD)
            if end and _UPGRADE.search(data, 0, end.end()):
                data = _UPGRADE.sub(b"", data[: end.end()]) + data[end.end() :]
            elif not end and b"POST ".startswith(data[:5]) and len(data) < LONGEST_HEAD:
                self._held = data
                self._unset_keepalive_if_required()
                return
        if self._in_head:
            room = LONGEST_HEAD - self._head_bytes
            self._head_bytes += len(data)
            if len(data) > room and not _END_OF_HEAD.search(data, 0, room):
                self.send_400_response(f"The request's headers pass {LONGEST_HEAD} bytes.")
                return
        super().data_received(data)

    def on_message_begin(self) -> None:
        self._between_requests = False
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            # It was pipelined behind another request, and so came past unseen. This gives a 400.
            raise ValueError("an offer to upgrade")
        self._in_head, self._head_bytes = False, 0
        self._stop_waiting()
        super().on_headers_complete()
        if self.scheme == "http":
            self._raw_socket = self.scope[SCOPE_KEY] = RawSocket(self)  # type: ignore[literal-required]

    def on_body(self, body: bytes) -> None:
        if self._raw_socket is None or not self._raw_socket.skipping:
            super().on_body(body)

    def on_message_complete(self) -> None:
        self._between_requests = self._in_head = True
        super().on_message_complete()
