"""Stored programs, as their JSON."""

from collections.abc import Mapping

from app.store.state import State


class ProgramStore:
    def __init__(self, state: State) -> None:
        self._state = state

    async def load(self) -> dict[tuple[str, str], str]:
        rows = await self._state.rows("SELECT owner, name, source FROM programs")
        return {(owner, name): source for owner, name, source in rows}

    async def change(self, sources: Mapping[tuple[str, str], str | None]) -> None:
        """By owner and name. None deletes."""
        statements = [
            ("DELETE FROM programs WHERE owner = ? AND name = ?", key)
            if source is None
            else ("INSERT OR REPLACE INTO programs VALUES (?, ?, ?)", (*key, source))
            for key, source in sources.items()
        ]
        await self._state.change(statements, frees=not any(sources.values()))
