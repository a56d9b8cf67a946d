"""A server's hold on its state folder. Its database work runs on one thread, off the event loop."""

import asyncio
import fcntl
import itertools
import re
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any, TypeVar

from app.errors import Code, Problem, SetupError
from app.store import database, files
from app.store.cleanup import Cleanup
from app.store.keys import Keys

Statement = tuple[str, Sequence[Any]]
Outcome = TypeVar("Outcome")

# That of the user whom this task works for. So the thread's queue holds one request of each user.
DATABASE_TURN: ContextVar[asyncio.Lock | None] = ContextVar("database_turn", default=None)
# In one statement, for any version of SQLite.
MOST_VARIABLES = 999
_PLAIN_ROW = re.compile(r"\(\?(, \?)*\)")

# Given up when the disk is full, so that deleting can still be recorded.
_RESERVE_BYTES = 1 << 20
# A server that was just told to stop may still hold the lock.
_LOCK_PATIENCE = 5
_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE)


class State:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.tensors_folder, self.jobs_folder = self.folder / "tensors", self.folder / "jobs"
        self._reserve = self.folder / database.RESERVE
        database.refuse_if_lost(folder)
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = _locked(self.folder)
            # Opening takes a little room too.
            self._reserve.unlink(missing_ok=True)
            self._writer, self._reader = database.connect(folder), database.connect(folder)
            for each in (self.tensors_folder, self.jobs_folder):
                each.mkdir(mode=0o700, exist_ok=True)
            self.cleanup = Cleanup(self.folder)
            files.sync(self.folder)
        except OSError as error:
            raise SetupError(f"the state folder {folder} cannot be used: {error}") from None
        with suppress(Problem):
            self._restore_reserve()
        self.keys = Keys(self._reader)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="database")

    def close(self) -> None:
        self._thread.shutdown()
        self.cleanup.close()
        self._reader.close()
        self._writer.close()
        self._lock.close()

    async def rows(self, query: str, *values: Any) -> list[Any]:
        return await self._in_turn(lambda: self._writer.execute(query, values).fetchall())

    async def _in_turn(self, work: Callable[[], Outcome]) -> Outcome:
        async with DATABASE_TURN.get() or nullcontext():
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    async def change(
        self, statements: Iterable[Statement], frees: bool = False, flush: bool = True
    ) -> None:
        """All or none. One that `frees` works on a full disk too.

        Without `flush` it survives the server's death, but perhaps not the machine's. `statements`
        is read on the database's thread, so a generator keeps the work of making them off the loop.
        """
        await self._in_turn(lambda: self._change(list(_merged(statements)), frees, flush))

    def note(self, statement: Statement) -> None:
        """A change that nobody waits for. On a full disk it may be left out."""
        self._thread.submit(self._change, [statement], False, False)

    def _change(self, statements: list[Statement], frees: bool, flush: bool) -> None:
        if not statements:
            return
        if not frees:
            self._restore_reserve()
        try:
            self._commit(statements, flush)
        except Problem:
            if not frees:
                raise
            self._reserve.unlink(missing_ok=True)
            self._commit(statements, flush)

    def _commit(self, statements: list[Statement], flush: bool) -> None:
        writer = self._writer
        writer.execute(f"PRAGMA synchronous = {'FULL' if flush else 'NORMAL'}")
        try:
            writer.execute("BEGIN IMMEDIATE")
            for statement in statements:
                writer.execute(*statement)
            writer.execute("COMMIT")
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", None) not in _NO_ROOM:
                raise
            raise Problem(Code.DISK_FULL, files.disk_full(str(error))) from None
        finally:
            if writer.in_transaction:
                writer.execute("ROLLBACK")

    def _restore_reserve(self) -> None:
        if not self._reserve.exists():
            files.write_new(self._reserve, [bytes(_RESERVE_BYTES)])


def _merged(statements: Iterable[Statement]) -> Iterator[Statement]:
    """Joins runs of like inserts, since each statement has to win the GIL back from the loop."""
    for text, run in itertools.groupby(statements, key=lambda statement: statement[0]):
        start, keyword, row = text.rpartition(" VALUES ")
        if not (keyword and _PLAIN_ROW.fullmatch(row)):
            yield from run
            continue
        while some := [*itertools.islice(run, MOST_VARIABLES // row.count("?"))]:
            rows = ", ".join([row] * len(some))
            yield f"{start}{keyword}{rows}", [value for _, values in some for value in values]


def _locked(folder: Path) -> IO[str]:
    lock = open(folder / "server.lock", "w")  # noqa: SIM115
    deadline = time.monotonic() + _LOCK_PATIENCE
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return lock
        time.sleep(0.05)
    raise SetupError(f"another server uses the state folder {folder}: give this one a --state-dir")
