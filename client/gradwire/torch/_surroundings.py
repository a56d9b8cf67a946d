"""What a model's code can read beside its arguments and weights, such as `self.p` or a global.

An export takes all that for constant, so it serves only while that stays the same.
"""

import dis
import pickle
import random
import sys
import types
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

_PLAIN = frozenset((type(None), bool, int, float, complex, str, bytes, range, slice))
_LIBRARIES = frozenset(("torch", "gradwire", "numpy", "scipy", "pandas"))
_MODULES_OWN = frozenset(vars(torch.nn.Module())) - {
    "training",
    "_forward_hooks",
    "_forward_pre_hooks",
}
# Python and PyG call these, so the user's code need not name them.
_CALLED = frozenset((
    "forward", "message", "aggregate", "update", "edge_update", "message_and_aggregate",
    "__call__", "__getitem__", "__getattr__", "__iter__", "__len__", "__bool__", "__float__",
    "__init__", "__enter__",
))  # fmt: skip
# Code with one of these may read any attribute.
_REFLECTION = frozenset(("getattr", "vars", "__dict__", "asdict"))
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_ITEM = "an item of "

_Parts = Iterable[tuple[str, Any]]


class Snapshot(NamedTuple):
    # Each value's name, and what tells it from others. Equal lists mean equal surroundings.
    settings: list[tuple[Any, ...]]
    # Those of them that are variables with a number, or random generators.
    variables: list[tuple[Any, ...]]
    # By their places among the settings.
    tensors: dict[int, torch.Tensor]
    # With their names. They are known by their ids, which must not pass to others.
    objects: list[tuple[str, Any]]


class Surroundings:
    def __init__(
        self, model: torch.nn.Module, run: Any, attributes: Mapping[int, Collection[str]]
    ) -> None:
        """`attributes` are those that matter, by the module's id. Of other modules, all do."""
        self._model, self._run, self._attributes_read = model, run, attributes
        self._packages = {_package_of(getattr(each, "__module__", None)) for each in (model, run)}
        # The variables and attributes that the user's code reads, and those that it counts up.
        self._read, self._counted = set(_CALLED), set[str]()

    def reads(self, name: str) -> bool:
        return name in self._read

    def is_a_counter(self, name: str, value: Any) -> bool:
        """Such as `self.calls += 1`, where no other code reads it."""
        return name in self._counted and name not in self._read and type(value) in _PLAIN

    def snapshot(self) -> Snapshot:
        while True:
            known = len(self._read), len(self._counted)
            found = self._walk()
            if known == (len(self._read), len(self._counted)):
                return found

    def _walk(self) -> Snapshot:
        settings, variables, tensors, objects = found = Snapshot([], [], {}, [])
        places: dict[int, int] = {}
        modules = self._model.named_modules(remove_duplicate=False)
        pending: list[tuple[str, Any]] = [*modules, ("the loss", self._run)]
        for name, value in pending:
            kind = type(value)
            if kind in _PLAIN or isinstance(value, np.generic):
                if not self.is_a_counter(name, value):
                    settings.append((name, kind, value))
                    if not name.startswith(_ITEM):
                        variables.append(settings[-1])
            elif isinstance(value, _GENERATORS):
                settings.append((name, state_of(value)))
                variables.append(settings[-1])
            elif (place := places.setdefault(id(value), len(settings))) != len(settings):
                settings.append((name, place))
            elif isinstance(value, torch.Tensor):
                tensors[place] = value
                settings.append((name, value.dtype, value.shape, value.requires_grad))
            else:
                objects.append((name, value))
                mark, parts = self._opened(name, value)
                settings.append((name, mark))
                pending += parts
        return found

    def _opened(self, name: str, value: Any) -> tuple[Any, _Parts]:
        """What marks it, and what code can read through it. Libraries' own objects stay shut."""
        kind = type(value)
        if isinstance(value, torch.nn.Module):
            return id(value), [*self._attributes(value), ("its class", kind)]
        if isinstance(value, dict):
            return tuple(value), [(_ITEM + name, each) for each in value.values()]
        if isinstance(value, tuple | list | set | frozenset | deque):
            return (kind, len(value)), [(_ITEM + name, each) for each in value]
        if kind is types.FunctionType and self._is_the_users(value.__globals__.get("__name__")):
            return id(value.__code__), self._variables(value)
        if kind is types.FunctionType:
            # A library's decorator, such as `torch.no_grad()`, may hold the user's function.
            return id(value), [(name, getattr(value, "__wrapped__", None))]
        if kind in _WRAPPERS:
            return kind, [(name, getattr(value, part)) for part in _WRAPPERS[kind]]
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return (value.dtype, value.shape, xxhash.xxh3_128_digest(value.tobytes())), ()
        if isinstance(value, types.ModuleType | type):
            if not self._is_the_users(
                value.__module__ if isinstance(value, type) else value.__name__
            ):
                return id(value), ()
            bases = [(name, base) for base in getattr(value, "__bases__", ())]
            return id(value), [*self._named(vars(value)), *bases]
        if hasattr(kind, "stores"):
            return kind, [pair for store in value.stores for pair in store.items()]
        if not _is_basic(_package_of(kind.__module__)) or kind.__name__.endswith("Namespace"):
            slots = {n: getattr(value, n, None) for n in getattr(kind, "__slots__", ())}
            members = getattr(value, "__dict__", slots)
            # An enum's members differ only in their names.
            mark = members.get("_name_") if members else id(value)
            return mark, [*self._named(members), (name, kind)]
        return id(value), ()

    def _is_the_users(self, module: str | None) -> bool:
        """The package of the model or the loss is, even if it is installed."""
        package = _package_of(module)
        return not (_is_basic if package in self._packages else _is_installed)(package)

    def _attributes(self, module: torch.nn.Module) -> _Parts:
        members, names = vars(module), self._attributes_read.get(id(module))
        # A module that is no part of the model, such as a teacher, is seen only from here.
        parts = module._modules | module._parameters | module._buffers if names is None else {}
        if names is None or not {"vars", "__dict__"}.isdisjoint(self._read):
            names = members
        own = [(n, x) for n, x in members.items() if n in names and n not in _MODULES_OWN]
        return [*own, *parts.items()]

    def _named(self, members: Mapping[str, Any]) -> _Parts:
        if _REFLECTION.isdisjoint(self._read):
            return [pair for pair in members.items() if pair[0] in self._read]
        return [(n, x) for n, x in members.items() if n in self._read or not n.startswith("_")]

    def _variables(self, function: types.FunctionType) -> _Parts:
        code = function.__code__
        read, counted, globals_read = _names_in(code)
        self._read |= read
        self._counted |= counted
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        return [
            *((name, cell.cell_contents) for name, cell in cells if _is_filled(cell)),
            *((name, function.__globals__.get(name)) for name in globals_read),
            ("a default", function.__defaults__),
            ("a default", function.__kwdefaults__),
        ]


