"""What each user may take of the server, and has taken."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

from app import machine
from app.errors import Code, Problem, in_units
from app.pool.quota import Quota
from app.service.kept import KeptBuffers
from app.service.threads import ThreadShare
from app.settings import GIB, Limits
from app.store.keys import LOCAL_USER
from app.store.users import LimitStore

_UNBOUNDED = 1 << 53
_JOBS = 1000
# Only these have their items in memory. Further ones wait on disk.
_JOBS_AT_ONCE = 16


@dataclass(frozen=True)
class UserLimits:
    max_calls: int
    max_jobs: int
    max_buffer_bytes: int
    max_kept_bytes: int
    max_storage_bytes: int


def default_limits(owner: str, limits: Limits) -> UserLimits:
    """Each leaves room for others, but for the one user of a server with no keys."""
    if owner == LOCAL_USER.name:
        shares = UserLimits(
            limits.max_connections,
            _JOBS,
            limits.max_buffer_bytes,
            limits.max_kept_bytes,
            _UNBOUNDED,
        )
    else:
        shares = UserLimits(
            128, _JOBS, limits.max_buffer_bytes * 2 // 3, limits.max_kept_bytes // 2, 100 * GIB
        )
    given = {name: getattr(limits, f"user_{name}") for name in asdict(shares)}
    return replace(shares, **{name: value for name, value in given.items() if value is not None})


def _refusal(
    code: Code, what: str, advice: str, spell: Callable[[int], str] = in_units
) -> Callable[[Quota, int], Problem]:
    def refuse(quota: Quota, more: int) -> Problem:
        detail = f"your {what} would come to {spell(quota.used + more)}"
        remedy = advice if quota.limit else "ask an admin to raise it"
        return Problem(code, f"{detail}, but your limit is {spell(quota.limit)}; {remedy}")

    return refuse


_TOO_LARGE_ALONE = _refusal(
    Code.RESULT_TOO_LARGE, "call's body and results", "split the call, or ask an admin for more"
)


def _server_is_full(what: str, spell: Callable[[int], str]) -> Callable[[Quota, int], Problem]:
    def refuse(quota: Quota, more: int) -> Problem:
        detail = f"the server's kept tensors would come to {spell(quota.used + more)}, "
        detail += f"but it has {what} for {spell(quota.limit)}; delete or persist some"
        return Problem(Code.QUOTA_EXCEEDED, detail)

    return refuse


class Totals(NamedTuple):
    """The server's quotas, within which each user's lie."""

    buffers: Quota
    kept_bytes: Quota
    kept_buffers: Quota


class Account:
    def __init__(self, owner: str, limits: UserLimits, totals: Totals) -> None:
        self.owner = owner
        # Around each change of what the user has stored.
        self.lock = asyncio.Lock()
        self.listing, self.parsing = asyncio.Lock(), asyncio.Lock()
        self.threads = ThreadShare()
        self.running_jobs = asyncio.Semaphore(_JOBS_AT_ONCE)
        retry, delete = "try again shortly", "delete some, or ask an admin for more"
        self.calls = Quota(0, _refusal(Code.QUEUE_FULL, "calls in flight", retry, str))
        self.jobs = Quota(0, _refusal(Code.QUEUE_FULL, "unfinished jobs", retry, str))
        self.buffers = Quota(
            0, _refusal(Code.MEMORY_FULL, "bodies and replies in flight", retry), totals.buffers
        )
        self.kept = Quota(
            0, _refusal(Code.QUOTA_EXCEEDED, "kept tensors", delete), totals.kept_bytes
        )
        too_many = _refusal(
            Code.QUOTA_EXCEEDED, "kept tensors", "delete or persist some", "{} buffers".format
        )
        count = Quota(totals.kept_buffers.limit // 2, too_many, totals.kept_buffers)
        self.kept_buffers = KeptBuffers(count, totals.kept_buffers)
        self.storage = Quota(
            0, _refusal(Code.QUOTA_EXCEEDED, "stored tensors, programs and jobs", delete)
        )
        self.apply(limits)

    def apply(self, limits: UserLimits) -> None:
        self.limits = limits
        self.calls.limit, self.jobs.limit = limits.max_calls, limits.max_jobs
        self.buffers.limit, self.kept.limit = limits.max_buffer_bytes, limits.max_kept_bytes
        self.storage.limit = limits.max_storage_bytes

    def check_let_in(self) -> None:
        if not self.limits.max_calls:
            detail = "your limit is 0 calls, which keeps you out; ask an admin to raise max_calls"
            raise Problem(Code.QUEUE_FULL, detail, "max_calls")

    def call_quota(self) -> Quota:
        """A call that is too large alone must not be told to try again."""
        return Quota(self.buffers.limit, _TOO_LARGE_ALONE, self.buffers)


class Accounts:
    def __init__(self, limits: Limits, buffers: Quota, store: LimitStore) -> None:
        self._limits, self._store = limits, store
        self.totals = Totals(
            buffers,
            Quota(limits.max_kept_bytes, _server_is_full("memory", in_units)),
            Quota(machine.open_files() // 2, _server_is_full("descriptors", "{} buffers".format)),
        )
        self._own_limits: dict[str, dict[str, int]] = {}
        self._accounts: dict[str, Account] = {}

    async def load(self) -> None:
        self._own_limits = await self._store.load()

    def __getitem__(self, owner: str) -> Account:
        if owner not in self._accounts:
            self._accounts[owner] = Account(owner, self._limits_of(owner), self.totals)
        return self._accounts[owner]

    def _limits_of(self, owner: str) -> UserLimits:
        return replace(default_limits(owner, self._limits), **self._own_limits.get(owner, {}))

    async def set_limits(self, owner: str, changes: Mapping[str, int | None]) -> None:
        """None brings back the default. What is stored already stays, even past a new limit."""
        async with self[owner].lock:
            merged = self._own_limits.get(owner, {}) | dict(changes)
            own = {name: value for name, value in merged.items() if value is not None}
            await self._store.set(owner, own)
            self._own_limits[owner] = own
            self[owner].apply(self._limits_of(owner))
