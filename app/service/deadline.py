"""Stops a stretch of a request's work when its time is up, or earlier for another reason."""

import asyncio

from app.errors import Code, Problem


class Deadline:
    """Like `asyncio.timeout`, but it raises the reason. One serves each stretch in turn."""

    def __init__(self) -> None:
        self._task: asyncio.Task[object] | None = None
        self._timer: asyncio.Handle | None = None
        self._reason: Exception | None = None
        self._expired = False

    def within(self, seconds: float | None) -> "Deadline":
        self._loop = asyncio.get_running_loop()
        self._task, self._began = asyncio.current_task(self._loop), self._loop.time()
        if seconds is not None:
            self.move(seconds)
        return self

    def move(self, seconds: float) -> None:
        """Counted from the start of the stretch."""
        if self._task is not None and self._reason is None:
            self._stop_timer()
            self._timer = self._loop.call_at(self._began + seconds, self._time_is_up, seconds)

    def interrupt(self, reason: Exception) -> bool:
        """False if no stretch is running, or it is being stopped already."""
        if self._task is None or self._expired:
            return False
        self._stop_timer()
        # Not at once: the task itself may be the caller, and leave the stretch before it waits.
        self._reason, self._timer = reason, self._loop.call_soon(self._expire)
        return True

    def _time_is_up(self, seconds: float) -> None:
        detail = f"the call was not done within its deadline of {seconds:g} s"
        self._reason = Problem(Code.DEADLINE_EXCEEDED, detail, "timeout")
        self._expire()

    def _expire(self) -> None:
        assert self._task is not None
        self._expired = True
        self._task.cancel()

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._stop_timer()
        task, reason, expired = self._task, self._reason, self._expired
        self._task, self._reason, self._expired = None, None, False
        # A cancel from elsewhere has the last word.
        if expired and task and reason and not task.uncancel() and kind is asyncio.CancelledError:
            raise reason from None