_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


def state_of(generator: Any) -> bytes:
    """Of one of Python's or NumPy's random generators, or of the module that has the global one."""
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    return pickle.dumps((getattr(generator, "getstate", None) or generator.get_state)())


def _package_of(module: str | None) -> str:
    return (module or "").partition(".")[0]


@lru_cache(maxsize=1024)
def _is_installed(package: str) -> bool:
    folders = Path(getattr(sys.modules.get(package), "__file__", None) or "").parts
    return _is_basic(package) or "site-packages" in folders or "dist-packages" in folders


def _is_basic(package: str) -> bool:
    # PyG generates each layer's `propagate` as a module of its own.
    is_pygs = package.startswith("torch_geometric")
    return is_pygs or package in _LIBRARIES or package in sys.stdlib_module_names


def _is_filled(cell: types.CellType) -> bool:
    try:
        _ = cell.cell_contents
    except ValueError:
        return False
    return True


@lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> tuple[set[str], set[str], list[str]]:
    """Those that it reads, those that it changes as `+=` does, and the globals that it reads."""
    named = [each for each in dis.get_instructions(code) if isinstance(each.argval, str)]
    # The load and the store of `+=` have one position in the source.
    stores = {(each.argval, each.positions) for each in named if each.opname.startswith("STORE")}
    loads = [x for x in named if x.opname.startswith("LOAD") and "LOAD_FAST" not in x.opname]
    counted = {each.argval for each in loads if (each.argval, each.positions) in stores}
    read = {each.argval for each in loads if (each.argval, each.positions) not in stores}
    globals_read = {each.argval for each in loads if each.opname == "LOAD_GLOBAL"}
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            more = _names_in(inner)
            read, counted, globals_read = (
                read | more[0],
                counted | more[1],
                {*globals_read, *more[2]},
            )
    return read, counted, sorted(globals_read)
