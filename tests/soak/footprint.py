"""What the server holds once every user has deleted everything."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# Allocators keep what the largest calls needed, and threads are started on demand.
_SLACK_MIB = 32
_SLACK_FILES = 3
# The server keeps up to 64 shared buffers for reuse. Each takes two descriptors, and a worker lets
# go of those that were discarded only at its next task.
_MOST_BUFFER_FILES = 200
_COUNTED = ("calls", "queued", "running", "jobs", "buffer_bytes", "kept_bytes", "storage_bytes")


class Footprint(NamedTuple):
    private_mib: int
    files: int
    buffer_files: int

    @classmethod
    def of(cls, process):
        folder, targets = Path("/proc", str(process.pid)), []
        for descriptor in (folder / "fd").iterdir():
            with suppress(FileNotFoundError):
                targets.append(os.readlink(descriptor))
        buffers = sum("memfd:" in target for target in targets)
        private = re.search(r"RssAnon:\s*(\d+) kB", (folder / "status").read_text())
        return cls(int(private[1]) >> 10, len(targets) - buffers, buffers)

    def has_outgrown(self, earlier):
        return (
            self.private_mib > earlier.private_mib + _SLACK_MIB
            or self.files > earlier.files + _SLACK_FILES
            or self.buffer_files > _MOST_BUFFER_FILES
        )

    def __str__(self):
        return f"{self.private_mib} MiB, {self.files} files + {self.buffer_files} of buffers"


def leftovers(rig):
    status = rig.status()
    counted = [(user["name"], n, user[n]) for user in status["users"] for n in _COUNTED if user[n]]
    counted += [(name, fill["used"]) for name, fill in status["memory"].items() if fill["used"]]
    folders = (rig.state_dir / "tensors", rig.state_dir / "jobs")
    return counted + [f"{each.name}/{path.name}" for each in folders for path in each.iterdir()]
