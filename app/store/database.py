"""The state folder's SQLite database, and its format version."""

import fcntl
import sqlite3
from pathlib import Path

from app.errors import SetupError

# Step n brings format n to format n + 1. Released steps never change.
_MIGRATIONS = (
    """
    CREATE TABLE keys (
        digest BLOB PRIMARY KEY,
        owner TEXT NOT NULL,
        admin INTEGER NOT NULL,
        created TEXT NOT NULL,
        revoked TEXT
    );
    CREATE UNIQUE INDEX one_live_key_each ON keys (owner) WHERE revoked IS NULL;
    """,
    """
    -- A row with no file stands for a kept tensor, so that its loss can be told.
    CREATE TABLE tensors (
        owner TEXT NOT NULL,
        name TEXT NOT NULL,
        file TEXT,
        offset INTEGER,
        spec TEXT,
        shared INTEGER NOT NULL,
        ttl REAL,
        PRIMARY KEY (owner, name)
    );
    CREATE TABLE programs (
        owner TEXT NOT NULL,
        name TEXT NOT NULL,
        source TEXT NOT NULL,
        PRIMARY KEY (owner, name)
    );
    CREATE TABLE jobs (
        id TEXT PRIMARY KEY,
        owner TEXT NOT NULL,
        key TEXT NOT NULL,
        idempotency_key TEXT,
        heading TEXT NOT NULL,
        items INTEGER NOT NULL,
        input_bytes INTEGER NOT NULL,
        created REAL NOT NULL,
        state TEXT NOT NULL,
        ended REAL
    );
    CREATE TABLE job_items (
        job TEXT NOT NULL,
        item TEXT NOT NULL,
        results TEXT,
        results_end INTEGER NOT NULL,
        problem TEXT,
        PRIMARY KEY (job, item)
    ) WITHOUT ROWID;
    CREATE TABLE user_limits (
        owner TEXT PRIMARY KEY,
        limits TEXT NOT NULL
    );
    """,
)
FORMAT_VERSION = len(_MIGRATIONS)


def connect(state_dir: Path) -> sqlite3.Connection:
    """The server and the `keys` command may have it open together. Statements commit at once."""
    try:
        state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(state_dir / "setup.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            path = state_dir / "gradwire.db"
            path.touch(mode=0o600)
            database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            _migrate(database, state_dir)
    except (OSError, sqlite3.Error) as error:
        raise SetupError(f"the state folder {state_dir} cannot be used: {error}") from None
    return database


def _migrate(database: sqlite3.Connection, state_dir: Path) -> None:
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if version > FORMAT_VERSION:
        database.close()
        raise SetupError(
            f"the state folder {state_dir} has format {version}, but this gradwire reads up to "
            f"format {FORMAT_VERSION}: upgrade it"
        )
    database.execute("PRAGMA journal_mode = WAL")
    database.execute("PRAGMA synchronous = FULL")
    for reached, step in enumerate(_MIGRATIONS[version:], version + 1):
        database.executescript(f"BEGIN; {step}; PRAGMA user_version = {reached}; COMMIT;")
