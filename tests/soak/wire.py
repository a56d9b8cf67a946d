"""One user's connection, which now and then breaks on purpose."""

import http.client
import io
import json
import socket
import time
from itertools import cycle
from typing import NamedTuple
from urllib.parse import urlencode

import numpy as np

from tests.soak.rig import PATIENCE
from tests.soak.tally import OTHER, WRONG

# What the faults may cause. Any other refusal has to be expected by the one who asks.
_PASSING = ("starting", "worker_died", "disk_full", "memory_full")
_IN_UPLOAD, _IN_WAIT, _IN_REPLY = (
    "dropped in the upload",
    "dropped in the wait",
    "dropped in the reply",
)
_WHOLE_BETWEEN_DROPS = 12
_PAUSE = 0.05


class Answer(NamedTuple):
    # None if no whole answer came.
    status: int | None
    body: bytes = b""
    # False if the request cannot have changed anything.
    may_have_acted: bool = False

    @property
    def ok(self):
        return self.status is not None and self.status < 300

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def code(self):
        return None if self.ok or self.status is None else self.json["code"]

    @property
    def tensors(self):
        loaded = np.load(io.BytesIO(self.body))
        return loaded if isinstance(loaded, np.ndarray) else dict(loaded)


class Wire:
    def __init__(self, rig, key, tally):
        self._rig, self._key, self._tally = rig, key, tally
        self._socket = self._server_kills = None
        whole = [None] * _WHOLE_BETWEEN_DROPS
        self._drops = cycle([*whole, _IN_UPLOAD, *whole, _IN_WAIT, *whole, _IN_REPLY])

    def ask(self, method, path, body=b"", headers=None, expect=(), whole=False, **query):
        target = f"{path}?{urlencode(query)}"
        drop = None if whole else next(self._drops)
        if drop and not body:
            drop = _IN_REPLY
        server_kills, port = self._rig.server_kills, self._rig.port
        if server_kills != self._server_kills:
            self._server_kills = server_kills
            self.close()
        if port is None:
            time.sleep(_PAUSE)
            return Answer(None)
        try:
            self._socket = self._socket or _connect(port)
            answer = self._exchange(method, target, body, headers or {}, drop)
        except (OSError, http.client.HTTPException) as error:
            if self._server_kills == self._rig.server_kills and self._rig.port == port:
                self._tally.fail(OTHER, f"{method} {target} got {error!r}, with no fault to blame")
            self._tally.count("requests", "cut off by a kill")
            self.close()
            return Answer(None, may_have_acted=True)

        if answer.status is None:
            self._tally.count("faults", drop)
            self._tally.count("requests", "dropped")
            self.close()
            self._wait_until_nothing_is_in_flight()
        else:
            self._tally.count("requests", "succeeded" if answer.ok else "refused")
        if answer.code:
            self._tally.count("refusals", answer.code)
            if answer.code in _PASSING:
                time.sleep(_PAUSE)
            elif answer.code not in expect:
                self._tally.fail(WRONG, f"{method} {target} gave {answer.json}")
        return answer

    def insist(self, method, path, *arguments, **options):
        """Until there is an answer that no fault has caused."""
        end = time.monotonic() + PATIENCE
        while True:
            answer = self.ask(method, path, *arguments, **options)
            if answer.status is not None and answer.code not in _PASSING:
                return answer
            assert time.monotonic() < end, f"{method} {path} still gives {answer}"

    def _wait_until_nothing_is_in_flight(self):
        """Or a dropped change could land after the next one, which no model could follow."""
        end = time.monotonic() + PATIENCE
        while self.insist("GET", "/v1/status", whole=True).json["users"][0]["calls"]:
            assert time.monotonic() < end, "a dropped call stays in flight"
            time.sleep(0.01)

    def _exchange(self, method, target, body, headers, drop):
        headers = {"authorization": f"Bearer {self._key}", "content-length": len(body), **headers}
        if drop == _IN_WAIT:
            headers["expect"] = "100-continue"
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self._socket.sendall(f"{method} {target} HTTP/1.1\r\nhost: soak\r\n{lines}\r\n".encode())
        if drop == _IN_UPLOAD:
            self._socket.sendall(body[: len(body) // 2])
            return Answer(None)
        if drop == _IN_WAIT:
            # Once the server asks for the body, it counts the call as in flight.
            if b" 100 " in self._socket.recv(64):
                self._socket.sendall(body)
            return Answer(None, may_have_acted=True)
        self._socket.sendall(body)
        with http.client.HTTPResponse(self._socket, method=method) as response:
            response.begin()
            if drop == _IN_REPLY:
                response.read((response.length or 0) // 4)
                return Answer(None, may_have_acted=True)
            answer = Answer(response.status, response.read())
        if response.will_close:
            self.close()
        return answer

    def close(self):
        if self._socket is not None:
            self._socket.close()
            self._socket = None


def _connect(port):
    connection = socket.create_connection(("127.0.0.1", port), timeout=PATIENCE)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection
