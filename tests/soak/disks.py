"""Two ways to make the server's writes fail for want of room."""

import os
import resource
import subprocess
from contextlib import contextmanager, suppress

import psutil

IN_A_NAMESPACE = ("unshare", "--map-root-user", "--mount")
_MOUNT = ("mount", "-t", "tmpfs", "-o", "size=512m", "soak")


def can_mount(folder):
    try:
        return not subprocess.run(
            [*IN_A_NAMESPACE, *_MOUNT, folder], capture_output=True
        ).returncode
    except FileNotFoundError:
        return False


class Tmpfs:
    """Only for a process in a mount namespace of its own, with which the mount ends."""

    name = "a tmpfs, filled up"

    def __init__(self, folder):
        subprocess.run([*_MOUNT, folder], check=True)
        self._filler = folder / "filler"

    @contextmanager
    def full(self, rig, room):
        with self._filler.open("wb") as filler:
            # The server writes meanwhile, so the room is found by trying.
            size, step = 0, 1 << 28
            while step >= 4096:
                try:
                    os.posix_fallocate(filler.fileno(), size, min(step, self._free() or step))
                    size = os.fstat(filler.fileno()).st_size
                except OSError:
                    step //= 16
            filler.truncate(max(size - room, 0))
        try:
            yield
        finally:
            self._filler.unlink()

    def _free(self):
        usage = os.statvfs(self._filler)
        return usage.f_bavail * usage.f_frsize


class FileSizeLimit:
    """Writes fail with EFBIG, not ENOSPC, and shared buffers cannot grow meanwhile either."""

    name = "RLIMIT_FSIZE on the server"

    @contextmanager
    def full(self, rig, room):
        soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
        rig.process.rlimit(resource.RLIMIT_FSIZE, (room + (1 << 16), hard))
        try:
            yield
        finally:
            # A worker that started meanwhile has inherited the limit.
            for process in (rig.process, *rig.process.children()):
                with suppress(psutil.NoSuchProcess):
                    process.rlimit(resource.RLIMIT_FSIZE, (soft, hard))
