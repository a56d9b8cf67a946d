"""A request that has been let in: its body, the memory that it holds, and its deadline."""

from collections.abc import Iterable

from app.errors import Code, Problem, in_units
from app.pool.buffers import BufferPool, Lease
from app.pool.ipc import Caller
from app.pool.placement import Resident, release_all
from app.service.accounts import Account
from app.service.deadline import Deadline
from app.service.write_order import now
from app.store.keys import User


def check_body_size(size: int, limit: int) -> None:
    if size > limit:
        detail = f"the body has {size} bytes or more, but the limit is {limit} ({in_units(limit)})"
        raise Problem(Code.BODY_TOO_LARGE, detail)


class Admission:
    """It counts among `in_flight`, and keeps what it owns, until its `with` block ends."""

    def __init__(
        self,
        user: User,
        request_id: str,
        account: Account,
        buffer_pool: BufferPool,
        in_flight: set["Admission"],
        counted: bool,
    ) -> None:
        self.user = user
        self.arrived = now()
        self.caller = Caller(user.name, request_id)
        self.account = account
        self.quota = account.call_quota()
        self.deadline = Deadline()
        self._buffer_pool, self._in_flight, self._counted = buffer_pool, in_flight, counted
        self._leases: list[Lease] = []
        self._residents: list[Resident] = []

    def __enter__(self) -> "Admission":
        self.account.calls.take(self._counted)
        self._in_flight.add(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self._in_flight.remove(self)
        self.account.calls.count(-self._counted)
        residents, self._residents = self._residents, []
        release_all(residents)
        while self._leases:
            self._leases.pop().release()

    def own(self, resident: Resident) -> Resident:
        """Takes over a hold, until the request ends."""
        self._residents.append(resident)
        return resident

    def own_all(self, held: Iterable[Resident]) -> None:
        self._residents += held

    def lease(self, expected: int | None, tight: bool = False) -> Lease:
        """For about this many bytes, which are counted at once."""
        self._leases.append(lease := Lease(self._buffer_pool, self.quota, expected, tight))
        lease.resize(expected or 0)
        return lease

    def room_for_a_body(self, size: int | None, limit: int) -> "Upload":
        check_body_size(size or 0, limit)
        if (size or 0) > self.quota.limit:
            detail = f"the body has {in_units(size or 0)}, but your limit on memory in flight is"
            raise Problem(Code.BODY_TOO_LARGE, f"{detail} {in_units(self.quota.limit)}")
        self.quota.check(size or 0)
        self._leases.append(lease := Lease(self._buffer_pool, self.quota, size))
        return Upload(lease, size or 0, limit)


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
