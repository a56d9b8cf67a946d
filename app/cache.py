"""A cache whose entries differ too much in size for their number to bound it."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class WeighedCache(Generic[Value]):
    """The oldest entry goes first, which spares a hit any bookkeeping."""

    def __init__(self, limit: int) -> None:
        self._room = limit
        self._entries: OrderedDict[Hashable, tuple[Value, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Value | None:
        # One lookup needs no lock. At worst it misses an entry that is being put again.
        entry = self._entries.get(key)
        return None if entry is None else entry[0]

    def put(self, key: Hashable, value: Value, weight: int) -> None:
        with self._lock:
            self._room += self._entries.pop(key, (value, 0))[1] - weight
            self._entries[key] = value, weight
            while self._room < 0:
                self._room += self._entries.popitem(last=False)[1][1]
