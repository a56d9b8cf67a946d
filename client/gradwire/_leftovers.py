"""Inputs that are kept on a server for a backward pass, and their removal."""

import atexit
import os
import threading
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from queue import SimpleQueue
from typing import NamedTuple

from gradwire._errors import Error, NotFound
from gradwire._tensors import tensor_path
from gradwire._transport import Request, Transport, read_json


class Kept(NamedTuple):
    transport: Transport
    # The name of each input on the server.
    names: Mapping[str, str]
    # Whether the first backward pass frees them, as no Python object will say when to.
    single_use: bool


class Leftovers:
    def __init__(self) -> None:
        self._start_afresh()
        atexit.register(self.free_all)
        if hasattr(os, "register_at_fork"):
            # A child must not free what its parent still needs.
            os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self._kept: dict[bytes, Kept] = {}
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
                    _delete(kept)

    def free_all(self, transport: Transport | None = None) -> None:
        held = self._kept.copy().items()
        self._released.extend(token for token, kept in held if transport in (None, kept.transport))
        self.sweep()

    def _run(self) -> None:
        while True:
            self._alarm.get()
            self.sweep()


def _delete(kept: Kept) -> None:
    # What cannot be deleted now expires by its ttl.
    with suppress(Error):
        for name in kept.names.values():
            with suppress(NotFound):
                request = Request("DELETE", tensor_path(name), repeatable=True)
                kept.transport.send(request, read_json, retry=False)


LEFTOVERS = Leftovers()
