"""Memory that two processes map, and that vanishes with its last holder."""

import errno
import mmap
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from app import machine
from app.errors import Code, Problem, in_units
from app.pool import pages
from app.tensors import Array, pieces

# Memory that is kept for the next call is given back after this long.
IDLE_SECONDS = 20

_STEP = 1 << 20
# From here on, rounding up to a huge page wastes little.
_LARGE = 4 * pages.HUGE_PAGE


def anonymous_file() -> int:
    """A memfd takes nothing from /dev/shm, which Docker limits to 64 MB."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("gradwire")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


@contextmanager
def mapping(size: int) -> Iterator[None]:
    """A mapping that can never fit must not be told to try again."""
    try:
        yield
    except OSError as error:
        room = machine.address_space()
        if error.errno != errno.ENOMEM or room is None or size <= room:
            raise
        detail = f"this takes {in_units(size)} of address space, but ulimit -v leaves the server"
        raise Problem(Code.RESULT_TOO_LARGE, f"{detail} {in_units(room)}") from None


def _no_memory(size: int, error: OSError) -> Problem:
    detail = f"the server cannot get {in_units(size)} of shared memory ({error.strerror})"
    return Problem(Code.MEMORY_FULL, detail)


class SharedBuffer:
    """Either process may grow it. Views of an earlier, shorter mapping stay valid."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        # The bytes that have memory behind them. The file may be longer, with holes.
        self.committed = 0
        self._view = memoryview(bytearray())

    @staticmethod
    def rounded(size: int) -> int:
        step = pages.HUGE_PAGE if size > _LARGE else _STEP if size > _STEP else mmap.PAGESIZE
        return pieces(size, step) * step

    def view(self, size: int) -> memoryview:
        """The first `size` bytes, made to exist if they do not."""
        if size <= self.committed and size <= len(self._view):
            return self._view[:size]
        self.map(size)
        if size > self.committed:
            self._commit(size)
        return self._view[:size]

    def _commit(self, size: int) -> None:
        end = self.rounded(size)
        try:
            if size > _LARGE:
                start = self.committed if self.committed > _LARGE else 0
                pages.make_huge(self.fd, self._view, start, end)
            # So that a shortage is an error here, and no SIGBUS later.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self.fd, self.committed, end - self.committed)
        except OSError as error:
            raise _no_memory(size, error) from None
        self.committed = end

    def map(self, size: int) -> None:
        """Take address space alone, and some spare: a new mapping faults in each page anew."""
        if size <= len(self._view):
            return
        room, length = machine.address_space(), os.fstat(self.fd).st_size
        wanted = self.rounded(2 * size if room is None else size + size // 8)
        if length < size:
            try:
                os.ftruncate(self.fd, length := wanted)
            except OSError as error:
                raise _no_memory(size, error) from None
        with mapping(size):
            self._view = pages.mapped(self.fd, length if room is None else min(length, wanted))

    def unmap(self) -> None:
        """Gives back the address space of its mapping. The bytes stay."""
        self._view = memoryview(bytearray())

    def integers(self, count: int) -> Array:
        return np.frombuffer(self.view(8 * count), np.int64)

    def close(self) -> None:
        self.unmap()
        os.close(self.fd)
