"""What one model has on a server: kept while it lives, sent again if lost, and freed after it."""

import atexit
import hashlib
import json
import os
import re
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from itertools import count
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import xxhash

from gradwire._arrays import as_array
from gradwire._calls import Callee
from gradwire._client import Client
from gradwire._errors import ConnectionFailed, Error, NotFound
from gradwire._tensors import tensor_path
from gradwire._transport import Request, Transport, read_json, segment

# What a killed script leaves expires after this long. A living one renews it.
TTL_SECONDS: float = 3600
_RENEWALS_PER_TTL = 6
# A name that is used again costs the server no write to its database, so a free one waits a while.
_SPARE_SECONDS = 5
# Of each argument. A training and a validation set often take turns.
_VALUES_REMEMBERED = 2
_PROGRAM = re.compile(r"(torch\.[0-9a-f]{16}\.)[0-9a-f]{16}")

Answer = TypeVar("Answer")


def digest_of(x: torch.Tensor) -> Hashable:
    """Of the content, since a write through NumPy or `.data` leaves no other trace."""
    array = np.ascontiguousarray(as_array("a tensor", x))
    return x.dtype, x.shape, xxhash.xxh3_128_digest(array.reshape(-1).view(np.uint8).data)


class Kept:
    """A name on the server, which is free again once this is dropped."""

    def __init__(self, name: str) -> None:
        self.name, self.present = name, False


class Input(NamedTuple):
    """A local tensor, which is sent unless the server has it."""

    tensor: torch.Tensor
    digest: Hashable
    kept: Kept


class Source:
    """A program, which is stored at its first call."""

    def __init__(self, document: Mapping[str, Any]) -> None:
        self.document = document
        self.digest = hashlib.sha256(json.dumps(document).encode()).hexdigest()[:16]


