"""Decides between changes of one name that overlap in time.

The change that loses is answered as if it had taken effect just before the other.
"""

import itertools
from collections.abc import Iterable

from app.store.tensors import Key

_ticks = itertools.count(1)


def now() -> int:
    """A moment, on a clock that never shows the same one twice."""
    return next(_ticks)


class WriteOrder:
    """Of two keeps, or two stores, the one that arrived later wins. A delete is a store.

    A store wins over every keep that it overlaps, even one that arrived later: that call may have
    computed its result from the value which the store replaces.
    """

    def __init__(self) -> None:
        # For each name, the moment before which a request must not have arrived.
        self._for_keeps: dict[Key, int] = {}
        self._for_stores: dict[Key, int] = {}

    def keepable(self, owner: str, names: Iterable[str], arrived: int) -> list[str]:
        return [name for name in names if arrived > self._for_keeps.get((owner, name), 0)]

    def may_store(self, key: Key, arrived: int) -> bool:
        return arrived > self._for_stores.get(key, 0)

    def kept(self, owner: str, names: Iterable[str], arrived: int) -> None:
        self._for_keeps |= {(owner, name): arrived for name in names}

    def stored(self, key: Key, arrived: int) -> None:
        self._for_keeps[key], self._for_stores[key] = now(), arrived

    def forget_before(self, oldest: int) -> None:
        """No request that arrived before `oldest` is in flight."""
        self._for_keeps, self._for_stores = (
            {key: moment for key, moment in moments.items() if moment > oldest}
            for moments in (self._for_keeps, self._for_stores)
        )
