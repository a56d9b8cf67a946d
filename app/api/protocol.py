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
    # The start of a head that may yet turn out to hold an offer.
    _held = b""

    def data_received(self, data: bytes) -> None:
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
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._between_requests = self._in_head = True
        super().on_message_complete()
