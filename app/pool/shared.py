"""Memory that two processes map, and that vanishes with its last holder."""

import mmap
import os
import tempfile

import numpy as np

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
        try:
            self.map(size)
            if size > self.committed:
                end = self.rounded(size)
                if size > _LARGE:
                    start = self.committed if self.committed > _LARGE else 0
                    pages.make_huge(self.fd, self._view, start, end)
                # So that a shortage is an error here, and no SIGBUS later.
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(self.fd, self.committed, end - self.committed)
                self.committed = end
        except OSError as error:
            detail = f"the server cannot get {in_units(size)} of shared memory ({error.strerror})"
            raise Problem(Code.MEMORY_FULL, detail) from None
        return self._view[:size]

    def map(self, size: int) -> None:
        """Take address space alone, and some spare: a new mapping faults in each page anew."""
        if size > len(self._view):
            length = os.fstat(self.fd).st_size
            if length < size:
                length = self.rounded(2 * size)
                os.ftruncate(self.fd, length)
            self._view = pages.mapped(self.fd, length)

    def integers(self, count: int) -> Array:
        return np.frombuffer(self.view(8 * count), np.int64)

    def close(self) -> None:
        self._view = memoryview(bytearray())
        os.close(self.fd)
