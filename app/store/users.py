"""The limits that an admin has set for single users."""

import json
from collections.abc import Mapping

from app.store.state import State


class LimitStore:
    def __init__(self, state: State) -> None:
        self._state = state

    async def load(self) -> dict[str, dict[str, int]]:
        rows = await self._state.rows("SELECT owner, limits FROM user_limits")
        return {owner: json.loads(limits) for owner, limits in rows}

    async def set(self, owner: str, limits: Mapping[str, int]) -> None:
        statement = "INSERT OR REPLACE INTO user_limits VALUES (?, ?)"
        # An admin must be able to rein in the user who filled the disk.
        await self._state.change([(statement, (owner, json.dumps(limits)))], frees=True)
