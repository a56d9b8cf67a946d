"""What derivatives leave on a server, kept inputs and programs, and its removal."""

import atexit
import os
import threading
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from queue import SimpleQueue
from typing import NamedTuple

from gradwire._errors import Error, NotFound
from gradwire._tensors import tensor_path
from gradwire._transport import Request, Transport, read_json

# A user may store 1000 programs, and most of those are for the user's own.
_MOST_PROGRAMS = 64


class Kept(NamedTuple):
    transport: Transport
    # The name of each input on the server.
    names: Mapping[str, str]


class Leftovers:
    def __init__(self) -> None:
        self._start_afresh()
        atexit.register(self.free_all)
        if hasattr(os, "register_at_fork"):
            # A child must not free what its parent still needs.
            os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self._kept: dict[bytes, Kept] = {}
        # By their paths, the last used last.
        self._programs: dict[tuple[Transport, str], bool] = {}
        self._released = deque[bytes]()
        self._alarm = SimpleQueue[None]()
        self._lock = threading.Lock()
        self._sweeper: threading.Thread | None = None

    def add(self, token: bytes, kept: Kept) -> None:
        # First, so that a fast loop cannot outrun the sweeper and fill the quota.
        self.sweep()
        with self._lock:
            self._kept[token] = kept
            if self._sweeper is None:
                self._sweeper = threading.Thread(target=self._run, name="gradwire", daemon=True)
                self._sweeper.start()

    def add_program(self, transport: Transport, path: str) -> bool:
        """Gives whether it was there already."""
        with self._lock:
            known = self._programs.pop((transport, path), False)
            self._programs[transport, path] = True
            if len(self._programs) > _MOST_PROGRAMS:
                self._delete_program(*next(iter(self._programs)))
        return known

    def find(self, token: bytes) -> Kept | None:
        return self._kept.get(token)

    def release(self, token: bytes) -> None:
        """Takes no lock and does no I/O, since the garbage collector may call it anywhere."""
        self._released.append(token)
        self._alarm.put(None)

    def sweep(self) -> None:
        """Returns once all that has been released is gone."""
        with self._lock:
            while self._released:
                if kept := self._kept.pop(self._released.popleft(), None):
                    _delete(kept.transport, map(tensor_path, kept.names.values()))

    def free_all(self, transport: Transport | None = None) -> None:
        held = self._kept.copy().items()
        self._released.extend(token for token, kept in held if transport in (None, kept.transport))
        self.sweep()
        with self._lock:
            for owner, path in list(self._programs):
                if transport in (None, owner):
                    self._delete_program(owner, path)

    def _delete_program(self, transport: Transport, path: str) -> None:
        del self._programs[transport, path]
        _delete(transport, [path])

    def _run(self) -> None:
        while True:
            self._alarm.get()
            self.sweep()


def _delete(transport: Transport, paths: Iterable[str]) -> None:
    # A tensor that cannot be deleted now expires by its ttl.
    with suppress(Error):
        for path in paths:
            with suppress(NotFound):
                transport.send(Request("DELETE", path, repeatable=True), read_json, retry=False)


LEFTOVERS = Leftovers()
