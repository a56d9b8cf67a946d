"""Numba's cache of compiled kernels, made safe for several workers."""

import fcntl
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numba

from app.kernels.cache import cache_folder

# What a full disk or a damaged file raises.
FAULTS = (OSError, EOFError, pickle.UnpicklingError)


@cache
def directory() -> Path:
    """Keyed by all our source: Numba misses a change in a function that a kernel calls."""
    kernels = Path(__file__).parents[2]
    return cache_folder(
        "cpu", numba.__version__, [kernels / "interface.py", *kernels.glob("cpu/**/*.py")]
    )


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
