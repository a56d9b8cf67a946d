"""Where compiled kernels are kept."""

import atexit
import fcntl
import hashlib
import logging
import os
import pickle
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numba

# What a full disk or a damaged file raises.
FAULTS = (OSError, EOFError, pickle.UnpicklingError)


@cache
def directory() -> Path:
    """A folder for this very source: Numba misses a change in a function that a kernel calls."""
    digest = hashlib.sha256(numba.__version__.encode())
    for source in sorted(Path(__file__).parent.parent.rglob("*.py")):
        digest.update(source.read_bytes())
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = Path(os.environ.get("NUMBA_CACHE_DIR") or Path(user_cache, "gradwire"))
    folder = root / f"kernels-{digest.hexdigest()[:16]}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        logging.getLogger(__name__).warning(
            "kernels are compiled anew at each start, as %s cannot be written (%s): "
            "set NUMBA_CACHE_DIR to a folder that can",
            root,
            error.strerror,
        )
        folder = Path(tempfile.mkdtemp(prefix="gradwire-kernels-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


@contextmanager
def locked(name: str, wait: bool) -> Iterator[None]:
    """One process at a time for each kernel; without `wait`, raises `BlockingIOError`.

    Two that save different dtypes at once can leave Numba's index pointing at the wrong code.
    """
    folder = directory()
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
