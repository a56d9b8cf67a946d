"""Stored tensors: a row for each name, and an npy file for each durable value."""

import asyncio
import itertools
import json
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from app.errors import Problem
from app.formats import npy
from app.formats.common import Piece
from app.pool.placement import HostTensor
from app.store import files
from app.store.checksums import Stored, checksum_of
from app.store.state import MOST_VARIABLES, State, Statement
from app.tensors import Array, TensorSpec

# Rows that only say "this was lost" are not kept without bound.
_MOST_LOST = 100_000
_NAME_BYTES = 16
_MARKED_IN_A_TURN = 16
# Small enough that a block is still in the processor's cache when its checksum is taken.
_BLOCK_BYTES = 1 << 20

_COLUMNS = "owner, name, file, offset, spec, checksum, shared, ttl, expires"
SELECT = f"SELECT {_COLUMNS} FROM tensors"

# An owner and a name.
Key = tuple[str, str]


class TensorRow(NamedTuple):
    # None for a kept tensor.
    stored: Stored | None
    shared: bool
    ttl: float | None
    # When its ttl runs out, in Unix time.
    expires: float | None


def parsed(rows: Iterable[Any], folder: Path) -> dict[Key, TensorRow]:
    """What `SELECT` gave."""
    found = {}
    for owner, name, file, offset, spec, checksum, shared, ttl, expires in rows:
        part = file and HostTensor(
            TensorSpec.from_json(json.loads(spec)), offset, file=folder / file
        )
        found[owner, name] = TensorRow(part and Stored(part, checksum), bool(shared), ttl, expires)
    return found


class TensorStore:
    def __init__(self, state: State) -> None:
        self._state, self._cleanup = state, state.cleanup

    async def load(self) -> dict[Key, TensorRow]:
        """Also deals with the files that no row names."""
        state = self._state
        # Kept tensors and those of format 2 have no time of last use, so theirs counts from now.
        update = "UPDATE tensors SET expires = ? + ttl WHERE ttl IS NOT NULL AND expires IS NULL"
        with suppress(Problem):
            await state.change([(update, (time.time(),))], flush=False)
        loaded = parsed(await state.rows(f"{SELECT} ORDER BY rowid"), state.tensors_folder)
        named = {row.stored.path.name for row in loaded.values() if row.stored}
        self._cleanup.tidy(state.tensors_folder, named)
        if surplus := [key for key, row in loaded.items() if row.stored is None][:-_MOST_LOST]:
            await self.change(dict.fromkeys(surplus), [])
        return {key: loaded[key] for key in loaded.keys() - set(surplus)}

    def write(self, arrays: Mapping[str, Array], go_on: Callable[[], None]) -> dict[str, Stored]:
        """All or none. `go_on` is called before each block, and may raise. For a thread."""
        folder = self._state.tensors_folder
        paths = {name: folder / f"{secrets.token_hex(_NAME_BYTES)}.npy" for name in arrays}
        try:
            written = {name: self._write(paths[name], arrays[name], go_on) for name in arrays}
            files.sync(folder)
        except BaseException:
            for path in paths.values():
                files.remove(path)
                self._cleanup.unmark(path)
            raise
        return written

    def _write(self, path: Path, array: Array, go_on: Callable[[], None]) -> Stored:
        (header, data), checksum = npy.write(array), 0

        def blocks() -> Iterator[Piece]:
            nonlocal checksum
            yield header
            for start in range(0, len(data), _BLOCK_BYTES):
                go_on()
                yield (block := data[start : start + _BLOCK_BYTES])
                checksum = checksum_of(block, checksum)

        self._cleanup.mark(path)
        files.write_new(path, blocks())
        return Stored(HostTensor(TensorSpec.of(array), len(header), file=path), checksum)

    def remove(self, *unneeded: Stored) -> None:
        for stored in unneeded:
            self._cleanup.remove(stored.path)

    async def change(self, rows: Mapping[Key, TensorRow | None], replaced: list[Stored]) -> None:
        """None deletes. `replaced` has the files that these rows name so far."""
        named = [row.stored for row in rows.values() if row and row.stored]
        await _for_each(self._cleanup.mark, replaced)
        try:
            await self._state.change(
                _statements(rows), not any(rows.values()), bool(named or replaced)
            )
        except Exception:
            named = replaced
            raise
        finally:
            await _for_each(self._cleanup.unmark, named)

    def note_checksum(self, stored: Stored) -> None:
        update = "UPDATE tensors SET checksum = ? WHERE file = ?"
        self._state.note((update, (stored.checksum, stored.path.name)))

    def note_expiry(self, key: Key, stored: Stored, expires: float | None) -> None:
        update = "UPDATE tensors SET expires = ? WHERE owner = ? AND name = ? AND file = ?"
        self._state.note((update, (expires, *key, stored.path.name)))


async def _for_each(action: Callable[[Path], None], group: list[Stored]) -> None:
    """Others get their turns meanwhile, as a group may have thousands."""
    for count, stored in enumerate(group, 1):
        action(stored.path)
        if count % _MARKED_IN_A_TURN == 0:
            await asyncio.sleep(0)


def _statements(rows: Mapping[Key, TensorRow | None]) -> Iterator[Statement]:
    deleted = (key for key, row in rows.items() if row is None)
    for owner, keys in itertools.groupby(deleted, key=lambda key: key[0]):
        while names := [name for _, name in itertools.islice(keys, MOST_VARIABLES - 1)]:
            marks = ", ".join("?" * len(names))
            yield f"DELETE FROM tensors WHERE owner = ? AND name IN ({marks})", (owner, *names)
    yield from (_insert(*key, row) for key, row in rows.items() if row is not None)


def _insert(owner: str, name: str, row: TensorRow) -> Statement:
    place: tuple[Any, ...] = (None,) * 4
    if row.stored is not None:
        part, checksum = row.stored
        place = (row.stored.path.name, part.offset, json.dumps(part.spec.as_json()), checksum)
    values = (owner, name, *place, row.shared, row.ttl, row.expires)
    return f"INSERT OR REPLACE INTO tensors ({_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", values
