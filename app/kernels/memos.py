"""Keeps what kernels derive from an index, such as its sorted order, while it is unchanged.

An array is known by its memory, so any contiguous view of a watched array finds its memos.
"""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from app.memory import host_address
from app.tensors import Array, DType

Derived = TypeVar("Derived")

# About what a memo costs beside its arrays, so that the limit bounds their number too.
_BOOKKEEPING_BYTES = 1024


@dataclass(eq=False)
class _Watch:
    start: int
    nbytes: int
    # Once the memory's owner is gone, its address may be another array's.
    owner: "weakref.ref[Any]"
    questions: set["_Question"] = field(default_factory=set)


class _View(NamedTuple):
    watch: _Watch
    offset: int
    nbytes: int
    dtype: DType


class _Question(NamedTuple):
    tag: Hashable
    views: tuple[_View, ...]


class _Memo(NamedTuple):
    value: Any
    nbytes: int
    # The keys under which the value's own arrays are watched.
    keys: list[Hashable]


@dataclass
class Trace:
    """What one call has asked of the memos."""

    # The `id` of the owner of each array about which it took an answer from another call.
    relied_on: set[int] = field(default_factory=set)
    derived: set[_Question] = field(default_factory=set)
    # Whether something that it derived is still kept.
    left_memos: bool = False


class Memos:
    """For one thread at a time. With a limit of 0 it keeps nothing."""

    def __init__(self, limit_bytes: int = 0) -> None:
        self.limit_bytes = limit_bytes
        self.used_bytes = 0
        # Above 0 while a value is made that will be kept.
        self.deriving = 0
        # By thread, since a call that gives way keeps its own.
        self._traces: dict[int, Trace] = {}
        self._watches: dict[Hashable, _Watch] = {}
        # The least recently used come first.
        self._memos: OrderedDict[_Question, _Memo] = OrderedDict()

    def watch(self, key: Hashable, array: Array) -> None:
        """Promise that this host or device array does not change until `forget(key)`.

        It is not kept alive. To watch the key again says that the same values now lie there.
        """
        if not (self.limit_bytes and array.flags.c_contiguous):
            return
        start, owner = address_of(array), weakref.ref(_owner(array))
        known = self._watches.get(key)
        if known is not None and known.nbytes == array.nbytes:
            known.start, known.owner = start, owner
        else:
            self.forget(key)
            self._watches[key] = _Watch(start, array.nbytes, owner)

    def forget(self, key: Hashable) -> None:
        if (watch := self._watches.pop(key, None)) is not None:
            while watch.questions:
                self._drop(next(iter(watch.questions)))

    def clear(self) -> None:
        """Forget every key."""
        self._watches.clear()
        self._memos.clear()
        self.used_bytes = 0

    def shrink(self, nbytes: int) -> None:
        """Drop memos until at most this much is kept. The arrays stay watched."""
        while self.used_bytes > nbytes:
            self._drop(next(iter(self._memos)))

    def is_watched(self, array: Array) -> bool:
        return self._view_of(array) is not None

    @contextmanager
    def traced(self) -> Iterator[Trace]:
        """Around one call. Its result is complete only afterwards."""
        trace = self._traces[threading.get_ident()] = Trace()
        try:
            yield trace
        finally:
            del self._traces[threading.get_ident()]
        trace.left_memos = any(question in self._memos for question in trace.derived)

    def recall(
        self, array: Array, tag: Hashable, derive: Callable[[], Derived],
        is_index: bool = False, also: tuple[Array, ...] = (),
    ) -> Derived:  # fmt: skip
        """`derive()`, or what it gave before for the same elements of `array` and of `also`.

        The tag names all else that the value depends on, shapes included. The value is made of
        tuples, numbers and new arrays, which nobody may change afterwards. With `is_index` those
        arrays are watched in turn.
        """
        question = self._question(tag, array, *also)
        if question is None:
            return derive()
        trace = self._traces.get(threading.get_ident()) if self._traces else None
        if (memo := self._memos.get(question)) is not None:
            self._memos.move_to_end(question)
            if trace is not None and question not in trace.derived:
                trace.relied_on.update(id(view.watch.owner()) for view in question.views)
            return cast(Derived, memo.value)
        self.deriving += 1
        try:
            value = derive()
        finally:
            self.deriving -= 1
        # Deriving may have evicted the memo that `array` itself came from, or have given way to a
        # call that asked the same.
        if self._question(tag, array, *also) == question and question not in self._memos:
            self._keep(question, value, is_index)
            if trace is not None:
                trace.derived.add(question)
        return value

    def _question(self, tag: Hashable, *arrays: Array) -> _Question | None:
        views = tuple(filter(None, map(self._view_of, arrays)))
        return _Question(tag, views) if len(views) == len(arrays) else None

    def _view_of(self, array: Array) -> _View | None:
        """In the oldest watch over the array, which likely lasts longest."""
        if not (self._watches and array.size and array.flags.c_contiguous):
            return None
        start, nbytes = address_of(array), array.nbytes
        for watch in self._watches.values():
            if 0 <= start - watch.start <= watch.nbytes - nbytes and watch.owner() is not None:
                return _View(watch, start - watch.start, nbytes, array.dtype)
        return None

    def _keep(self, question: _Question, value: object, is_index: bool) -> None:
        arrays = list({id(array): array for array in _arrays_in(value)}.values())
        nbytes = _BOOKKEEPING_BYTES + sum(map(_bytes_held, arrays))
        if nbytes > self.limit_bytes:
            return
        memo = self._memos[question] = _Memo(value, nbytes, [])
        for view in question.views:
            view.watch.questions.add(question)
        self.used_bytes += nbytes
        for array in arrays:
            if isinstance(array, np.ndarray):
                array.flags.writeable = False
            if is_index:
                memo.keys.append(object())
                self.watch(memo.keys[-1], array)
        self.shrink(self.limit_bytes)

    def _drop(self, question: _Question) -> None:
        memo = self._memos.pop(question)
        for view in question.views:
            view.watch.questions.discard(question)
        self.used_bytes -= memo.nbytes
        for key in memo.keys:
            self.forget(key)


def address_of(array: Any) -> int:
    """Host and GPU memory share one address space."""
    return host_address(array) if isinstance(array, np.ndarray) else int(array.address)


def _owner(array: Any) -> Any:
    """What the array and all its views keep alive."""
    if not isinstance(array, np.ndarray):
        return array.block
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _bytes_held(array: Any) -> int:
    return int(_owner(array).nbytes if isinstance(array, np.ndarray) else array.nbytes)


def _arrays_in(value: object) -> Iterator[Any]:
    if isinstance(value, tuple):
        for item in value:
            yield from _arrays_in(item)
    elif hasattr(value, "nbytes") and not isinstance(value, np.generic):
        yield value
