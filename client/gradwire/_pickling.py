"""Makes a name in a pickle mean the same tensor or program, whoever loads it."""

import hashlib
import operator
from contextlib import suppress
from multiprocessing.context import get_spawning_popen
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from gradwire._errors import AccessDenied, Error
from gradwire._transport import Request, Transport, read_json


class _Author:
    """The user of a transport. It is unpickled as the prefix that this user's names then need."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def __reduce__(self) -> tuple[Any, ...]:
        transport = self._transport
        # With no key it is the user "" of a server that has none. A child gets the key itself.
        user = "" if not transport.key else None if get_spawning_popen() else _user_of(transport)
        return _prefix, (transport, user, _fingerprint(transport))


class _OwnName(str):
    author: _Author

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.add, (self.author, str(self))

    def __deepcopy__(self, memo: object) -> str:
        return str(self)


_USERS = WeakKeyDictionary[Transport, str]()
# The names in one pickle share their author, so that the server is asked only once.
_AUTHORS = WeakValueDictionary[int, _Author]()


def portable(transport: Transport, name: str) -> str:
    """The name, which another user unpickles as `owner/name`."""
    if "/" in name:
        return name
    own = _OwnName(name)
    own.author = _AUTHORS.setdefault(id(transport), _Author(transport))
    return own


def _prefix(transport: Transport, author: str | None, fingerprint: str) -> str:
    if fingerprint == _fingerprint(transport):
        return ""
    if author is not None and author == _user_of(transport):
        return ""
    if not author:
        how = "while the server did not answer" if author is None else "on a server with no keys"
        raise AccessDenied(
            f"this pickle names tensors or programs on {transport.url}, and was made {how}. With "
            "another key they could be another user's: load it with GRADWIRE_KEY as it was then",
            "unauthorized",
        )
    return f"{author}/"


def _user_of(transport: Transport) -> str | None:
    """Saving a model must not fail because the server is away."""
    if transport not in _USERS:
        with suppress(Error):
            request = Request("GET", "/v1/limits", {}, repeatable=True)
            _USERS[transport] = transport.send(request, read_json, retry=False).get("user_name")
    return _USERS.get(transport)


def _fingerprint(transport: Transport) -> str:
    """Too short to stand in for the key."""
    return hashlib.sha256(f"pickle {transport.key}".encode()).hexdigest()[:16]
