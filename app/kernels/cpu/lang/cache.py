"""Keeps Numba's compiled code in our own cache.

Numba's would run a damaged file, ignore a read-only folder, and miss a change in a function that a
kernel calls.
"""

import inspect
import pickle
import sys
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import serialize
from numba.core.compiler import CompileResult

from app.kernels.cache import KernelCache, hash_of_sources

STORE = KernelCache("numba")


@cache
def _toolchain() -> tuple[str, ...]:
    versions = (package.__version__ for package in (numba, llvmlite, np))
    language = hash_of_sources(Path(__file__).parent.glob("*.py"))
    return language, sys.implementation.cache_tag, *versions


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def ingredients(kernel: Callable[..., None]) -> tuple[set[Path], set[str]]:
    """The files of a kernel and of all that it calls, and the constants that those read.

    A constant counts by its value, so an edit to the rest of its module compiles nothing again.
    """
    files, constants, seen = set[Path](), set[str](), set[int]()

    def visit(name: str, thing: Any, names: list[str]) -> None:
        if isinstance(thing, ModuleType):
            for member in vars(thing).keys() & names if thing.__name__.startswith("app.") else ():
                visit(f"{name}.{member}", getattr(thing, member), [n for n in names if n != member])
        elif not callable(thing):
            constants.add(f"{name} = {thing!r}")
        elif isinstance(function := inspect.unwrap(thing), FunctionType) and id(thing) not in seen:
            seen.add(id(thing))
            files.add(Path(function.__code__.co_filename))
            names, module = list(_names_in(function.__code__)), function.__module__
            if module.startswith(f"{__package__}."):
                return
            cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            scope = {n: function.__globals__[n] for n in names if n in function.__globals__}
            for used, value in (scope | {n: cell.cell_contents for n, cell in cells}).items():
                visit(f"{module}.{used}", value, names)

    visit("", kernel, [])
    return files, constants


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
    files, constants = ingredients(function)
    code = hash_of_sources(files), sorted(constants)
    key = repr((_toolchain(), processor, name, code, closure, signature))
    with STORE.locked(key, wait):
        dispatcher._cache = _Entry(key)
        entry: Callable[..., None] = dispatcher.compile(signature)
    return entry
