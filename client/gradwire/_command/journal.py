"""A folder's record of the work that each of its outputs came from."""

import json
from contextlib import suppress
from pathlib import Path

_NAME = ".gradwire-journal"


def stamp(path: Path) -> list[int] | None:
    """Changes when the file does."""
    try:
        found = path.stat()
    except OSError:
        return None
    return [found.st_size, found.st_mtime_ns]


class Journal:
    """Lines are only added, so that an interruption can spoil no more than the last."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / _NAME
        self._entries: dict[Path, tuple[str, list[int]]] = {}
        for line in self._path.read_bytes().splitlines() if self._path.exists() else ():
            with suppress(ValueError, TypeError):
                name, key, made = json.loads(line)
                self._entries[folder / name] = key, made

    def key_of(self, output: Path) -> str | None:
        """None unless the file is as this command left it."""
        key, made = self._entries.get(output, (None, None))
        return key if made == stamp(output) else None

    def record(self, output: Path, key: str) -> None:
        with self._path.open("a") as file:
            file.write(
                "\n" + json.dumps([str(output.relative_to(self._folder)), key, stamp(output)])
            )
