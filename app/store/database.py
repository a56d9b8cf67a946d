"""The state folder's SQLite database, and its format version."""

import fcntl
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from app.errors import SetupError
from app.store import files

NAME = "gradwire.db"
# Each is made only once the database stands. A folder of an older release has just the reserve.
RESERVE, _MARKER = "reserve", "has-database"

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
    """
    ALTER TABLE tensors ADD COLUMN checksum INTEGER;
    ALTER TABLE tensors ADD COLUMN expires REAL;
    ALTER TABLE jobs ADD COLUMN manifest_checksum INTEGER;
    -- Until the job ends, so that its items can be failed even if its files are lost.
    ALTER TABLE jobs ADD COLUMN item_names TEXT;
    ALTER TABLE programs ADD COLUMN shared INTEGER NOT NULL DEFAULT 0;
    CREATE TABLE job_deaths (
        job TEXT NOT NULL,
        item TEXT NOT NULL,
        deaths INTEGER NOT NULL,
        PRIMARY KEY (job, item)
    ) WITHOUT ROWID;
    """,
)
FORMAT_VERSION = len(_MIGRATIONS)
# The first with rows for tensors and jobs.
_FORMAT_WITH_FILES = 2


def connect(state_dir: Path, upgrade: bool = True) -> sqlite3.Connection:
    """The server and the `keys` command may have it open together. Statements commit at once.

    Without `upgrade` an older folder keeps its format, since an older server may be running on it.
    """
    refuse_if_lost(state_dir)
    try:
        state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(state_dir / "setup.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            path = state_dir / NAME
            path.touch(mode=0o600)
            database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            version = _format_of(database, state_dir)
            database.execute("PRAGMA journal_mode = WAL")
            database.execute("PRAGMA synchronous = FULL")
            if upgrade or version == 0:
                _migrate(database)
            mark(state_dir)
    except (OSError, sqlite3.Error) as error:
        raise SetupError(f"the state folder {state_dir} cannot be used: {error}") from None
    return database


def mark(state_dir: Path) -> None:
    """So that the database's loss shows. A full disk must not keep the server from starting."""
    with suppress(OSError):
        (state_dir / _MARKER).touch(mode=0o600, exist_ok=False)


def read_only(state_dir: Path) -> sqlite3.Connection:
    path = (state_dir / NAME).absolute()
    # With no log, no process has it open. SQLite would make a log and leave it behind.
    mode = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1"
    return sqlite3.connect(f"{path.as_uri()}?{mode}", uri=True)


def in_memory(database: sqlite3.Connection) -> sqlite3.Connection:
    """A copy of one moment, in the present format."""
    copy = sqlite3.connect(":memory:", isolation_level=None)
    database.backup(copy)
    _migrate(copy)
    return copy


def refuse_if_lost(state_dir: Path) -> None:
    """A new database would open the server to anyone, and disown the old one's files."""
    try:
        used = [f"{name}/" for name in files.FOLDERS if files.inside(state_dir / name)]
        marked = any((state_dir / name).exists() for name in (_MARKER, RESERVE))
        fault = fault_of(state_dir, _FORMAT_WITH_FILES if used else 1) if used or marked else None
    except OSError as error:
        raise SetupError(f"the state folder {state_dir} cannot be used: {error}") from None
    if fault:
        sign = f"there are files in {' and '.join(used)}" if used else "the folder has had one"
        raise SetupError(
            f"{state_dir / NAME} {fault}, but {sign}; nothing was changed. Put the database back, "
            "with its -wal file if it has one, or restore a backup. To start afresh with no keys, "
            f"move {state_dir} away" + (": its tensors are plain npy files" if used else "")
        )


def is_new(state_dir: Path) -> bool:
    """Whether the folder has never had a database."""
    refuse_if_lost(state_dir)
    return fault_of(state_dir, 1) in ("is missing", "is empty")


def require(state_dir: Path) -> None:
    """For a command that reads a state folder, and so must not make one."""
    refuse_if_lost(state_dir)
    if fault := fault_of(state_dir, 1):
        raise SetupError(f"{state_dir / NAME} {fault}; give the server's --state-dir")


def fault_of(state_dir: Path, least_format: int) -> str | None:
    path = state_dir / NAME
    if not path.exists():
        return "is missing"
    # SQLite would delete the log of an empty database.
    if path.stat().st_size == 0:
        return "is empty"
    try:
        with closing(read_only(state_dir)) as database:
            return "is empty" if _format_of(database, state_dir) < least_format else None
    except sqlite3.OperationalError:
        # It is busy, or the disk is full, which says nothing against it.
        return None
    except sqlite3.DatabaseError as error:
        return f"is damaged ({error})"


def _format_of(database: sqlite3.Connection, state_dir: Path) -> int:
    version: int = database.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT_VERSION:
        database.close()
        raise SetupError(
            f"the state folder {state_dir} has format {version}, but this gradwire reads up to "
            f"format {FORMAT_VERSION}: upgrade it"
        )
    return version


def _migrate(database: sqlite3.Connection) -> None:
    (version,) = database.execute("PRAGMA user_version").fetchone()
    for reached, step in enumerate(_MIGRATIONS[version:], version + 1):
        database.executescript(f"BEGIN; {step}; PRAGMA user_version = {reached}; COMMIT;")
