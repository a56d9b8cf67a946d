"""The front process's pool of shared buffers.

Buffers are reused, since the page faults of a fresh one cost more than most ops. One that has not
been needed for a while is given back to the system.
"""

import asyncio
import itertools
import math
import os
import threading
import time
from contextlib import suppress

from app import machine
from app.errors import Code, Problem, in_units, reporting_a_shortage
from app.pool import pages
from app.pool.quota import Quota
from app.pool.shared_memory import IDLE_SECONDS, SharedBuffer, anonymous_file

_MOST_IDLE = 64
_SLOW_TO_FREE = 1 << 24
_ALWAYS_WORTH_KEEPING = 1 << 16


class PooledBuffer(SharedBuffer):
    _numbers = itertools.count()

    def __init__(self) -> None:
        super().__init__(anonymous_file())
        self.number = next(self._numbers)
        self.needed_at = time.monotonic()
        self.discarded = False
        # It has holes, or may have grown past what was counted for it, and so is not reused.
        self.tainted = False

    def discard(self) -> None:
        self.discarded = True
        if self.committed > _SLOW_TO_FREE:
            # With no room for a thread, it is freed here.
            with suppress(RuntimeError):
                return threading.Thread(target=self._free).start()
        return self._free()

    def _free(self) -> None:
        # Frees the pages now, though idle workers still map them.
        os.ftruncate(self.fd, 0)
        self.close()


class Lease:
    """A buffer in use. It returns to the pool when its last holder releases it.

    The buffer is picked when it is first needed, so a call that waits ties up none. A `tight` one
    is for keeping, and so must not be much larger than `expected`.
    """

    _numbers = itertools.count()

    def __init__(
        self, buffer_pool: "BufferPool", quota: Quota, expected: int | None, tight: bool = False
    ) -> None:
        self.number = next(self._numbers)
        self.size = 0
        self._buffer_pool, self._expected, self._tight = buffer_pool, expected, tight
        self._quota: Quota | None = quota
        self._buffer: PooledBuffer | None = None
        self._holders = 1

    @property
    def buffer(self) -> PooledBuffer:
        if self._buffer is None:
            self._buffer = self._buffer_pool.take(self._expected, self._tight)
        return self._buffer

    def resize(self, size: int) -> None:
        """Count this many bytes against the quota, or refuse."""
        assert self._quota is not None
        if size != self.size:
            self._quota.take(size - self.size)
            self.size = size
            self._buffer_pool.trim()

    def detach(self) -> None:
        """Its bytes are no longer those of a call in flight."""
        if self._quota is not None:
            self._quota.count(-self.size)
            self._quota = None

    def view(self) -> memoryview:
        return self.buffer.view(self.size) if self.size else memoryview(b"")

    def punch(self, holes: list[pages.Span]) -> None:
        """Gives pages that nobody will touch again back to the system."""
        buffer = self.buffer
        buffer.tainted = True
        if sum(length for _, length in holes) > _SLOW_TO_FREE:
            # With no room for a thread, they are freed here.
            with suppress(RuntimeError):
                punching = asyncio.get_running_loop().run_in_executor(
                    None, pages.punch, buffer.fd, holes
                )
                self.hold()
                return punching.add_done_callback(lambda _: self.release())
        return pages.punch(buffer.fd, holes)

    def hold(self) -> "Lease":
        self._holders += 1
        return self

    def release(self) -> None:
        self._holders -= 1
        if self._holders == 0:
            self.detach()
            if self._buffer is not None:
                self._buffer_pool.take_back(self._buffer, self.size)

    def __enter__(self) -> "Lease":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


def _no_room(quota: Quota, more: int) -> Problem:
    return Problem(
        Code.MEMORY_FULL,
        f"calls in flight hold {in_units(quota.used)} of the server's "
        f"{in_units(quota.limit)} for bodies and replies; try again shortly",
    )


class BufferPool:
    def __init__(self, limit: int) -> None:
        self.quota = Quota(limit, _no_room)
        self.idle_bytes = 0
        self._idle: list[PooledBuffer] = []
        self._most_idle = min(_MOST_IDLE, machine.open_files() // 16)

    def take(self, expected: int | None, tight: bool) -> PooledBuffer:
        """The smallest idle buffer that fits. For a size not known, the one last used."""
        if expected is None:
            chosen = self._idle[-1] if self._idle and not tight else None
        else:
            most = 1.25 * SharedBuffer.rounded(expected) if tight else math.inf
            chosen = None
            for each in self._idle:
                if expected <= each.committed <= most:
                    chosen, most = each, each.committed
        if chosen is not None:
            return self._removed(chosen)
        with reporting_a_shortage():
            return PooledBuffer()

    def _removed(self, buffer: PooledBuffer) -> PooledBuffer:
        self._idle.remove(buffer)
        self.idle_bytes -= buffer.committed
        return buffer

    def trim(self) -> None:
        room = self.quota.limit - self.quota.used
        while self._idle and (self.idle_bytes > room or len(self._idle) > self._most_idle):
            self._removed(self._idle[0]).discard()

    def take_back(self, buffer: PooledBuffer, used: int) -> None:
        if buffer.tainted:
            buffer.discard()
            return
        # A trickle of small calls must not keep a huge buffer alive.
        if buffer.committed <= max(4 * used, _ALWAYS_WORTH_KEEPING):
            buffer.needed_at = time.monotonic()
        self._idle.append(buffer)
        self.idle_bytes += buffer.committed
        self.trim()

    def discard_unneeded(self, idle_seconds: float = IDLE_SECONDS) -> None:
        border = time.monotonic() - idle_seconds
        for buffer in [each for each in self._idle if each.needed_at <= border]:
            self._removed(buffer).discard()

    def discard_idle(self) -> None:
        """When the process is short of descriptors or of address space."""
        self.discard_unneeded(0)
