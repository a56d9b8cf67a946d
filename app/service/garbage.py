"""Keeps the front process's garbage collections short.

A full collection stops every thread while it walks all objects, and large batches bring millions.
So what survives a slow collection is frozen, and later ones pass it over. A frozen object is still
freed with its last reference. Only cycles among them wait, until the server is next idle.
"""

import gc
import time

_SLOW_SECONDS = 0.02
# Frozen objects are looked at again when the server is idle after the first of these, or else
# after the second.
_SOONEST_SECONDS, _LATEST_SECONDS = 10, 3600


class Collections:
    def __init__(self) -> None:
        self._began = 0.0
        self._frozen_at: float | None = None

    def start(self) -> None:
        # The modules and routes that are there by now never become garbage.
        gc.freeze()
        gc.callbacks.append(self._watch)

    def _watch(self, phase: str, info: dict[str, int]) -> None:
        if info["generation"] < 2:
            return
        if phase == "start":
            self._began = time.thread_time()
        elif time.thread_time() - self._began > _SLOW_SECONDS:
            gc.freeze()
            self._frozen_at = self._frozen_at or time.monotonic()

    def catch_up(self, idle: bool) -> None:
        patience = _SOONEST_SECONDS if idle else _LATEST_SECONDS
        if self._frozen_at is not None and time.monotonic() > self._frozen_at + patience:
            gc.unfreeze()
            gc.collect()
            gc.freeze()
            self._frozen_at = None
