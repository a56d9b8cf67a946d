"""Makes the kept tensors durable when the server is told to stop."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator

from app.errors import Code, Problem
from app.service.residents import Entry, Residents
from app.service.tensor_io import TensorIO
from app.store.tensors import Key

# So that small tensors wait for the disk together.
_AT_ONCE = 4

_log = logging.getLogger(__name__)


class ShutdownSaver:
    """`io_for` gives that user's `TensorIO`, for what lies on a GPU or another node."""

    def __init__(
        self,
        residents: Residents,
        io_for: Callable[[str], TensorIO],
        deadline: float,
        hurried: Callable[[], bool],
    ) -> None:
        self._residents, self._io_for = residents, io_for
        self._deadline, self._hurried = deadline, hurried
        self._saved = 0
        self._obstacles: dict[Entry, str] = {}

    def _obstacle(self) -> str | None:
        if self._hurried():
            return "the server was told to stop at once"
        return "--drain-timeout has passed" if time.monotonic() >= self._deadline else None

    def _go_on(self) -> None:
        if obstacle := self._obstacle():
            raise Problem(Code.DRAINING, obstacle)

    async def save_all(self) -> None:
        """The smallest first, so that as many as possible fit the quota and the time."""
        unsaved = iter(sorted(self._residents.unsaved().items(), key=lambda pair: pair[1].nbytes))
        await asyncio.gather(*(self._save_each(unsaved) for _ in range(_AT_ONCE)))

    async def _save_each(self, unsaved: Iterator[tuple[Key, Entry]]) -> None:
        for key, entry in unsaved:
            try:
                self._go_on()
                # A call in flight may have replaced it, and its memory may be gone.
                if self._residents.names(key, entry):
                    await self._save(*key, entry)
                    self._saved += 1
            except (Problem, OSError) as error:
                self._obstacles.setdefault(entry, self._obstacle() or str(error))

    async def _save(self, owner: str, name: str, entry: Entry) -> None:
        io = self._io_for(owner)
        with io.admission as admission:
            tensors = {name: admission.own(self._residents.pin(owner, name))}
            with admission.deadline.within(self._deadline - time.monotonic()):
                await io.bring_to_host(tensors)
            shared = tensors if entry.shared else ()
            await self._residents.persist(owner, tensors, shared, {name: entry}, self._go_on)

    def report(self) -> None:
        if self._saved:
            _log.info("saved %d kept tensors", self._saved)
        for (owner, name), entry in self._residents.unsaved().items():
            path = f"{owner}/{name}" if owner else name
            reason = self._obstacles.get(entry) or self._obstacle()
            _log.warning("the kept tensor %s is lost, as it could not be saved: %s", path, reason)
