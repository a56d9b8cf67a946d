"""API keys. Only their digests are stored."""

import hashlib
import re
import secrets
import sqlite3
from datetime import UTC, datetime
from typing import NamedTuple

from app.errors import SetupError

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@-]{0,127}")


class User(NamedTuple):
    name: str
    admin: bool
    # The digest of the key, by which its revocation finds the work that it started.
    key: str = ""


# Whoever reaches a server that has no keys. No key can have this name.
LOCAL_USER = User("", admin=True)


class KeyRecord(NamedTuple):
    owner: str
    admin: bool
    created: str
    revoked: str | None


def _digest(key: str) -> bytes:
    """A key has 256 random bits, so a fast hash with no salt is enough."""
    return hashlib.sha256(key.encode()).digest()


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class Keys:
    """Every answer comes from the database, so a change by another process counts at once."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def create(self, owner: str, admin: bool) -> str:
        if not _NAME.fullmatch(owner):
            raise SetupError(
                f"{owner!r} is no valid name: use 1 to 128 of A-Z a-z 0-9 _ . @ -, "
                "beginning with a letter, a digit or _"
            )
        key = f"gw_{secrets.token_urlsafe(32)}"
        try:
            self._database.execute(
                "INSERT INTO keys (digest, owner, admin, created) VALUES (?, ?, ?, ?)",
                (_digest(key), owner, admin, _now()),
            )
        except sqlite3.IntegrityError:
            raise SetupError(f"{owner} has a key already; revoke it to make another") from None
        return key

    def revoke(self, owner: str) -> None:
        """The row stays, so that revoking the last key does not open the server."""
        changed = self._database.execute(
            "UPDATE keys SET revoked = ? WHERE owner = ? AND revoked IS NULL", (_now(), owner)
        )
        if changed.rowcount == 0:
            raise SetupError("no live key has that name; `keys list` shows the names")

    def records(self) -> list[KeyRecord]:
        rows = self._database.execute(
            "SELECT owner, admin, created, revoked FROM keys ORDER BY rowid"
        )
        return [KeyRecord(owner, bool(admin), *dates) for owner, admin, *dates in rows]

    def any_ever_made(self) -> bool:
        return bool(self._database.execute("SELECT 1 FROM keys LIMIT 1").fetchall())

    def user_of(self, key: str) -> User | None:
        rows = self._database.execute(
            "SELECT owner, admin FROM keys WHERE digest = ? AND revoked IS NULL", (_digest(key),)
        ).fetchall()
        return User(rows[0][0], bool(rows[0][1]), _digest(key).hex()) if rows else None

    def revoked(self) -> set[str]:
        rows = self._database.execute("SELECT digest FROM keys WHERE revoked IS NOT NULL")
        return {digest.hex() for (digest,) in rows}

    def first_admin(self) -> str | None:
        query = "SELECT owner FROM keys WHERE admin AND revoked IS NULL ORDER BY rowid LIMIT 1"
        rows = self._database.execute(query)
        return next((owner for (owner,) in rows.fetchall()), None)
