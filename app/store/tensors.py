"""Stored tensors: a row for each name, and an npy file for each durable value."""

import json
import secrets
from collections.abc import Mapping
from typing import NamedTuple

from app.formats import npy
from app.pool.placement import Part
from app.store import files
from app.store.state import State, Statement
from app.tensors import Array, TensorSpec

# Rows that only say "this was lost" are not kept without bound.
_MOST_LOST = 100_000
_NAME_BYTES = 16


class TensorRow(NamedTuple):
    # None for a kept tensor.
    file: Part | None
    shared: bool
    ttl: float | None


class TensorStore:
    def __init__(self, state: State) -> None:
        self._state = state

    async def load(self) -> dict[tuple[str, str], TensorRow]:
        """By owner and name. Clears away the files that no row names."""
        folder, loaded = self._state.tensors_folder, {}
        rows = await self._state.rows(
            "SELECT owner, name, file, offset, spec, shared, ttl FROM tensors ORDER BY rowid"
        )
        for owner, name, file, offset, spec, shared, ttl in rows:
            part = file and Part(TensorSpec.from_json(json.loads(spec)), offset, file=folder / file)
            loaded[owner, name] = TensorRow(part, bool(shared), ttl)
        ours = "[0-9a-f]" * 2 * _NAME_BYTES + ".npy"
        files.remove_others(folder, {row[2] for row in rows}, ours)
        if surplus := [key for key, row in loaded.items() if row.file is None][:-_MOST_LOST]:
            await self.change(dict.fromkeys(surplus), flush=False)
        return {key: loaded[key] for key in loaded.keys() - set(surplus)}

    def write(self, arrays: Mapping[str, Array]) -> dict[str, Part]:
        """All or none. For a thread."""
        written: dict[str, Part] = {}
        try:
            for name, array in arrays.items():
                path = self._state.tensors_folder / f"{secrets.token_hex(_NAME_BYTES)}.npy"
                header, data = npy.write(array)
                files.write_new(path, (header, data))
                written[name] = Part(TensorSpec.of(array), len(header), file=path)
            files.sync_folder(self._state.tensors_folder)
        except BaseException:
            for part in written.values():
                self.remove(part)
            raise
        return written

    @staticmethod
    def remove(part: Part) -> None:
        assert part.file is not None
        files.remove(part.file)

    async def change(self, rows: Mapping[tuple[str, str], TensorRow | None], flush: bool) -> None:
        """None deletes."""
        statements = [_statement(*key, row) for key, row in rows.items()]
        await self._state.change(statements, frees=not any(rows.values()), flush=flush)


def _statement(owner: str, name: str, row: TensorRow | None) -> Statement:
    if row is None:
        return "DELETE FROM tensors WHERE owner = ? AND name = ?", (owner, name)
    part, place = row.file, (None, None, None)
    if part is not None and part.file is not None:
        place = (part.file.name, part.offset, json.dumps(part.spec.as_json()))  # type: ignore[assignment]
    values = (owner, name, *place, row.shared, row.ttl)
    return "INSERT OR REPLACE INTO tensors VALUES (?, ?, ?, ?, ?, ?, ?)", values
