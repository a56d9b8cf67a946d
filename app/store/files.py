"""Writing files so that they last. A row names a file only once it is whole and flushed."""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from app.errors import Code, Problem

# Those of the state folder that hold what the rows name.
FOLDERS = ("tensors", "jobs")

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def disk_full(reason: str) -> str:
    return f"the server's disk is full ({reason}); nothing was changed, and deleting makes room"


@contextmanager
def reporting_a_full_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise Problem(Code.DISK_FULL, disk_full(str(error.strerror))) from None


def write_at(path: Path, offset: int, pieces: Iterable[bytes | memoryview]) -> None:
    """A failure leaves the file as long as `offset`."""
    with reporting_a_full_disk():
        fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            os.lseek(fd, offset, os.SEEK_SET)
            for piece in pieces:
                while len(piece):
                    piece = memoryview(piece)[os.write(fd, piece) :]
            os.fsync(fd)
        except OSError:
            os.ftruncate(fd, offset)
            raise
        finally:
            os.close(fd)


def write_new(path: Path, pieces: Iterable[bytes | memoryview]) -> None:
    try:
        write_at(path, 0, pieces)
    except BaseException:
        remove(path)
        raise


def sync(path: Path) -> None:
    """A file or a folder."""
    with reporting_a_full_disk():
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


def remove(path: Path) -> None:
    """What cannot be removed now is removed at the next start."""
    with suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def inside(folder: Path) -> list[Path]:
    """Nothing for a folder that is missing. A file system's own `lost+found` is left out."""
    try:
        return [path for path in folder.iterdir() if path.name != "lost+found"]
    except (FileNotFoundError, NotADirectoryError):
        return []
