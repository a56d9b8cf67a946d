"""The routes that need an admin's key."""

from typing import Any

from gradwire._query import query_of
from gradwire._transport import Transport, segment


class Admin:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def usage(self) -> dict[str, dict[str, Any]]:
        """Compute, queue, storage and limits, by user."""
        return {user["name"]: user for user in self._transport.json("GET", "/v1/usage")["users"]}

    def stop(self, user: str, *, jobs: bool = True) -> dict[str, int]:
        """Stop the user's calls, and cancel their jobs. Gives the number of each."""
        path = f"/v1/users/{segment(user)}/calls"
        return dict(self._transport.json("DELETE", path, **query_of(jobs=jobs)))

    def limits(self, user: str) -> dict[str, int]:
        return dict(self._transport.json("GET", f"/v1/users/{segment(user)}/limits"))

    def set_limits(self, user: str, **limits: int | None) -> dict[str, int]:
        """A limit that is left out stays, and None brings back its default."""
        return dict(self._transport.json("PUT", f"/v1/users/{segment(user)}/limits", limits))