class Workspace:
    def __init__(self, client: Client) -> None:
        self.client, self.prefix = client, f"torch.{os.urandom(8).hex()}."
        # Further names that must not expire.
        self.resident_names: set[str] = set()
        self._stored: set[str] = set()
        self._numbers = count()
        self._kept: weakref.WeakValueDictionary[Hashable, Kept] = weakref.WeakValueDictionary()
        self._recent = defaultdict[Hashable, deque[Kept]](lambda: deque(maxlen=_VALUES_REMEMBERED))
        # Each with the time when it became free.
        self._spare = deque[tuple[str, float]]()
        self._lock = threading.Lock()
        self.process = os.getpid()
        _CARETAKER.adopt(self)

    def kept(self, content: Hashable | None = None, place: Hashable | None = None) -> Kept:
        """Equal `content` gives the same one. The last few of each `place` are held on to."""
        key = object() if content is None else content
        with self._lock:
            if (kept := self._kept.get(key)) is None:
                try:
                    name, _ = self._spare.pop()
                except IndexError:
                    name = f"{self.prefix}{next(self._numbers)}"
                kept = self._kept[key] = Kept(name)
                weakref.finalize(kept, _free, self._spare, name).atexit = False
            if place is not None:
                with suppress(ValueError):
                    self._recent[place].remove(kept)
                self._recent[place].append(kept)
        return kept

    def input(self, tensor: torch.Tensor, place: Hashable | None = None) -> Input:
        digest = digest_of(tensor)
        return Input(tensor, digest, self.kept(digest, place))

    def call(
        self,
        program: Source,
        tensors: Mapping[str, Any],
        variables: Mapping[str, Any],
        keep: Mapping[str, Kept | str],
    ) -> dict[str, Any]:
        """Gives the results that are not kept. Of `tensors`, only the program's inputs count."""
        if self.process != os.getpid():
            raise RuntimeError("a forked process cannot share its parent's model on the server")
        callee = Callee(self.client._transport, "programs", self.prefix + program.digest)
        if callee.name not in self._stored:
            self._store(callee, program)
        given, keep, sent = {}, dict(keep), set[Kept]()
        for name in program.document["inputs"]:
            given[name] = each = tensors[name]
            kept = each.kept if isinstance(each, Input) else each
            if isinstance(each, Input) and not kept.present:
                given[name] = each.tensor
                if kept not in sent:
                    sent.add(kept)
                    keep[name] = kept
            elif isinstance(kept, Kept):
                given[name] = self.client.tensor(kept.name)
        names = {result: to if isinstance(to, str) else to.name for result, to in keep.items()}
        options = {"keep": names, "ttl": TTL_SECONDS} if names else {}
        results = callee.call(given, {**variables, **options})
        for kept in keep.values():
            if isinstance(kept, Kept):
                kept.present = True
        return {name: array for name, array in results.items() if name not in names}

    def recovering(self, attempt: Callable[[], Answer], repeatable: bool = True) -> Answer:
        """If the server has lost anything, it tries once more as if the server had nothing."""
        try:
            return self._across_a_restart(attempt, repeatable)
        except NotFound:
            self._stored.clear()
            for kept in self._all_kept():
                kept.present = False
        return self._across_a_restart(attempt, repeatable)

    def _across_a_restart(self, attempt: Callable[[], Answer], repeatable: bool) -> Answer:
        transport = self.client._transport
        try:
            return attempt()
        except ConnectionFailed as error:
            if not transport.has_had_a_reply or not (repeatable or error.code == "unreachable"):
                raise
        # The transport repeats this until the server answers, for up to `retry_for` seconds.
        query = {"prefix": self.prefix}
        listing = Request("GET", "/v1/tensors", query, repeatable=True, follows_a_reply=True)
        transport.send(listing, read_json)
        return attempt()

    def _all_kept(self) -> list[Kept]:
        with self._lock:
            return list(self._kept.values())

    def claim(self, program: str) -> None:
        """For a program that is about to be stored, and is to go when this does."""
        if not self._stored:
            # A program cannot expire, so a tensor that can shows whether its owner still lives.
            self.client.put(self.prefix + "lease", True, ttl=TTL_SECONDS)
            self.resident_names.add(self.prefix + "lease")
            self._delete_abandoned_programs()
        _CARETAKER.note_program(self, program)

    def put_all(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self.client.put_all(tensors, self.prefix, ttl=TTL_SECONDS)
        self.resident_names.update(self.prefix + key for key in tensors)

    def _store(self, callee: Callee, program: Source) -> None:
        self.claim(callee.name)
        callee.transport.json("PUT", callee.path, program.document)
        self._stored.add(callee.name)

    def _delete_abandoned_programs(self) -> None:
        found = [_PROGRAM.fullmatch(each["name"]) for each in self.client.programs()]
        living = {each.name for each in self.client.tensors(prefix="torch.")}
        for match in filter(None, found):
            if match[1] + "lease" not in living:
                _quietly(self.client._transport, "DELETE", f"/v1/programs/{match[0]}")

    def delete_spare_names(self) -> None:
        with suppress(IndexError, ValueError):
            while time.monotonic() > (oldest := self._spare[0])[1] + _SPARE_SECONDS:
                self._spare.remove(oldest)
                _quietly(self.client._transport, "DELETE", tensor_path(oldest[0]))

    def renew(self) -> None:
        """To ask for a tensor's size is a use of it, which starts its time to live afresh."""
        kept = [each.name for each in self._all_kept() if each.present]
        for name in (*self.resident_names.copy(), *kept):
            if not _quietly(
                self.client._transport, "POST", "/v1/ops/size", use=f"x:{name}", dry_run="true"
            ):
                return


def _free(spare: deque[tuple[str, float]], name: str) -> None:
    spare.append((name, time.monotonic()))


def _quietly(transport: Transport, method: str, path: str, **query: str) -> bool:
    """Gives whether the server could be reached. What cannot be done now is left to expiry."""
    try:
        transport.send(Request(method, path, query, repeatable=True), read_json, retry=False)
    except Error as error:
        return not isinstance(error, ConnectionFailed)
    return True


class _Belongings(NamedTuple):
    workspace: "weakref.ref[Workspace]"
    transport: Transport
    programs: set[str]


class _Caretaker:
    """One thread that renews what the living workspaces have, and deletes what others have left."""

    def __init__(self) -> None:
        self._start_afresh()
        atexit.register(self.sweep, everything=True)
        if hasattr(os, "register_at_fork"):
            # A child must not free what its parent still needs.
            os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self._known: dict[str, _Belongings] = {}
        self._alarm = SimpleQueue[object]()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def adopt(self, workspace: Workspace) -> None:
        # The garbage collector may call this anywhere, and `put` takes no lock.
        reference = weakref.ref(workspace, self._alarm.put)
        self._known[workspace.prefix] = _Belongings(reference, workspace.client._transport, set())
        self._alarm.put(None)
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="gradwire", daemon=True)
            self._thread.start()

    def note_program(self, workspace: Workspace, name: str) -> None:
        if belongings := self._known.get(workspace.prefix):
            belongings.programs.add(name)

    def sweep(self, everything: bool = False) -> None:
        with self._lock:
            for prefix, (workspace, transport, programs) in self._known.copy().items():
                if everything or workspace() is None:
                    del self._known[prefix]
                    if programs and _quietly(transport, "DELETE", "/v1/tensors", prefix=prefix):
                        for name in programs:
                            _quietly(transport, "DELETE", f"/v1/programs/{segment(name)}")

    def _run(self) -> None:
        renewed = time.monotonic()
        while True:
            with suppress(Empty):
                self._alarm.get(timeout=min(_SPARE_SECONDS, TTL_SECONDS / _RENEWALS_PER_TTL))
            self.sweep()
            due = time.monotonic() >= renewed + TTL_SECONDS / _RENEWALS_PER_TTL
            renewed = time.monotonic() if due else renewed
            _look_after((each.workspace() for each in self._known.copy().values()), due)


def _look_after(workspaces: Iterable[Workspace | None], renew: bool) -> None:
    for workspace in filter(None, workspaces):
        workspace.delete_spare_names()
        if renew:
            workspace.renew()


_CARETAKER = _Caretaker()
