"""Stored programs, as their JSON."""

from collections.abc import Mapping
from typing import NamedTuple

from app.store.state import State


class ProgramRow(NamedTuple):
    text: str
    shared: bool


class ProgramStore:
    def __init__(self, state: State) -> None:
        self._state = state

    async def load(self) -> dict[tuple[str, str], ProgramRow]:
        rows = await self._state.rows("SELECT owner, name, source, shared FROM programs")
        return {(owner, name): ProgramRow(text, bool(shared)) for owner, name, text, shared in rows}

    async def change(self, sources: Mapping[tuple[str, str], ProgramRow | None]) -> None:
        """By owner and name. None deletes."""
        statements = [
            ("DELETE FROM programs WHERE owner = ? AND name = ?", key)
            if source is None
            else ("INSERT OR REPLACE INTO programs VALUES (?, ?, ?, ?)", (*key, *source))
            for key, source in sources.items()
        ]
        await self._state.change(statements, frees=not any(sources.values()))
