"""Keeps an export's stand-ins for tensors and numbers out of the user's lists and variables."""

import types
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch._subclasses import FakeTensor

from gradwire._errors import TraceError
from gradwire.torch._surroundings import Snapshot

STAND_INS = (FakeTensor, torch.SymFloat, torch.SymInt, torch.SymBool)
_COLLECTIONS = (list, tuple, set, frozenset, deque)
# How far a new item is searched, such as a list of records of tuples.
_DEPTH = 4
_ABSENT = object()


def stored(place: str) -> TraceError:
    return TraceError(
        f"the model, its loss or a hook stores a tensor, or a number from one, as {place}, which "
        "a server cannot do: return the tensor, or assign it to an attribute of the module"
    )


@contextmanager
def containers_kept(snapshot: Snapshot) -> Iterator[None]:
    """Refuses an export that stores a stand-in, and puts back what the container held before."""
    holders = {id(x): (name, x) for name, each in snapshot.objects for x in _holders_in(each)}
    before = [(name, x, _contents(x)) for name, x in holders.values()]
    try:
        yield
        for name, holder, old in before:
            for key, value in _changes(holder, old).items():
                if _has_a_stand_in(value):
                    is_an_item = isinstance(holder, (dict, *_COLLECTIONS))
                    raise stored(
                        f"an item of {name}" if is_an_item else key or f"{name}'s variable"
                    )
    except BaseException:
        for _, holder, old in before:
            changes = _changes(holder, old)
            spoilt = {key: x for key, x in changes.items() if _has_a_stand_in(x)}
            # Imports and other threads make changes too, above all to globals.
            are_globals = isinstance(holder, types.ModuleType | types.FunctionType)
            if spoilt:
                _undo(holder, old, spoilt if are_globals else changes)
        raise


def _holders_in(value: Any) -> list[Any]:
    if isinstance(value, types.FunctionType):
        return [value, *(value.__closure__ or ())]
    return [value] if isinstance(value, (dict, *_COLLECTIONS)) or hasattr(value, "__dict__") else []


def _contents(holder: Any) -> dict[Any, Any]:
    """A function stands for its globals."""
    if isinstance(holder, types.CellType):
        with suppress(ValueError):
            return {None: holder.cell_contents}
        return {}
    if isinstance(holder, types.FunctionType):
        return dict(holder.__globals__)
    if isinstance(holder, _COLLECTIONS):
        return dict(enumerate(holder))
    return dict(holder if isinstance(holder, dict) else getattr(holder, "__dict__", {}))


def _changes(holder: Any, old: dict[Any, Any]) -> dict[Any, Any]:
    return {key: x for key, x in _contents(holder).items() if x is not old.get(key, _ABSENT)}


def _has_a_stand_in(value: Any, depth: int = _DEPTH) -> bool:
    if isinstance(value, STAND_INS):
        return True
    if not depth or callable(value) or isinstance(value, types.ModuleType):
        return False
    return any(_has_a_stand_in(part, depth - 1) for part in _contents(value).values())


def _undo(holder: Any, old: dict[Any, Any], changes: dict[Any, Any]) -> None:
    if isinstance(holder, types.CellType):
        holder.cell_contents = old.get(None)
    elif isinstance(holder, list | deque | set):
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(old.values())
    elif isinstance(holder, type):
        for key in changes:
            setattr(holder, key, old[key]) if key in old else delattr(holder, key)
    else:
        if not isinstance(holder, dict):
            holder = holder.__globals__ if isinstance(holder, types.FunctionType) else vars(holder)
        for key in changes:
            if key in old:
                holder[key] = old[key]
            else:
                del holder[key]
