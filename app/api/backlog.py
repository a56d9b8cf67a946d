"""Bookkeeping that no reply has to wait for."""

import asyncio
import atexit
import logging
from collections import deque
from collections.abc import Callable
from typing import TypeVarTuple

Arguments = TypeVarTuple("Arguments")

_log = logging.getLogger(__name__)

_SECONDS = 0.05
_LONGEST = 128


class Backlog:
    """Done in a row, with its code in the processor's cache, it takes a third of the time."""

    def __init__(self) -> None:
        self._chores: deque[tuple[Callable[..., None], tuple[object, ...]]] = deque()
        atexit.register(self.flush)

    def add(self, chore: Callable[[*Arguments], None], *arguments: *Arguments) -> None:
        if not self._chores:
            asyncio.get_running_loop().call_later(_SECONDS, self.flush)
        self._chores.append((chore, arguments))
        if len(self._chores) >= _LONGEST:
            self.flush()

    def flush(self) -> None:
        while self._chores:
            chore, arguments = self._chores.popleft()
            try:
                chore(*arguments)
            except Exception:
                _log.exception("a request could not be logged or counted")
