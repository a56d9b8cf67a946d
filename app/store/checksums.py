"""Tells whether a tensor in a file is still what was written."""

import errno
import os
from pathlib import Path
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from app.pool.placement import HostTensor

_BLOCK_BYTES = 1 << 20
# These say that the process is short of something, and nothing about the file.
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class Damaged(Exception):
    """Its text ends a sentence that begins with the file, such as "is missing"."""


def checksum_of(data: bytes | memoryview, so_far: int = 0) -> int:
    return crc32(data, so_far)


def _as_damage(error: OSError) -> Exception:
    if error.errno in _SHORTAGES:
        return error
    missing = isinstance(error, FileNotFoundError)
    return Damaged("is missing" if missing else f"cannot be read ({error.strerror})")


class Stored(NamedTuple):
    host: HostTensor
    # Of its elements. None for what was stored in format 2.
    checksum: int | None = None

    @property
    def path(self) -> Path:
        assert self.host.file is not None
        return self.host.file

    def stat(self) -> os.stat_result:
        """Raises `Damaged` for what shows without reading."""
        try:
            status = self.path.stat()
        except OSError as error:
            raise _as_damage(error) from None
        if self.host.spec.nbytes and status.st_size < self.host.offset + self.host.spec.nbytes:
            raise Damaged("has been cut short")
        return status

    def verify(self) -> int:
        """Reads all of it, and gives its checksum or raises `Damaged`. For a thread."""
        self.stat()
        left, found = self.host.spec.nbytes, 0
        # It is read, not mapped, since a bad sector under a mapping is a SIGBUS.
        block = memoryview(bytearray(min(left, _BLOCK_BYTES)))
        try:
            with open(self.path, "rb", buffering=0) as file:
                file.seek(self.host.offset)
                while count := file.readinto(block[:left]):
                    left, found = left - count, checksum_of(block[:count], found)
        except OSError as error:
            raise _as_damage(error) from None
        if left or self.checksum not in (None, found):
            raise Damaged("does not match its checksum")
        return found

    def damage(self) -> str | None:
        """As `verify`, but it gives the text."""
        try:
            self.verify()
        except Damaged as damaged:
            return str(damaged)
        return None
