"""One page of a listing."""

from collections.abc import Iterable
from typing import TypeVar

Entry = TypeVar("Entry")


class Page(list[Entry]):
    """A list. If `limit` has cut it short, pass its `next` as `after` to get what follows."""

    def __init__(self, entries: Iterable[Entry] = (), next: str | None = None) -> None:
        super().__init__(entries)
        self.next = next
