"""A request that has been let in: its body, the memory that it holds, and its deadline."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from typing import TypeVar

from app.errors import Code, Problem, in_units
from app.pool.buffers import BufferStock, Lease
from app.pool.messages import Caller
from app.pool.placement import Resident
from app.service.accounts import Account
from app.store.keys import User

Held = TypeVar("Held", Lease, Resident)


def check_body_size(size: int, limit: int) -> None:
    if size > limit:
        detail = f"the body has {size} bytes or more, but the limit is {limit} ({in_units(limit)})"
        raise Problem(Code.BODY_TOO_LARGE, detail)


class Admission:
    def __init__(
        self, user: User, request_id: str, account: Account, stock: BufferStock, held: ExitStack
    ) -> None:
        self.user = user
        self.caller = Caller(user.name, request_id)
        self.account = account
        self.allowance = account.allowance_of_a_call()
        self._stock = stock
        self._held = held
        self._deadline: asyncio.Timeout | None = None
        self._interruption: Exception | None = None
        self._began, self._seconds = 0.0, 0.0

    def own(self, held: Held) -> Held:
        """Takes over a hold, until the request ends."""
        self._held.callback(held.release)
        return held

    def lease(self, expected: int | None, snug: bool = False) -> Lease:
        """For about this many bytes, which are counted at once."""
        lease = self.own(Lease(self._stock, self.allowance, expected, snug))
        lease.resize(expected or 0)
        return lease

    @asynccontextmanager
    async def within(self, seconds: float | None) -> AsyncIterator[None]:
        """What runs in here is stopped by the deadline, or by `interrupt`."""
        self._began, self._seconds = asyncio.get_running_loop().time(), seconds or 0
        try:
            async with asyncio.timeout(seconds) as self._deadline:
                yield
        except TimeoutError:
            if self._interruption is not None:
                raise self._interruption from None
            detail = f"the call was not done within its deadline of {self._seconds:g} s"
            raise Problem(Code.DEADLINE_EXCEEDED, detail, "timeout") from None
        finally:
            self._deadline = self._interruption = None

    def move_deadline(self, seconds: float) -> None:
        """For a timeout that only the body tells. It counts from the start of `within`."""
        if self._deadline and not self._deadline.expired() and self._interruption is None:
            self._seconds = seconds
            self._deadline.reschedule(self._began + seconds)

    def interrupt(self, reason: Exception) -> bool:
        """Brings the deadline forward to now, with another error. False if it is too late."""
        if self._deadline is None or self._deadline.expired():
            return False
        self._interruption = reason
        self._deadline.reschedule(0)
        return True

    def room_for_a_body(self, size: int | None, limit: int) -> "Upload":
        check_body_size(size or 0, limit)
        if (size or 0) > self.allowance.limit:
            detail = f"the body has {in_units(size or 0)}, but your limit on memory in flight is"
            raise Problem(Code.BODY_TOO_LARGE, f"{detail} {in_units(self.allowance.limit)}")
        self.allowance.check(size or 0)
        return Upload(self.own(Lease(self._stock, self.allowance, size)), size or 0, limit)


class Upload:
    """Memory is taken as bytes arrive, so a claimed length alone ties up none."""

    def __init__(self, lease: Lease, claimed: int, limit: int) -> None:
        self.lease, self._claimed, self._limit = lease, claimed, limit

    def space(self, count: int) -> memoryview:
        """For the next bytes. `arrived` then says how many came."""
        start, buffer = self.lease.size, self.lease.buffer
        if start == 0:
            buffer.map(self._claimed)
        return buffer.view(start + count)[start:]

    def arrived(self, count: int) -> None:
        check_body_size(self.lease.size + count, self._limit)
        self.lease.resize(self.lease.size + count)

    def append(self, chunk: bytes) -> None:
        if chunk:
            self.space(len(chunk))[:] = chunk
            self.arrived(len(chunk))
