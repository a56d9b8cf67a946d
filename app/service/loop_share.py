"""Shares the event loop between users.

The loop runs everything that is ready before it looks at its sockets again. So if one user has a
hundred requests that each take 5 ms, another's request waits half a second at each of its steps.
Here a user's steps are timed, and once they have filled a time slice the rest of them wait.
"""

import asyncio
import time
import types
from collections.abc import Coroutine, Generator
from itertools import islice
from typing import Any, ClassVar, TypeVar

Outcome = TypeVar("Outcome")

# While others use the loop too, a user rests for as long as their slice took.
_SLICE_SECONDS = 0.01
# A user who is alone rests only for long enough that a newcomer's request is read.
_SLICE_ALONE_SECONDS, _REST_ALONE_SECONDS = 0.05, 0.001
# Others count as using the loop if one of them did so this shortly before the slice.
_RECENT_SECONDS = 0.02
_WOKEN_AT_ONCE = 64


class LoopShare:
    """One user's."""

    # Whose step was the last, and when that changed.
    _latest: ClassVar["LoopShare | None"] = None
    _switched_at: ClassVar[float] = 0

    def __init__(self) -> None:
        self._used = self._slice_began = self._last_step_ended = 0.0
        self._resting = False
        # By the coroutine, in the order in which they came.
        self._waiting: dict[object, asyncio.Future[None]] = {}

    @types.coroutine
    def run(self, coroutine: Coroutine[Any, Any, Outcome]) -> Generator[Any, None, Outcome]:
        """Awaiting this is like awaiting the coroutine, but each of its steps takes its turn."""
        thrown: BaseException | None = None
        while True:
            # A cancel does not wait.
            if self._resting and (thrown is None or isinstance(thrown, Exception)):
                try:
                    yield from self._wait(coroutine)
                except BaseException as cancel:
                    thrown = cancel
            began = time.perf_counter()
            try:
                awaited = coroutine.send(None) if thrown is None else coroutine.throw(thrown)
            except StopIteration as stop:
                outcome: Outcome = stop.value
                return outcome
            finally:
                thrown = None
                self._count(began, time.perf_counter())
            try:
                yield awaited
            except BaseException as error:
                thrown = error
            # Or a failure's traceback makes a cycle with this frame, which keeps its buffers alive.
            del awaited

    def _wait(self, coroutine: object) -> Generator[Any, None, None]:
        try:
            while self._resting:
                self._waiting[coroutine] = turn = asyncio.get_running_loop().create_future()
                yield from turn
        finally:
            del self._waiting[coroutine]

    def _count(self, began: float, ended: float) -> None:
        if LoopShare._latest is not self:
            LoopShare._latest, LoopShare._switched_at = self, began
        if not self._used or began - self._last_step_ended > self._used:
            # The user has rested unasked.
            self._used, self._slice_began = 0, began
        self._used += ended - began
        self._last_step_ended = ended
        if self._used < _SLICE_SECONDS or self._resting:
            return
        if LoopShare._switched_at > self._slice_began - _RECENT_SECONDS:
            self._rest(self._used)
        elif self._used > _SLICE_ALONE_SECONDS:
            self._rest(_REST_ALONE_SECONDS)

    def _rest(self, seconds: float) -> None:
        self._resting, loop = True, asyncio.get_running_loop()
        # The loop's clock stands still during its callbacks, so the timer is set in its next turn.
        loop.call_soon(loop.call_later, seconds, self._end_the_rest)

    def _end_the_rest(self) -> None:
        self._resting, self._used = False, 0
        self._wake_some()

    def _wake_some(self) -> None:
        """Not all, since most of them may only find that the next slice is over too."""
        if self._resting:
            return
        asleep = (turn for turn in self._waiting.values() if not turn.done())
        if woken := [*islice(asleep, _WOKEN_AT_ONCE)]:
            for turn in woken:
                turn.set_result(None)
            asyncio.get_running_loop().call_soon(self._wake_some)
