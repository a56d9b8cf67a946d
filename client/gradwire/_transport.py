"""Requests to one server: reusing connections, and retrying what is safe to retry."""

import errno
import json
import os
import random
import re
import ssl
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from http.client import HTTPException, HTTPResponse
from itertools import chain
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple, Self, TypeVar
from urllib.parse import quote, quote_plus, urlsplit

from gradwire._connection import Connection, Piece
from gradwire._errors import ConnectionFailed, DeadlineExceeded, Error, ServerError, from_reply

DEFAULT_URL = "http://localhost:8000"

_MOST_IDLE_CONNECTIONS = 32
# A server may close an idle connection just as a request sets out on it. One that cannot be
# repeated therefore takes a connection only while no server would think it idle.
_SURELY_OPEN_SECONDS = 2
# The request itself may be what breaks them.
_MOST_BROKEN_CONNECTIONS = 3
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_GRACE_SECONDS = 10
_LONGEST_PROBLEM = 1 << 16
_LONGEST_DEADLINE = 1e9
# Proxies refuse a request line of 8 KiB, so a call's longer query goes at the start of the body.
_LONGEST_QUERY = 7000
_CALLS = ("/v1/ops/", "/v1/programs/")
_PLAIN = re.compile(r"[A-Za-z0-9_.~,:/-]*")
# Its own generator, so that a retry leaves a seeded program as it was.
_JITTER = random.SystemRandom()

Read = TypeVar("Read")


class Body(NamedTuple):
    size: int
    # Called anew for each attempt.
    pieces: Callable[[], Iterable[Piece]]

    @classmethod
    def of(cls, *pieces: Piece) -> "Body":
        return cls(sum(map(len, pieces)), lambda: pieces)


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    query: Mapping[str, str] = field(default_factory=dict)
    body: Body | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    # Whether doing it twice is the same as doing it once.
    repeatable: bool = False
    # Whether the server answered a moment ago. If it cannot be reached now, it is restarting.
    follows_a_reply: bool = False


@dataclass
class _Failure(Exception):
    error: Error
    may_retry: bool
    retry_after: float | None = None


def segment(name: str) -> str:
    return quote(name, safe="")


def _quoted(value: object) -> str:
    """`urlencode` takes ten times as long to find that a list of names needs no quoting."""
    text = str(value)
    return text if _PLAIN.fullmatch(text) else quote_plus(text, safe=",:/")


def read_json(response: HTTPResponse) -> Any:
    text = response.read()
    try:
        return json.loads(text) if text else None
    except ValueError:
        detail = f"the reply begins with {text[:40]!r}, which is not gradwire's; check the URL"
        raise ServerError(detail, "invalid_reply", response.status) from None


