"""Tensors in files are mapped, not read: the page cache is their shared memory.

So a call copies nothing, and under memory pressure the system drops pages and reads them again.
"""

import os
from collections.abc import Mapping

import numpy as np

from app.errors import Code, Problem
from app.pool import pages
from app.pool.ipc import Ref
from app.pool.shared_memory import mapping
from app.tensors import Array


def arrays_in_files(refs: Mapping[str, Ref]) -> dict[str, Array]:
    """Each file is mapped once."""
    last: dict[str | None, tuple[int, str]] = {}
    for name, ref in refs.items():
        if ref.spec.nbytes:
            last[ref.file] = max(last.get(ref.file, (0, "")), (ref.offset + ref.spec.nbytes, name))
    files = {path: _mapped(str(path), end, name) for path, (end, name) in last.items()}
    return {
        name: np.ndarray(ref.spec.shape, ref.spec.dtype, files[ref.file][ref.offset :])
        if ref.spec.nbytes
        else np.empty(ref.spec.shape, ref.spec.dtype)
        for name, ref in refs.items()
    }


def _mapped(path: str, needed: int, name: str) -> memoryview:
    """The size is checked, since touching a page past the file's end is a SIGBUS."""
    try:
        with open(path, "rb") as file, mapping(needed):
            if os.fstat(file.fileno()).st_size >= needed:
                return pages.mapped(file.fileno(), needed, writable=False)
        fault = "has been cut short"
    except FileNotFoundError:
        fault = "is missing"
    raise Problem(Code.TENSOR_LOST, f"the file of {name} in the state folder {fault}", name)
