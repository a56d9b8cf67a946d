"""The front process's stock of shared buffers.

Buffers are reused, since the page faults of a fresh one cost more than most ops. One that has not
been needed for a while is given back to the system.
"""

import itertools
import os
import threading
import time

from app.errors import Code, Problem, in_units
from app.pool.shared import SharedBuffer, anonymous_file

_IDLE_SECONDS = 20
_MOST_IDLE = 64
_SLOW_TO_FREE = 1 << 24
_ALWAYS_WORTH_KEEPING = 1 << 16


class StockedBuffer(SharedBuffer):
    _numbers = itertools.count()

    def __init__(self) -> None:
        super().__init__(anonymous_file())
        self.number = next(self._numbers)
        self.needed_at = time.monotonic()
        self.discarded = False
        # It may have grown past what was counted for it, and so is not kept.
        self.spoiled = False

    def discard(self) -> None:
        self.discarded = True
        if self.committed > _SLOW_TO_FREE:
            threading.Thread(target=self._free).start()
        else:
            self._free()

    def _free(self) -> None:
        # Frees the pages now, though idle workers still map them.
        os.ftruncate(self.fd, 0)
        self.close()


class Lease:
    """A buffer in use. It returns to the stock when its last holder releases it."""

    def __init__(self, stock: "BufferStock", buffer: StockedBuffer) -> None:
        self.buffer = buffer
        self.size = 0
        self._stock = stock
        self._holders = 1

    def resize(self, size: int) -> None:
        """Count this many bytes against the limit, or refuse."""
        if size > self.size:
            self._stock.make_room(size - self.size)
        self._stock.leased_bytes += size - self.size
        self.size = size

    def view(self) -> memoryview:
        return self.buffer.view(self.size)

    def hold(self) -> "Lease":
        self._holders += 1
        return self

    def release(self) -> None:
        self._holders -= 1
        if self._holders == 0:
            self._stock.take_back(self)

    def __enter__(self) -> "Lease":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


class BufferStock:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.leased_bytes = 0
        self._idle: list[StockedBuffer] = []

    @property
    def idle_bytes(self) -> int:
        return sum(buffer.committed for buffer in self._idle)

    def lease(self, expected: int | None) -> Lease:
        """The smallest idle buffer that fits. For a size not known, the one last used."""
        if expected is None:
            chosen = self._idle[-1] if self._idle else None
        else:
            fitting = (buffer for buffer in reversed(self._idle) if buffer.committed >= expected)
            chosen = min(fitting, key=lambda buffer: buffer.committed, default=None)
        if chosen is not None:
            self._idle.remove(chosen)
            return Lease(self, chosen)
        try:
            return Lease(self, StockedBuffer())
        except OSError as error:
            raise Problem(
                Code.MEMORY_FULL, f"the server cannot open a buffer ({error.strerror})"
            ) from None

    def check_room(self, size: int) -> None:
        if self.leased_bytes + size > self.limit:
            raise Problem(
                Code.MEMORY_FULL,
                f"calls in flight hold {in_units(self.leased_bytes)} of the server's "
                f"{in_units(self.limit)} for bodies and replies; try again shortly",
            )

    def make_room(self, size: int) -> None:
        self.check_room(size)
        self._trim(size)

    def _trim(self, size: int) -> None:
        while self._idle and self.leased_bytes + size + self.idle_bytes > self.limit:
            self._idle.pop(0).discard()

    def take_back(self, lease: Lease) -> None:
        buffer = lease.buffer
        self.leased_bytes -= lease.size
        if buffer.spoiled:
            buffer.discard()
            return
        # A trickle of small calls must not keep a huge buffer alive.
        if buffer.committed <= max(4 * lease.size, _ALWAYS_WORTH_KEEPING):
            buffer.needed_at = time.monotonic()
        self._idle.append(buffer)
        if len(self._idle) > _MOST_IDLE:
            self._idle.pop(0).discard()
        self._trim(0)
        self.discard_unneeded()

    def discard_unneeded(self, idle_seconds: float = _IDLE_SECONDS) -> None:
        border = time.monotonic() - idle_seconds
        for buffer in [each for each in self._idle if each.needed_at <= border]:
            self._idle.remove(buffer)
            buffer.discard()
