"""The relay process, from the outside."""

import asyncio
import dataclasses
import json
import pickle
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

from app.pool.cluster.ipc import LONGEST_REQUEST, NodeInfo, Open
from app.pool.ipc import LENGTH, Evict
from app.pool.process import ENTRY_POINT
from app.settings import Limits

_SEND_SECONDS = 5
_FORGOTTEN_AT_ONCE = LONGEST_REQUEST // 16


class Connection:
    def __init__(self) -> None:
        self._requests, self._their_requests = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._requests.settimeout(_SEND_SECONDS)
        self._heartbeats, self._their_census = socket.socketpair()
        self._process: asyncio.subprocess.Process | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._evicted: set[int] = set()

    async def open(self, address: str, limits: Limits, environment: Mapping[str, str]) -> None:
        fds = (self._their_requests.fileno(), self._their_census.fileno())
        self._process = await asyncio.create_subprocess_exec(
            sys.executable, "-P", ENTRY_POINT, "relay", *map(str, fds),
            json.dumps(dataclasses.asdict(limits)), address,
            stdin=asyncio.subprocess.DEVNULL,
            # Ray prints notices there, which would break the log's format.
            stdout=asyncio.subprocess.DEVNULL,
            pass_fds=fds,
            env=environment,
            cwd=environment["HOME"],
            start_new_session=True,
        )  # fmt: skip
        self._their_requests.close()
        self._their_census.close()
        self._reader, self._writer = await asyncio.open_unix_connection(sock=self._heartbeats)

    async def next_census(self) -> list[NodeInfo]:
        """Raises EOFError once the relay has ended."""
        (length,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
        nodes: list[NodeInfo] = pickle.loads(await self._reader.readexactly(length))
        return nodes

    def request(self, message: Open | Evict, fds: Sequence[int] = ()) -> None:
        """If the relay is gone, `next_census` will say so."""
        try:
            socket.send_fds(self._requests, [pickle.dumps(message)], fds)
        except OSError:
            self._kill()

    def evict(self, resident: int) -> None:
        if not self._evicted:
            asyncio.get_running_loop().call_soon(self._send_evictions)
        self._evicted.add(resident)

    def _send_evictions(self) -> None:
        numbers, self._evicted = list(self._evicted), set()
        for start in range(0, len(numbers), _FORGOTTEN_AT_ONCE):
            self.request(Evict(numbers[start : start + _FORGOTTEN_AT_ONCE]))

    def _kill(self) -> None:
        if self._process is not None:
            with suppress(ProcessLookupError):
                self._process.kill()

    async def close(self) -> None:
        """Ray then ends the relay's actors, and frees its objects."""
        self._kill()
        (self._writer or self._heartbeats).close()
        for end in (self._requests, self._their_requests, self._their_census):
            end.close()
        if self._process is not None:
            await self._process.wait()
