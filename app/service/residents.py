"""The names of resident tensors. A name's value is replaced whole, and a call keeps the old one."""

import resource
import time
from collections.abc import Awaitable, Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from app.errors import Code, Problem, excerpt, in_units
from app.pool.allowance import Allowance
from app.pool.placement import Placed, Resident, arrays_of
from app.service.accounts import Accounts
from app.service.durable import Durable
from app.service.ordering import Ordering, now
from app.service.waiting import DISK_THREADS, on_disk, uninterrupted
from app.store.checksums import Stored
from app.store.tensors import Key, TensorRow, TensorStore

# Of each user.
MAX_TENSORS = 10_000
_SLOW_TO_REMOVE = 1 << 26


@dataclass(eq=False)
class Entry:
    # None once it is lost.
    resident: Resident | None
    shared: bool = False
    ttl: float | None = None
    used_at: float = field(default_factory=time.monotonic)
    # What the database has, in Unix time.
    expires: float | None = None

    @property
    def file(self) -> Stored | None:
        return self.resident.stored if isinstance(self.resident, Durable) else None

    @property
    def nbytes(self) -> int:
        return self.resident.spec.nbytes if self.resident else 0

    @property
    def damaged(self) -> bool:
        """Unlike a lost one it keeps its row and its file, which the operator may yet restore."""
        return isinstance(self.resident, Durable) and self.resident.damaged

    @property
    def lost(self) -> bool:
        return self.resident is None or self.resident.lost

    @property
    def expired(self) -> bool:
        return self.ttl is not None and time.monotonic() > self.used_at + self.ttl


def key_of(reader: str, path: str) -> Key:
    owner, slash, name = path.rpartition("/")
    return owner if slash else reader, name


def _expiry(ttl: float | None) -> float | None:
    """For the database. It is a little late, so that not every use has to be written."""
    return None if ttl is None else time.time() + ttl + min(ttl / 10, 1)


def _server_is_full(what: str, used: str, limit: str) -> Problem:
    detail = f"the server's kept tensors would come to {used}, but it has {what} for {limit}"
    return Problem(Code.QUOTA_EXCEEDED, f"{detail}; delete or persist some")


