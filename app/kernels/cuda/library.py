"""Imports CuPy, once the environment is fit for it."""

import os
import tempfile
from contextlib import suppress
from typing import Any

from app.kernels.cache import KernelCache

__all__ = ["cublas", "cupy", "nvrtc"]

# float32 means float32, whatever the environment asks of cuBLAS.
os.environ["NVIDIA_TF32_OVERRIDE"] = "0"

# CuPy makes a folder for its own kernels as it is imported, by default in a HOME that may be
# read-only.
if "CUPY_CACHE_DIR" not in os.environ:
    _folder = KernelCache("cupy").folder
    with suppress(OSError):
        _folder.mkdir(parents=True, exist_ok=True)
    _spare = None if os.access(_folder, os.W_OK) else tempfile.TemporaryDirectory()
    os.environ["CUPY_CACHE_DIR"] = _spare.name if _spare else str(_folder)

import cupy
from cupy_backends.cuda.libs import nvrtc


def cublas() -> Any:
    """Imported late, as that loads a large library which compiling does not need."""
    from cupy_backends.cuda.libs import cublas

    return cublas
