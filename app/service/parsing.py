"""Turns a program's text into a `Program`, without holding up the front process.

A long program is millions of Python objects. Even on a thread they would stop the event loop, in
the JSON parser and in each full garbage collection. So a worker reads it and sends back its header.
"""

import asyncio
from contextlib import suppress

from app.cache import WeighedCache
from app.calls.programs import LONG_PROGRAM_BYTES, Program, parse_program
from app.pool.buffers import BufferPool, Lease
from app.pool.ipc import Caller, Parse
from app.pool.tasks import Task
from app.service.accounts import Accounts
from app.service.devices import Devices
from app.service.tensor_io import whole
from app.service.threads import in_thread

# A program's text takes as long to check as this many times its bytes take to go through.
_SLOWNESS = 8
# A short program stays in memory with its steps, which weigh this many times its text.
_SWELLING = 8
# Programs can be stored while the server is starting, so a long one waits this long for a worker.
_START_SECONDS = 60


class Parser:
    def __init__(self, accounts: Accounts, devices: Devices, buffer_pool: BufferPool) -> None:
        self._accounts, self._devices, self._buffer_pool = accounts, devices, buffer_pool
        self._parsed: WeighedCache[Program] = WeighedCache(1 << 26)

    async def stored(self, user: str, name: str, text: str) -> Program:
        """One that has been checked before. Any time that it takes is that of `user`."""
        if (program := self._parsed.get((name, text))) is None:
            # Of many calls that come together, only the first has to read it.
            async with self._accounts[user].parsing:
                program = self._parsed.get((name, text)) or await self.parse(
                    user, name, text.encode()
                )
                self._remember(program, text)
        return program

    async def parse(self, user: str, name: str, body: bytes) -> Program:
        if len(body) <= LONG_PROGRAM_BYTES:
            program = await in_thread(lambda: parse_program(name, body), _SLOWNESS * len(body))
        else:
            program = await self._in_a_worker(user, name, body)
        self._remember(program, program.text)
        return program

    def _remember(self, program: Program, text: str) -> None:
        weight = len(text) * (1 if program.is_header else _SWELLING)
        self._parsed.put((program.name, text), program, weight)

    async def _in_a_worker(self, user: str, name: str, body: bytes) -> Program:
        pool, quota = self._devices.pool_of("cpu"), self._accounts[user].call_quota()
        with suppress(TimeoutError):
            await asyncio.wait_for(pool.became_ready.wait(), _START_SECONDS)
        with (
            Lease(self._buffer_pool, quota, len(body)) as text,
            Lease(self._buffer_pool, quota, 0) as reply,
        ):
            text.resize(len(body))
            text.view()[:] = body
            work, reads = Parse(name, text.number), [whole(text)]
            completed = await pool.run(Task(Caller(user, f"for {name}"), work, reply, reads))
        program: Program = completed.outcome
        return program
