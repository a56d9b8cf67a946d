"""uvicorn's HTTP parser, mended in two places."""

import re

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

LONGEST_HEAD = 1 << 16

_END_OF_HEAD = re.compile(rb"\n\r?\n")
_UPGRADE = re.compile(rb"(?im)^upgrade:[^\n]*\n")


class Protocol(HttpToolsProtocol):
    """Bounds a request's head, and passes over an offer to upgrade.

    httptools would drop the body of such a request, and Java's client offers HTTP/2 on each.
    """

    _between_requests = _in_head = True
    _head_bytes = 0
    _held = b""

    def data_received(self, data: bytes) -> None:
        if self._between_requests:
            data, self._held = self._held + data, b""
            end = _END_OF_HEAD.search(data, 0, LONGEST_HEAD)
            if end and _UPGRADE.search(data, 0, end.end()):
                data = _UPGRADE.sub(b"", data[: end.end()]) + data[end.end() :]
            elif not end and data.startswith(b"POST ") and len(data) < LONGEST_HEAD:
                self._held = data
                return
        if self._in_head:
            self._head_bytes += len(data)
            room = LONGEST_HEAD - (self._head_bytes - len(data))
            if self._head_bytes > LONGEST_HEAD and not _END_OF_HEAD.search(data, 0, max(room, 3)):
                self.send_400_response(f"The request's headers pass {LONGEST_HEAD} bytes.")
                return
        super().data_received(data)

    def on_message_begin(self) -> None:
        self._between_requests = False
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._in_head, self._head_bytes = False, 0
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._between_requests = self._in_head = True
        super().on_message_complete()
