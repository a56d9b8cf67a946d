"""Copies a state folder as it was at one moment, while a server may be changing it."""

import os
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from app.errors import Problem, SetupError
from app.store import database, files, job_files
from app.store.cleanup import holding_off_removals


def back_up(state_dir: Path, target: Path) -> None:
    """The copy keeps the folder's format. Whatever the folder lacks, `check` finds in the copy."""
    database.require(state_dir)
    try:
        if any(target.resolve().is_relative_to((state_dir / n).resolve()) for n in files.FOLDERS):
            raise SetupError(f"{target} is among the files to be copied; name a folder elsewhere")
        target.mkdir(mode=0o700, parents=True, exist_ok=True)
        if files.inside(target):
            raise SetupError(f"{target} is not empty; name a new folder for each backup")
        try:
            with holding_off_removals(state_dir):
                _copy_all(state_dir, target)
        except BaseException:
            for path in files.inside(target):
                files.remove(path)
            raise
    except (OSError, sqlite3.Error, Problem) as error:
        raise SetupError(f"no backup was made in {target}: {error}") from None


def _copy_all(state_dir: Path, target: Path) -> None:
    # The database gets its name last, so that a copy that was cut off is refused.
    database.mark(target)
    unfinished = target / f"{database.NAME}.unfinished"
    unfinished.touch(mode=0o600)
    with closing(sqlite3.connect(unfinished)) as copy:
        with closing(database.read_only(state_dir)) as source:
            source.backup(copy)
        with closing(database.in_memory(copy)) as rows:
            tensors = rows.execute("SELECT file FROM tensors WHERE file IS NOT NULL").fetchall()
            ended = dict(rows.execute("SELECT id, ended FROM jobs"))

    folders = [target / name for name in (*files.FOLDERS, *(f"jobs/{job}" for job in ended))]
    for folder in folders:
        folder.mkdir(mode=0o700)
    paths = [state_dir / "tensors" / file for (file,) in tensors]
    for job, end in ended.items():
        folder = state_dir / "jobs" / job
        paths += files.inside(folder) if end is None else [folder / job_files.RESULTS]
    copies: dict[tuple[int, int], Path] = {}
    for path in paths:
        if path.exists():
            _copy(path, target / path.relative_to(state_dir), copies)
    for folder in (*folders, target):
        files.sync(folder)
    unfinished.rename(target / database.NAME)
    files.sync(target)
    files.sync(target.parent)


def _copy(source: Path, target: Path, copies: dict[tuple[int, int], Path]) -> None:
    """Many jobs may link one large tensor, so what is linked there is linked here."""
    status = source.stat()
    if (first := copies.setdefault((status.st_dev, status.st_ino), target)) != target:
        with suppress(OSError):
            os.link(first, target)
            return
    target.touch(mode=0o600)
    shutil.copyfile(source, target)
    files.sync(target)
