"""The shared buffers that hold one user's kept tensors.

A buffer costs a descriptor, so all that one call keeps lies in one. The pages of a tensor that ends
before its neighbours go back to the system, and buffers that hold little are merged.
"""

import asyncio
import mmap
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from app.errors import Problem
from app.memory import aligned
from app.pool import pages
from app.pool.buffers import Lease
from app.pool.placement import Resident
from app.pool.quota import Quota

# Tensors that are deleted one by one can all go within this time, and leave a buffer fit for reuse.
_TRIM_SECONDS = 0.1
# The event loop does the copying, so a merge is bounded.
_SMALL_BYTES, _MERGED_AT_ONCE = 1 << 20, 16


class KeptBuffers:
    def __init__(self, count: Quota, of_all_users: Quota) -> None:
        """Both count buffers, and `count` lies within `of_all_users`."""
        self._count, self._of_all_users = count, of_all_users
        # The living tensors in each buffer, with their offsets.
        self._members: dict[Lease, dict[Resident, int]] = {}
        self._small: set[Lease] = set()
        self._to_trim: set[Lease] = set()
        self._timer: asyncio.TimerHandle | None = None

    def check_room(self, replaced: Callable[[], Collection[Resident]]) -> None:
        """For one more buffer, unless replacing those tensors frees one."""
        try:
            self._count.check(1)
        except Problem:
            going = set(replaced())
            leases = {each.lease for each in going if each.lease is not None}
            if not any(self._members.get(lease, {}).keys() <= going for lease in leases):
                raise

    def check_room_for_copies(self) -> None:
        """A user who may keep no more can still fetch and persist what lies on a GPU or a node."""
        self._of_all_users.check(1)

    def add(self, lease: Lease, offsets: dict[Resident, int], with_gaps: bool = False) -> None:
        """From now on these tensors lie in this buffer, which the last of them releases."""
        if not offsets:
            return
        lease.hold().detach()
        self._members[lease] = offsets
        self._count.count(1)
        leave = self._leave
        for resident, offset in offsets.items():
            resident.lease, resident.offset, resident.leave = lease, offset, leave
        if lease.size <= _SMALL_BYTES:
            self._small.add(lease)
        if with_gaps:
            self._trim_soon(lease)

    def _leave(self, resident: Resident) -> None:
        lease = resident.lease
        assert lease is not None
        members = self._members[lease]
        del members[resident]
        if not members:
            del self._members[lease]
            self._small.discard(lease)
            self._to_trim.discard(lease)
            self._count.count(-1)
            lease.release()
        elif lease not in self._to_trim:
            self._trim_soon(lease)

    def _trim_soon(self, lease: Lease) -> None:
        self._to_trim.add(lease)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_TRIM_SECONDS, self._trim_all)

    def _trim_all(self) -> None:
        self._timer = None
        while self._to_trim:
            lease = self._to_trim.pop()
            members = self._members[lease]
            if sum(each.nbytes for each in members) <= _SMALL_BYTES:
                self._small.add(lease)
            if holes := _unused_pages(members, lease.buffer.committed):
                lease.punch(holes)

    def merge(self, new_lease: Callable[[int], Lease]) -> None:
        """Copies small buffers into one, if the user has many. A tensor in use stays in place."""
        if len(self._small) < _MERGED_AT_ONCE or self._count.used < self._count.limit // 4:
            return
        idle = (lease for lease in self._small if all(r.idle for r in self._members[lease]))
        chosen = [lease for lease, _ in zip(idle, range(_MERGED_AT_ONCE), strict=False)]
        if len(chosen) < 2:
            return
        offsets, end = {}, 0
        for resident in (each for lease in chosen for each in self._members[lease]):
            offsets[resident], end = end, aligned(end + resident.nbytes)
        # With no memory for it now, a later call merges them.
        with suppress(Problem, OSError):
            merged = new_lease(end)
            target = merged.view()
            for lease in chosen:
                source = lease.view()
                for each, at in self._members[lease].items():
                    target[offsets[each] :][: each.nbytes] = source[at:][: each.nbytes]
            for resident in offsets:
                resident.vacate()
            self.add(merged, offsets)


def _unused_pages(members: Mapping[Resident, int], size: int) -> list[pages.Span]:
    used = sorted((at, at + each.nbytes) for each, at in members.items() if each.nbytes)
    holes, end = [], 0
    for start, stop in [*used, (size, size)]:
        first, last = end + -end % mmap.PAGESIZE, start - start % mmap.PAGESIZE
        if first < last:
            holes.append((first, last - first))
        end = stop
    return holes
