"""Removes what is no longer needed from `tensors/` and `jobs/`, and nothing else.

A file that no row names may be all that is left of someone's data, as when an old database was put
back. So it is deleted at a start only if it has a marker in `pending/`. It has one while it is
written and no row names it yet, and again from just before its row is deleted.
"""

import fcntl
import logging
import os
import time
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from app.store import files

PENDING, SET_ASIDE = "pending", "set-aside"

_log = logging.getLogger(__name__)


@contextmanager
def holding_off_removals(state_dir: Path) -> Iterator[None]:
    """For another process. The files that the database names from now on stay until the end."""
    folder = os.open(state_dir, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_SH)
        yield
    finally:
        os.close(folder)


class Cleanup:
    def __init__(self, state_dir: Path) -> None:
        self._state_dir, self._markers = state_dir, state_dir / PENDING
        self._markers.mkdir(mode=0o700, exist_ok=True)
        for marker in files.inside(self._markers):
            if not any((state_dir / name / marker.name).exists() for name in files.FOLDERS):
                self.unmark(marker)
        self._folder = os.open(state_dir, os.O_RDONLY)
        self.put_off: deque[Path] = deque()

    def close(self) -> None:
        self.catch_up()
        os.close(self._folder)

    def mark(self, path: Path) -> None:
        """If this fails, the worst that follows is a file set aside."""
        with suppress(OSError):
            (self._markers / path.name).touch()

    def unmark(self, path: Path) -> None:
        with suppress(OSError):
            (self._markers / path.name).unlink()

    def remove(self, path: Path) -> None:
        """For what the database no longer needs. It is put off while a backup or a check runs."""
        try:
            fcntl.flock(self._folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A backup that starts from here on cannot need it.
            fcntl.flock(self._folder, fcntl.LOCK_UN)
        except BlockingIOError:
            self.put_off.append(path)
            return
        except OSError:
            # Some network file systems cannot lock a folder.
            pass
        files.remove(path)
        if not path.exists():
            self.unmark(path)

    def catch_up(self) -> None:
        for _ in range(len(self.put_off)):
            self.remove(self.put_off.popleft())

    def tidy(self, folder: Path, named: Collection[str]) -> None:
        """At a start: removes the files that a crash left, and sets other unnamed ones aside."""
        marked, unknown = set(os.listdir(self._markers)), []
        for path in files.inside(folder):
            if path.name in marked:
                (self.unmark if path.name in named else self.remove)(path)
            elif path.name not in named:
                unknown.append(path)
        if not unknown:
            return
        now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        target = self._state_dir / SET_ASIDE / now / folder.name
        found = f"the database does not name {len(unknown)} of the entries of {folder}"
        try:
            target.mkdir(mode=0o700, parents=True)
            for path in unknown:
                path.rename(target / path.name)
            _log.warning("%s; they were moved to %s", found, target)
        except OSError as error:
            _log.warning("%s; they cannot be moved to %s (%s)", found, target, error.strerror)