class Residents:
    def __init__(self, accounts: Accounts, store: TensorStore, max_kept_bytes: int) -> None:
        self._accounts, self._store = accounts, store
        self._entries: dict[str, dict[str, Entry]] = {}
        self._ordering = Ordering()
        # A value counts for as long as anything holds it, named or not.
        self._payers: dict[Resident, Allowance] = {}
        self.kept_bytes = Allowance(
            max_kept_bytes,
            lambda a, more: _server_is_full("memory", in_units(a.used + more), in_units(a.limit)),
        )
        self._kept_count = Allowance(
            resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4,
            lambda a, more: _server_is_full("descriptors", str(a.used + more), str(a.limit)),
        )

    async def load(self) -> None:
        for (owner, name), (file, shared, ttl, expires) in (await self._store.load()).items():
            resident = self._durable(owner, file, just_written=False) if file else None
            entry = Entry(resident, shared, ttl, expires=expires)
            if ttl is not None and expires is not None:
                entry.used_at -= max(time.time() + ttl - expires, 0)
            self._entries.setdefault(owner, {})[name] = entry

    def _charge(self, resident: Resident, payer: Allowance | None) -> None:
        """In place of its payer so far."""
        if resident in self._payers:
            self._payers.pop(resident).count(-resident.spec.nbytes)
        if payer is not None:
            self._payers[resident] = payer
            payer.count(resident.spec.nbytes)

    def _replaced_bytes(self, owner: str, names: Iterable[str], durable: bool) -> int:
        entries = [self._entries.get(owner, {}).get(name) for name in names]
        held = [e.resident for e in entries if e and e.resident and bool(e.file) == durable]
        return sum(resident.spec.nbytes for resident in held)

    def _durable(self, owner: str, stored: Stored, just_written: bool) -> Resident:
        resident = Durable(stored, self._store, just_written)
        remove, slow = partial(self._store.remove, stored), resident.spec.nbytes > _SLOW_TO_REMOVE
        resident.at_end.append(partial(DISK_THREADS.submit, remove) if slow else remove)
        self._charge(resident, self._accounts[owner].storage)
        resident.at_end.append(partial(self._charge, resident, None))
        return resident

    @property
    def owners(self) -> list[str]:
        return [owner for owner, entries in self._entries.items() if entries]

    def of(self, owner: str, prefix: str = "") -> dict[str, Entry]:
        """Those that can be used."""
        entries = self.group(owner, prefix).items()
        return {name: e for name, e in entries if not (e.lost or e.damaged)}

    def group(self, owner: str, prefix: str) -> dict[str, Entry]:
        """In the order of their names, lost ones included."""
        entries = self._entries.get(owner, {})
        names = sorted(name for name in entries if name.startswith(prefix))
        return {name: entries[name] for name in names if not entries[name].expired}

    def unsaved(self) -> dict[Key, Entry]:
        """The kept tensors that have no ttl."""
        return {
            (owner, name): entry
            for owner, entries in self._entries.items()
            for name, entry in entries.items()
            if not (entry.file or entry.lost) and entry.ttl is None
        }

    def names(self, key: Key, entry: Entry) -> bool:
        return self._entries.get(key[0], {}).get(key[1]) is entry

    def look(self, reader: str, path: str, field: str | None = None, admin: bool = False) -> Entry:
        """`path` is a name of the reader's own, or `owner/name`."""
        owner, name = key_of(reader, path)
        entry = self._entries.get(owner, {}).get(name)
        if entry is None or entry.expired or not (owner == reader or entry.shared or admin):
            detail = f"there is no tensor {excerpt(path)}; GET /v1/tensors lists yours"
            raise Problem(Code.TENSOR_NOT_FOUND, detail, field)
        if entry.lost:
            detail = f"{path} was kept, not stored, and was lost with its worker or the server"
            raise Problem(Code.TENSOR_LOST, f"{detail}; compute or send it again", field)
        if isinstance(entry.resident, Durable) and entry.damaged:
            raise entry.resident.refusal(path, field)
        return entry

    def find(self, reader: str, path: str, field: str | None = None) -> Entry:
        """Unlike `look`, this counts as a use."""
        entry = self.look(reader, path, field)
        if entry.ttl:
            entry.used_at = time.monotonic()
            if entry.file and time.time() + entry.ttl > (entry.expires or 0):
                entry.expires = _expiry(entry.ttl)
                self._store.note_expiry(key_of(reader, path), entry.file, entry.expires)
        return entry

    def pin(self, reader: str, path: str, field: str | None = None) -> Resident:
        """The name's present value, which the caller must release."""
        resident = self.find(reader, path, field).resident
        assert resident is not None
        resident.hold()
        return resident

    async def store(
        self,
        owner: str,
        tensors: Mapping[str, Placed],
        shared: bool,
        ttl: float | None,
        arrived: int,
    ) -> dict[str, Entry]:
        """Makes them durable, all or none. `arrived` is the moment of the request."""

        async def name_them(entries: dict[Key, Entry]) -> None:
            newest = {k: e for k, e in entries.items() if self._ordering.may_store(k, arrived)}
            await self._change(newest)
            for key in newest:
                self._ordering.stored(key, arrived)

        public = tensors if shared else ()
        return await uninterrupted(self._write(owner, tensors, public, ttl, name_them))

    async def persist(
        self,
        owner: str,
        tensors: Mapping[str, Placed],
        shared: Container[str],
        old: Mapping[str, Entry],
        go_on: Callable[[], None] = lambda: None,
    ) -> dict[str, Entry]:
        """Gives each name the same value on disk, unless it is no longer that of `old`."""

        async def name_them(entries: dict[Key, Entry]) -> None:
            await self._change({k: e for k, e in entries.items() if self.names(k, old[k[1]])})

        return await uninterrupted(self._write(owner, tensors, shared, None, name_them, go_on))

    async def _write(
        self,
        owner: str,
        tensors: Mapping[str, Placed],
        shared: Container[str],
        ttl: float | None,
        name_them: Callable[[dict[Key, Entry]], Awaitable[None]],
        go_on: Callable[[], None] = lambda: None,
    ) -> dict[str, Entry]:
        account, size = self._accounts[owner], sum(t.spec.nbytes for t in tensors.values())
        self._check_count(owner, tensors)
        with account.storage.reserving(size, self._replaced_bytes(owner, tensors, durable=True)):
            files = await on_disk(lambda: self._store.write(arrays_of(tensors), go_on))
        residents = {n: self._durable(owner, file, just_written=True) for n, file in files.items()}
        entries = {
            n: Entry(each, n in shared, ttl, expires=_expiry(ttl)) for n, each in residents.items()
        }
        try:
            async with account.lock:
                await name_them({(owner, name): entry for name, entry in entries.items()})
        finally:
            for resident in residents.values():
                resident.release()
        return entries

    def check_room_to_keep(self, owner: str, sizes: Mapping[str, int]) -> None:
        size, freed = sum(sizes.values()), self._replaced_bytes(owner, sizes, durable=False)
        for allowance in (self._accounts[owner].kept, self.kept_bytes):
            allowance.check_replacing(size, freed)
        replaced = [self._entries.get(owner, {}).get(name) for name in sizes]
        self._kept_count.check(sum(entry is None or bool(entry.file) for entry in replaced))
        self._check_count(owner, sizes)

    def _check_count(self, owner: str, names: Mapping[str, object]) -> None:
        entries = self._entries.get(owner, {})
        if len(entries) + len(names) > MAX_TENSORS and (new := len(names.keys() - entries.keys())):
            count = sum(not entry.lost for entry in entries.values()) + new
            if count > MAX_TENSORS:
                detail = f"you would have {count} tensors, but the limit is {MAX_TENSORS}"
                raise Problem(Code.QUOTA_EXCEEDED, f"{detail}; delete some")

    async def keep(
        self, owner: str, results: Mapping[str, Resident], ttl: float | None, arrived: int
    ) -> None:
        """All or none. An update of a shared tensor is shared too."""

        async def name_them() -> None:
            async with self._accounts[owner].lock:
                may_keep = self._ordering.may_keep
                kept = {n: each for n, each in results.items() if may_keep((owner, n), arrived)}
                self.check_room_to_keep(owner, {n: each.spec.nbytes for n, each in kept.items()})
                old = self._entries.get(owner, {})
                shared = {n for n in kept if n in old and old[n].shared and not old[n].expired}
                await self._change(
                    {(owner, name): Entry(each, name in shared, ttl) for name, each in kept.items()}
                )
            for name, each in kept.items():
                self._ordering.kept((owner, name), arrived)
                self._charge(each, self._accounts[owner].kept)
                each.at_end.append(partial(self._charge, each, None))
                self._count_kept(each, 1)
                each.at_end.append(partial(self._count_kept, each, -1))

        await uninterrupted(name_them())

    def _count_kept(self, resident: Resident, sign: int) -> None:
        self.kept_bytes.count(sign * resident.spec.nbytes)
        self._kept_count.count(sign)

    async def delete(self, owner: str, name: str) -> None:
        def only() -> list[str]:
            entry = self._entries.get(owner, {}).get(name)
            if entry is None or entry.expired:
                raise Problem(Code.TENSOR_NOT_FOUND, f"there is no tensor {excerpt(name)}")
            return [name]

        await uninterrupted(self._delete(owner, only, now()))

    async def delete_group(self, owner: str, prefix: str) -> None:
        """All or none."""
        await uninterrupted(self._delete(owner, lambda: self.group(owner, prefix), now()))

    async def _delete(self, owner: str, names: Callable[[], Iterable[str]], arrived: int) -> None:
        async with self._accounts[owner].lock:
            keys = [(owner, name) for name in names()]
            await self._change(dict.fromkeys(keys))
            for key in keys:
                self._ordering.stored(key, arrived)

    async def sweep(self, oldest: int) -> None:
        """Lets go of what has expired or was lost. No request in flight is older than `oldest`."""
        self._ordering.forget_before(oldest)
        for owner, entries in list(self._entries.items()):
            if not any(e.expired or (e.resident and e.lost) for e in entries.values()):
                continue
            async with self._accounts[owner].lock:
                gone = {n: replace(e, resident=None) for n, e in entries.items() if e.lost}
                changes = gone | {name: None for name, entry in entries.items() if entry.expired}
                await uninterrupted(self._change({(owner, n): e for n, e in changes.items()}))

    async def hand_over(self, owner: str, heir: str) -> None:
        """The caller holds both locks. A name that the heir has already gets a suffix."""
        taken, changes = set(self._entries.get(heir, ())), dict[Key, Entry | None]()
        for name, entry in self._entries.get(owner, {}).items():
            changes[owner, name] = None
            changes[heir, unused(name, taken)] = entry
        await self._change(changes)
        account = self._accounts[heir]
        for entry in filter(None, changes.values()):
            if entry.resident is not None:
                self._charge(entry.resident, account.storage if entry.file else account.kept)

    async def _change(self, changes: Mapping[Key, Entry | None]) -> None:
        """On disk and then in memory. The caller holds the owners' locks."""
        old = {key: self._entries.setdefault(key[0], {}).get(key[1]) for key in changes}
        # So a training loop, which keeps under the same names again and again, writes nothing.
        rows = {key: _row(new) for key, new in changes.items() if _row(new) != _row(old[key])}
        if rows:
            replaced = (entry.file for key in rows if (entry := old[key]))
            await self._store.change(rows, list(filter(None, replaced)))

        for (owner, name), entry in changes.items():
            self._entries[owner].pop(name, None)
            if entry is not None:
                self._entries[owner][name] = entry
                if entry.resident is not None:
                    entry.resident.hold()
        for entry in old.values():
            if entry is not None and entry.resident is not None:
                entry.resident.release()


def _row(entry: Entry | None) -> TensorRow | None:
    return None if entry is None else TensorRow(entry.file, entry.shared, entry.ttl, entry.expires)


def unused(name: str, taken: set[str]) -> str:
    """Adds the name that it gives to `taken`."""
    found, number = name, 0
    while found in taken:
        number += 1
        found = f"{name[:100]}.inherited-{number}"
    taken.add(found)
    return found