class Transport:
    def __init__(
        self,
        url: str | None,
        key: str | None,
        ca_file: str | os.PathLike[str] | None,
        retry_for: float,
    ) -> None:
        url = url or os.environ.get("GRADWIRE_URL") or DEFAULT_URL
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
            raise ValueError(f"the URL must look like {DEFAULT_URL} or https://host/prefix")
        secure = parts.scheme == "https"
        self._address = (parts.hostname, parts.port or (443 if secure else 80))
        self._host = parts.netloc.encode("idna").decode()
        self._prefix = quote(parts.path.rstrip("/"), safe="/%")
        self.url = f"{parts.scheme}://{parts.netloc}{self._prefix}"
        self.key = (os.environ.get("GRADWIRE_KEY", "") if key is None else key).strip()
        self._ca_file = os.path.abspath(ca_file) if ca_file else None
        ca_file = ca_file or os.environ.get("GRADWIRE_CA_FILE") or None
        self._tls = ssl.create_default_context(cafile=ca_file) if secure else None
        self._retry_for = retry_for
        self.has_had_a_reply = False
        # Its `append` and `pop` are atomic, so threads need no lock.
        self._idle: deque[Connection] = deque(maxlen=_MOST_IDLE_CONNECTIONS)
        self._process = os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        """The key goes only to a child that is being started. Any other pickle may be saved."""
        key = None if get_spawning_popen() is None else self.key
        return Transport, (self.url, key, self._ca_file, self._retry_for)

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of a model shares the connections, and so keeps the key."""
        return self

    def json(self, method: str, path: str, document: Any = None, /, **query: str) -> Any:
        body = None if document is None else Body.of(json.dumps(document).encode())
        return self.send(Request(method, path, query, body, repeatable=method == "GET"), read_json)

    def send(
        self, request: Request, read: Callable[[HTTPResponse], Read], retry: bool = True
    ) -> Read:
        """`read` takes a successful reply, and may be called again if the connection breaks."""
        head, broken, pause = self._head(request), 0, _FIRST_PAUSE
        give_up_at: float | None = None
        while True:
            try:
                seen_alive = request.follows_a_reply or give_up_at is not None
                return self._attempt(request, head, read, seen_alive)
            except _Failure as failure:
                if give_up_at is None:
                    give_up_at = time.monotonic() + min(self._retry_for, _deadline_of(request))
                broken += failure.error.code == "connection_broken"
                wait = pause if failure.retry_after is None else max(failure.retry_after, pause)
                # The first break is most often an idle connection that was closed.
                at_once = broken == 1 and failure.error.code == "connection_broken"
                in_time = at_once or (retry and time.monotonic() + wait <= give_up_at)
                if not (failure.may_retry and in_time and broken < _MOST_BROKEN_CONNECTIONS):
                    raise failure.error from failure.__cause__
            if not at_once:
                # Spread out, so that clients who were refused together do not return together.
                time.sleep(wait * (1 + _JITTER.random() / 4))
                pause = min(2 * pause, _LONGEST_PAUSE)

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _head(self, request: Request) -> bytes:
        headers = {"Host": self._host, "User-Agent": "gradwire-python", **request.headers}
        if self.key:
            headers["Authorization"] = f"Bearer {self.key}"
        pairs = [f"{_quoted(name)}={_quoted(value)}" for name, value in request.query.items()]
        query, ahead = "&".join(pairs), ""
        if len(query) > _LONGEST_QUERY and request.path.startswith(_CALLS):
            query, ahead = "", query
            headers["Gradwire-Query-Length"] = str(len(ahead))
        if request.method != "GET":
            headers["Content-Length"] = str(len(ahead) + (request.body.size if request.body else 0))
        for name, value in headers.items():
            if not (value.isascii() and value.isprintable()):
                raise ValueError(f"the header {name} may hold only printable ASCII")
        lines = [f"{request.method} {self._prefix}{request.path}{query and '?'}{query} HTTP/1.1"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        return "\r\n".join([*lines, "", ahead]).encode()

    def _attempt(
        self, request: Request, head: bytes, read: Callable[[HTTPResponse], Read], seen_alive: bool
    ) -> Read:
        try:
            connection = self._reusable(request) or Connection(*self._address, self._tls)
        except OSError as error:
            failed = ConnectionFailed(f"cannot reach {self.url}: {error}", "unreachable")
            # So a wrong URL fails at once.
            raise _Failure(failed, seen_alive and not isinstance(error, ssl.SSLError)) from error
        pieces = chain([head], request.body.pieces() if request.body else ())
        deadline = _deadline_of(request)
        response = None
        try:
            patience = deadline + _GRACE_SECONDS if deadline < _LONGEST_DEADLINE else None
            response = connection.exchange(pieces, patience)
            self.has_had_a_reply = True
            if not 200 <= response.status < 300:
                raise _refusal(response, request.repeatable or not connection.sent_whole)
            return read(response)
        except (OSError, HTTPException) as error:
            if not _is_of_the_network(error):
                raise
            raise self._broken(error, request.repeatable or not connection.sent_whole) from error
        finally:
            finished = response is not None and response.length == 0 and not response.will_close
            if finished and connection.sent_whole:
                connection.used_at = time.monotonic()
                self._idle.append(connection)
            else:
                connection.close()

    def _broken(self, error: Exception, harmless: bool) -> _Failure:
        doubt = "" if harmless else "; the request may or may not have taken effect"
        if isinstance(error, TimeoutError) and error.errno is None:
            detail = f"{self.url} did not answer within the call's timeout{doubt}"
            return _Failure(DeadlineExceeded(detail, "deadline_exceeded", None, "timeout"), False)
        detail = f"the connection to {self.url} broke ({str(error).strip()[:80]}){doubt}"
        return _Failure(ConnectionFailed(detail, "connection_broken"), harmless)

    def _reusable(self, request: Request) -> Connection | None:
        if self._process != os.getpid():
            # After a fork these belong to the parent.
            self.close()
            self._process = os.getpid()
        with suppress(IndexError):
            while True:
                connection = self._idle.pop()
                fresh = time.monotonic() - connection.used_at < _SURELY_OPEN_SECONDS
                if (fresh or request.repeatable) and not connection.has_spoken():
                    return connection
                connection.close()
        return None


def _deadline_of(request: Request) -> float:
    with suppress(KeyError, ValueError):
        if (seconds := float(request.query["timeout"])) > 0:
            return seconds
    return _LONGEST_DEADLINE


def _is_of_the_network(error: Exception) -> bool:
    """And not of a file that is being sent or written, such as a full disk."""
    if isinstance(error, HTTPException | ConnectionError | TimeoutError | ssl.SSLError):
        return True
    return getattr(error, "errno", None) in (errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ENETDOWN)


def _refusal(response: HTTPResponse, harmless: bool) -> _Failure:
    error = from_reply(response.status, response.reason, response.read(_LONGEST_PROBLEM))
    # `draining` also ends calls that are under way, and a proxy's 503 says nothing of their fate.
    turned_away = error.status == 429 or error.code == "starting"
    after = response.getheader("Retry-After", "")
    # Waiting does not help a user whom an admin keeps out.
    may_retry = (turned_away and error.field != "max_calls") or (error.status == 503 and harmless)
    return _Failure(error, may_retry, float(after) if after.isdecimal() else None)
