"""The names of resident tensors. A name's value is replaced whole, and a call keeps the old one."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from app.errors import Code, Problem, excerpt
from app.pool.placement import Resident, TensorHandle, arrays_of, hold_all, pass_names_on
from app.service.accounts import Accounts
from app.service.durable import Durable
from app.service.threads import DISK_THREADS, in_disk_thread, shielded
from app.service.write_order import WriteOrder, now
from app.store.checksums import Stored
from app.store.tensors import Key, TensorRow, TensorStore

# Of each user.
MAX_TENSORS = 10_000
_SLOW_TO_REMOVE = 1 << 26
_REMOVED_AT_ONCE = 16


@dataclass(eq=False, slots=True)
class Entry:
    # None once it is lost.
    resident: Resident | None
    shared: bool = False
    ttl: float | None = None
    used_at: float = field(default_factory=time.monotonic)
    # What the database has, in Unix time.
    expires: float | None = None

    @property
    def durable(self) -> bool:
        return isinstance(self.resident, Durable)

    @property
    def file(self) -> Stored | None:
        return self.resident.stored if isinstance(self.resident, Durable) else None

    @property
    def nbytes(self) -> int:
        return self.resident.nbytes if self.resident else 0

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


class Residents:
    def __init__(self, accounts: Accounts, store: TensorStore) -> None:
        self._accounts, self._store = accounts, store
        self._entries: dict[str, dict[str, Entry]] = {}
        self._write_order = WriteOrder()
        # Those of this turn of the event loop, with None for one that is done.
        self._removals: list[Stored | None] = []

    async def load(self) -> None:
        for (owner, name), (file, shared, ttl, expires) in (await self._store.load()).items():
            resident = self._owned(owner, Durable(name, file, self._store, False)) if file else None
            entry = Entry(resident, shared, ttl, expires=expires)
            if resident is not None:
                resident.names = 1
            if ttl is not None and expires is not None:
                entry.used_at -= max(time.time() + ttl - expires, 0)
            self._entries.setdefault(owner, {})[name] = entry

    def _replaced(self, owner: str, names: Iterable[str], durable: bool) -> list[Resident]:
        entries = filter(None, map(self._entries.get(owner, {}).get, names))
        return [e.resident for e in entries if e.resident and e.durable == durable]

    def _owned(self, owner: str, resident: Durable) -> Resident:
        stored = resident.stored
        resident.leave = lambda _: self._remove(stored)
        resident.charge(self._accounts[owner].storage)
        return resident

    def _remove(self, stored: Stored) -> None:
        """At once, unless the file is large or many go together: those take a thread."""
        if not self._removals:
            asyncio.get_running_loop().call_soon(self._remove_the_rest)
        slow = stored.host.spec.nbytes > _SLOW_TO_REMOVE or len(self._removals) >= _REMOVED_AT_ONCE
        self._removals.append(stored if slow else None)
        if not slow:
            self._store.remove(stored)

    def _remove_the_rest(self) -> None:
        rest, self._removals = [*filter(None, self._removals)], []
        if rest:
            DISK_THREADS.submit(self._store.remove, *rest)

    @property
    def owners(self) -> list[str]:
        return [owner for owner, entries in self._entries.items() if entries]

    def listed(
        self, owner: str, prefix: str, after: Key, private_too: bool
    ) -> Iterator[tuple[Key, Entry]]:
        """Those that can be used, as the names were when the first is asked for."""
        entries = self._entries.get(owner, {})
        chosen = {
            name: entry
            for name, entry in entries.items()
            if name.startswith(prefix) and (private_too or entry.shared) and (owner, name) > after
        }
        for name in sorted(chosen):
            if not ((entry := chosen[name]).expired or entry.lost or entry.damaged):
                yield (owner, name), entry

    def refuse_lost(self, owner: str, prefix: str, private_too: bool) -> None:
        for name, entry in self.group(owner, prefix).items():
            if private_too or entry.shared:
                self.look(owner, name)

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

    def pin_all(self, reader: str, paths: Mapping[str, str]) -> dict[str, Resident]:
        """All or none, by the names of the inputs that they are for."""
        own, pinned, used_at = self._entries.get(reader, {}), {}, time.monotonic()
        for name, path in paths.items():
            entry = own.get(path)
            resident = entry and entry.resident
            # The reader's own kept tensor needs none of the other checks.
            if entry and resident and resident.lease and not entry.expired:
                entry.used_at = used_at
            else:
                resident = self.find(reader, path, name).resident
                assert resident is not None
            pinned[name] = resident
        hold_all(pinned.values())
        return pinned

    async def store(
        self,
        owner: str,
        tensors: Mapping[str, TensorHandle],
        shared: bool,
        ttl: float | None,
        arrived: int,
    ) -> dict[str, Entry]:
        """Makes them durable, all or none. `arrived` is the moment of the request."""

        async def name_them(entries: dict[Key, Entry]) -> None:
            newest = {k: e for k, e in entries.items() if self._write_order.may_store(k, arrived)}
            await self._change(newest)
            for key in newest:
                self._write_order.stored(key, arrived)

        public = tensors if shared else ()
        return await shielded(self._write(owner, tensors, public, ttl, name_them))

    async def persist(
        self,
        owner: str,
        tensors: Mapping[str, TensorHandle],
        shared: Container[str],
        old: Mapping[str, Entry],
        go_on: Callable[[], None] = lambda: None,
    ) -> dict[str, Entry]:
        """Gives each name the same value on disk, unless it is no longer that of `old`."""

        async def name_them(entries: dict[Key, Entry]) -> None:
            await self._change({k: e for k, e in entries.items() if self.names(k, old[k[1]])})

        return await shielded(self._write(owner, tensors, shared, None, name_them, go_on))

    async def _write(
        self,
        owner: str,
        tensors: Mapping[str, TensorHandle],
        shared: Container[str],
        ttl: float | None,
        name_them: Callable[[dict[Key, Entry]], Awaitable[None]],
        go_on: Callable[[], None] = lambda: None,
    ) -> dict[str, Entry]:
        account, size = self._accounts[owner], sum(t.spec.nbytes for t in tensors.values())
        self._check_count(owner, tensors)
        freed = sum(each.nbytes for each in self._replaced(owner, tensors, durable=True))

        def write() -> dict[str, Durable]:
            files = self._store.write(arrays_of(tensors), go_on)
            return {
                n: Durable(n, each, self._store, just_written=True) for n, each in files.items()
            }

        with account.storage.reserving(size, freed):
            written = await in_disk_thread(write)
        residents = {name: self._owned(owner, each) for name, each in written.items()}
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

    def check_room_to_keep(self, owner: str, names: Collection[str], size: int) -> None:
        for quota in (self._accounts[owner].kept, self._accounts.totals.kept_bytes):
            if quota.used + size > quota.limit:
                replaced = self._replaced(owner, names, durable=False)
                quota.check_replacing(size, sum(each.nbytes for each in replaced))
        self._check_count(owner, names)

    def check_buffer_to_keep(self, owner: str, names: Collection[str]) -> None:
        buffers = self._accounts[owner].kept_buffers
        buffers.check_room(lambda: self._replaced(owner, names, durable=False))

    def _check_count(self, owner: str, names: Collection[str]) -> None:
        entries = self._entries.get(owner, {})
        if len(entries) + len(names) > MAX_TENSORS and (new := len(names - entries.keys())):
            count = sum(not entry.lost for entry in entries.values()) + new
            if count > MAX_TENSORS:
                detail = f"you would have {count} tensors, but the limit is {MAX_TENSORS}"
                raise Problem(Code.QUOTA_EXCEEDED, f"{detail}; delete some")

    async def keep(
        self, owner: str, results: Mapping[str, Resident], ttl: float | None, arrived: int
    ) -> None:
        """All or none. An update of a shared tensor is shared too."""
        account = self._accounts[owner]

        def keepable() -> dict[str, Resident]:
            kept = {n: results[n] for n in self._write_order.keepable(owner, results, arrived)}
            self.check_room_to_keep(owner, kept, sum([each.nbytes for each in kept.values()]))
            return kept

        async def with_the_database() -> None:
            async with account.lock:
                kept, old = keepable(), self._entries.get(owner, {})
                shared = {n for n in kept if n in old and old[n].shared and not old[n].expired}
                await self._change({(owner, n): Entry(kept[n], n in shared, ttl) for n in kept})
                self._write_order.kept(owner, kept, arrived)
                for resident in kept.values():
                    resident.charge(account.kept)

        if account.lock.locked() or not self._kept_again(owner, keepable(), ttl, arrived):
            await shielded(with_the_database())

    def _kept_again(
        self, owner: str, kept: Mapping[str, Resident], ttl: float | None, arrived: int
    ) -> bool:
        """A training loop keeps under the same names each time. False if a row has to change."""
        entries, old = self._entries.get(owner, {}), []
        for entry in map(entries.get, kept):
            if not entry or type(entry.resident) is not Resident:
                return False
            if entry.ttl != ttl or entry.expires is not None or (entry.shared and entry.expired):
                return False
            old.append(entry.resident)
        used_at = time.monotonic()
        entries |= {n: Entry(each, entries[n].shared, ttl, used_at) for n, each in kept.items()}
        self._write_order.kept(owner, kept, arrived)
        pass_names_on(old, [*kept.values()], self._accounts[owner].kept)
        return True

    async def delete(self, owner: str, name: str) -> None:
        def only() -> list[str]:
            entry = self._entries.get(owner, {}).get(name)
            if entry is None or entry.expired:
                raise Problem(Code.TENSOR_NOT_FOUND, f"there is no tensor {excerpt(name)}")
            return [name]

        await shielded(self._delete(owner, only, now()))

    async def delete_group(self, owner: str, prefix: str) -> None:
        """All or none."""
        await shielded(self._delete(owner, lambda: self.group(owner, prefix), now()))

    async def _delete(self, owner: str, names: Callable[[], Iterable[str]], arrived: int) -> None:
        async with self._accounts[owner].lock:
            keys = [(owner, name) for name in names()]
            await self._change(dict.fromkeys(keys))
            for key in keys:
                self._write_order.stored(key, arrived)

    async def sweep(self, oldest: int) -> None:
        """Lets go of what has expired or was lost. No request in flight is older than `oldest`."""
        self._write_order.forget_before(oldest)
        for owner, entries in list(self._entries.items()):
            if not any(e.expired or (e.resident and e.lost) for e in entries.values()):
                continue
            async with self._accounts[owner].lock:
                gone = {n: replace(e, resident=None) for n, e in entries.items() if e.lost}
                changes = gone | {name: None for name, entry in entries.items() if entry.expired}
                await shielded(self._change({(owner, n): e for n, e in changes.items()}))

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
                entry.resident.charge(account.storage if entry.durable else account.kept)

    async def _change(self, changes: Mapping[Key, Entry | None]) -> None:
        """On disk and then in memory. The caller holds the owners' locks."""
        if rows := self._rows_for(changes):
            old = (self._entries.get(owner, {}).get(name) for owner, name in rows)
            await self._store.change(rows, [entry.file for entry in old if entry and entry.file])
        self._apply(changes)

    def _rows_for(self, changes: Mapping[Key, Entry | None]) -> dict[Key, TensorRow | None]:
        """Those that differ from what the database has."""
        rows = {key: _row(new) for key, new in changes.items()}
        old = {key: _row(self._entries.get(key[0], {}).get(key[1])) for key in changes}
        return {key: row for key, row in rows.items() if row != old[key]}

    def _apply(self, changes: Mapping[Key, Entry | None]) -> None:
        unnamed = []
        for (owner, name), entry in changes.items():
            entries = self._entries.setdefault(owner, {})
            if (old := entries.pop(name, None)) and old.resident:
                unnamed.append(old.resident)
            if entry is not None:
                entries[name] = entry
                if (resident := entry.resident) is not None:
                    resident.names += 1
                    resident.hold()
        for resident in unnamed:
            resident.names -= 1
            resident.release()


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
