"""A worker process, from the outside."""

import asyncio
import dataclasses
import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import app
from app.pool.handle import WorkerHandle
from app.pool.ipc import DEVICE_LOST
from app.pool.shared_memory import SharedBuffer
from app.settings import Limits

# Started by its path and with -P, so that no folder named `app` can stand in for ours.
ENTRY_POINT = Path(app.__file__).parent.parent / "gradwire_server.py"
# Parallel work is ours to share out; a library's own threads would only compete with it.
ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS"), "1")


class LedgerSlot(NamedTuple):
    """A worker's place in the page where all count their memory.

    The page's second half has the same places again, for the memory of tasks that are paused.
    """

    page: SharedBuffer
    slot: int
    slots: int


class WorkerProcess(WorkerHandle):
    def __init__(self, device: str, ledger: LedgerSlot, limits: Limits) -> None:
        super().__init__(device)
        self.ledger, self._limits = ledger, limits
        self._process: asyncio.subprocess.Process | None = None

    def __str__(self) -> str:
        return f"worker {self._process.pid if self._process else None}"

    async def _launch(self, tasks: int, reports: int, signals: int) -> None:
        page, slot, slots = self.ledger
        fds = (tasks, reports, signals, page.fd)
        self._process = await asyncio.create_subprocess_exec(
            sys.executable, "-P", ENTRY_POINT, "worker", *map(str, (*fds, slot, slots)),
            json.dumps(dataclasses.asdict(self._limits)), self.device,
            stdin=asyncio.subprocess.DEVNULL,
            pass_fds=fds,
            env=os.environ | ONE_THREAD,
            # Out of reach of the terminal's Ctrl-C, so that its call can finish.
            start_new_session=True,
        )  # fmt: skip

    def kill(self) -> None:
        if self._process is not None:
            with suppress(ProcessLookupError):
                self._process.kill()

    async def _wait_for_exit(self) -> str:
        try:
            return _cause_of_death(await self._process.wait() if self._process else None)
        finally:
            page, slot, slots = self.ledger
            page.integers(2 * slots)[slot::slots] = 0


def _cause_of_death(status: int | None) -> str:
    if status == DEVICE_LOST:
        return "a fault on the GPU"
    return str(signal.strsignal(-status)) if status and status < 0 else f"exit status {status}"
