"""Keeps Numba's compiled code in our own cache.

Numba's would run a damaged file, ignore a read-only folder, and miss a change in a function that a
kernel calls.
"""

import pickle
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import serialize
from numba.core.compiler import CompileResult

from app.kernels.cache import KernelCache, hash_of_sources

_APP = Path(__file__).parents[3]
# The modules outside `kernels/cpu` whose functions or constants are compiled into kernels.
_SHARED = ("kernels/interface.py",)

STORE = KernelCache("numba")


def sources() -> list[Path]:
    """All that a kernel's code can depend on. Generated kernels have keys of their own."""
    return [*(_APP / "kernels/cpu").rglob("*.py"), *(_APP / name for name in _SHARED)]


@cache
def _toolchain() -> tuple[str, ...]:
    versions = (package.__version__ for package in (numba, llvmlite, np))
    return hash_of_sources(sources()), sys.implementation.cache_tag, *versions


class _Entry:
    """One compilation, with the two methods that a Numba dispatcher calls on its cache."""

    def __init__(self, key: str) -> None:
        self._key = key

    def load_overload(self, signature: Any, context: Any) -> Any:
        if (data := STORE.load(self._key)) is None:
            return None
        context.refresh()
        return CompileResult._rebuild(context, *pickle.loads(data))

    def save_overload(self, signature: Any, result: Any) -> None:
        # Such code holds addresses that are good in this process only.
        if not result.library.has_dynamic_globals:
            STORE.save(self._key, serialize.dumps(result._reduce()))


def load_or_compile(dispatcher: Any, signature: tuple[Any, ...], wait: bool) -> Callable[..., None]:
    """Without `wait`, raises `BlockingIOError` while another process has this very kernel."""
    function = dispatcher.py_func
    closure = serialize.dumps([cell.cell_contents for cell in function.__closure__ or ()])
    name = function.__module__, function.__qualname__, function.__code__.co_firstlineno
    processor = dispatcher.targetctx.codegen().magic_tuple()
    key = repr((_toolchain(), processor, name, closure, signature))
    with STORE.locked(key, wait):
        dispatcher._cache = _Entry(key)
        entry: Callable[..., None] = dispatcher.compile(signature)
    return entry
