"""A resident in a file, which is verified before it is used."""

import asyncio
import logging
import os
from contextlib import suppress

from app.errors import Code, Problem
from app.pool.placement import Resident
from app.service.threads import in_disk_thread
from app.store.checksums import Damaged, Stored
from app.store.tensors import TensorStore

_log = logging.getLogger(__name__)


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class Durable(Resident):
    """Its file is read whole at the first use after a start, and again if it has been written to.

    Damage is final until the next start, because workers may have mapped the damaged file.
    """

    def __init__(self, name: str, stored: Stored, store: TensorStore, just_written: bool) -> None:
        super().__init__(stored.host.spec, stored.host)
        self._name, self.stored, self._store = name, stored, store
        self._damage: str | None = None
        self._verifying = asyncio.Lock()
        self._verified: tuple[int, ...] | None = None
        if just_written:
            with suppress(Damaged):
                self._verified = _version(stored.stat())

    def _note(self, damaged: Damaged) -> None:
        self._damage = str(damaged)
        detail = "%s %s, and holds the tensor %s; run `gradwire-server check`"
        _log.error(detail, self.stored.path, damaged, self._name)

    def _look(self) -> tuple[int, ...] | None:
        """The file's version, or None if it is known to be damaged. It reads nothing."""
        try:
            return None if self._damage else _version(self.stored.stat())
        except Damaged as damaged:
            self._note(damaged)
            return None

    @property
    def damaged(self) -> bool:
        return self._look() is None

    def refusal(self, name: str, field: str | None) -> Problem:
        detail = f"the file of {name} in the state folder {self._damage}; send it again"
        return Problem(Code.TENSOR_LOST, detail, field)

    async def verify(self, field: str) -> None:
        async with self._verifying:
            if (version := self._look()) not in (None, self._verified):
                try:
                    checksum = await in_disk_thread(self.stored.verify)
                except Damaged as damaged:
                    self._note(damaged)
                else:
                    self._verified = version
                    if self.stored.checksum is None:
                        self.stored = self.stored._replace(checksum=checksum)
                        self._store.note_checksum(self.stored)
        if self._damage:
            raise self.refusal(self._name, field)
