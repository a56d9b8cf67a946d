"""Reads all that a state folder holds and says what is damaged. It changes nothing."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from app.errors import Problem
from app.formats import npy
from app.store import database, files, job_files, tensors
from app.store.checksums import Stored
from app.store.cleanup import PENDING, SET_ASIDE, holding_off_removals


class Report(NamedTuple):
    faults: list[str]
    # What an operator should know, though nothing is damaged.
    notes: list[str]
    tensors: int = 0
    jobs: int = 0


def check(state_dir: Path) -> Report:
    database.require(state_dir)
    with holding_off_removals(state_dir):
        # A running server marks a file before it writes it, and again before it deletes its row.
        present = [path for name in files.FOLDERS for path in files.inside(state_dir / name)]
        known = {path.name for path in files.inside(state_dir / PENDING)}
        with closing(database.read_only(state_dir)) as source:
            if faults := _of_database(source):
                return Report(faults, ["the files were not checked"])
            rows = database.in_memory(source)
        known |= {path.name for path in files.inside(state_dir / PENDING)}
        with closing(rows):
            durable = rows.execute(f"{tensors.SELECT} WHERE file IS NOT NULL").fetchall()
            job_ids = [job for (job,) in rows.execute("SELECT id FROM jobs")]
            for job in job_ids:
                faults += _of_job(rows, state_dir / "jobs" / job)
        known.update(job_ids)
        unchecked = 0
        for (owner, name), row in tensors.parsed(durable, state_dir / "tensors").items():
            assert row.stored is not None
            path = row.stored.path
            known.add(path.name)
            unchecked += row.stored.checksum is None
            if damage := row.stored.damage() or _of_header(row.stored):
                faults.append(f"tensor {owner}{owner and '/'}{name}: {path} {damage}")
        notes = [
            f"the database does not name {path}; the next start sets it aside"
            for path in present
            if path.name not in known and path.exists()
        ]
    if unchecked:
        notes.append(
            f"{unchecked} tensors get their checksums at first use; their sizes were checked"
        )
    if files.inside(state_dir / SET_ASIDE):
        notes.append(f"{state_dir / SET_ASIDE} holds files, which stay until you delete them")
    return Report(faults, notes, len(durable), len(job_ids))


def _of_database(source: sqlite3.Connection) -> list[str]:
    try:
        found = [text for (text,) in source.execute("PRAGMA integrity_check") if text != "ok"]
    except sqlite3.DatabaseError as error:
        found = [str(error)]
    return [f"{database.NAME}: {text}" for text in found]


def _of_header(stored: Stored) -> str | None:
    """The server reads past it, but it is all that describes the file if the database is lost."""
    try:
        with stored.path.open("rb") as file:
            header = npy.read_header("it", file.read(stored.host.offset), stored.stat().st_size)
    except (Problem, OSError) as error:
        return f"is no sound npy file: {error}"
    if header != npy.Header(stored.host.spec, False, False, stored.host.offset):
        return "has an npy header that does not match the database"
    return None


def _of_job(rows: sqlite3.Connection, folder: Path) -> Iterator[str]:
    job = folder.name
    query = "SELECT state, ended, items, manifest_checksum FROM jobs WHERE id = ?"
    state, ended, count, checksum = rows.execute(query, (job,)).fetchone()
    query = "SELECT item, results FROM job_items WHERE job = ?"
    finished = rows.execute(query, (job,)).fetchall()
    # An item whose results the server has found damaged still has their places.
    succeeded = [(item, results) for item, results in finished if results is not None]
    if lost := job_files.lost_results(folder, succeeded):
        problem, path = next(iter(lost.values())), folder / job_files.RESULTS
        yield f"job {job}, {len(lost)} of {count} items: {problem} ({path})"
    if ended is None:
        try:
            damaged = job_files.damaged_inputs(
                job_files.read_manifest(folder, checksum).inputs
            ).values()
            yield from (f"job {job}: {problem}" for problem in damaged)
        except Problem as problem:
            yield f"job {job}: {problem}"
    elif state != "cancelled" and len(finished) < count:
        yield f"job {job}: it ended with only {len(finished)} of its {count} items"
