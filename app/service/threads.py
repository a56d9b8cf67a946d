"""Waiting for work that cannot, or must not, be stopped midway."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from app.errors import Shortage, reporting_a_shortage
from app.service.loop_share import LoopShare
from app.store.state import DATABASE_TURN

Outcome = TypeVar("Outcome")

# Work on fewer bytes than this takes less time than handing it to a thread.
INLINE_BYTES = 1 << 16
# What planning a step or placing a tensor costs, in bytes that take as long to go through.
BYTES_FOR_A_STEP = 1024
_THREADS = ThreadPoolExecutor(32, thread_name_prefix="front")
# Apart from those, so that a slow disk holds up no plain call.
DISK_THREADS = ThreadPoolExecutor(32, thread_name_prefix="disk")


@dataclass(frozen=True)
class ThreadShare:
    """The threads that one user may occupy, the event loop's among them."""

    loop: LoopShare = field(default_factory=LoopShare)
    general: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(2))
    disk: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(4))
    database: asyncio.Lock = field(default_factory=asyncio.Lock)


# That of the user whom this task works for.
THREAD_SHARE: ContextVar[ThreadShare | None] = ContextVar("thread_share", default=None)


async def on_behalf_of(share: ThreadShare, work: Callable[[], Any]) -> Any:
    """Awaits `work()` within that user's share of the event loop and of the threads."""
    THREAD_SHARE.set(share)
    DATABASE_TURN.set(share.database)
    return await share.loop.run(work())


async def _in_turns(loop: LoopShare, work: Any) -> Any:
    return await loop.run(work)


async def shielded(work: Awaitable[Outcome]) -> Outcome:
    """A cancel takes effect only once the work has ended, so what it uses is not let go early."""
    share = THREAD_SHARE.get() if isinstance(work, Coroutine) else None
    future = asyncio.ensure_future(_in_turns(share.loop, work) if share else work)
    cancel = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancel = error
    if cancel is not None:
        future.exception()
        raise cancel
    try:
        return future.result()
    finally:
        # Or a failure's traceback makes a cycle with it, which keeps the work's mappings alive.
        del future, work


async def in_thread(work: Callable[[], Outcome], nbytes: int | None = None) -> Outcome:
    if nbytes is not None and nbytes <= INLINE_BYTES:
        return work()
    async with (THREAD_SHARE.get() or ThreadShare()).general:
        return await _on_a_thread(_THREADS, work)


async def in_cancellable_thread(
    work: Callable[[Callable[[], None]], Outcome], nbytes: int
) -> Outcome:
    """`work` gets a function to call now and then, which raises once this task is cancelled."""
    task = asyncio.current_task()
    assert task is not None
    earlier = task.cancelling()

    def stop() -> None:
        if task.cancelling() > earlier:
            # The cancel is raised in its place.
            raise InterruptedError

    return await in_thread(lambda: work(stop), nbytes)


async def in_disk_thread(work: Callable[[], Outcome]) -> Outcome:
    async with (THREAD_SHARE.get() or ThreadShare()).disk:
        return await _on_a_thread(DISK_THREADS, work)


async def _on_a_thread(threads: ThreadPoolExecutor, work: Callable[[], Outcome]) -> Outcome:
    with reporting_a_shortage():
        return await shielded(_submit(threads, work))


def _submit(threads: ThreadPoolExecutor, work: Callable[[], Outcome]) -> Awaitable[Outcome]:
    admitted: Future[None] = Future()

    def run() -> Outcome:
        admitted.result()
        return work()

    try:
        outcome = asyncio.get_running_loop().run_in_executor(threads, run)
        admitted.set_result(None)
    except RuntimeError:
        raise Shortage.of("threads") from None
    finally:
        # Work for which no thread could start stays queued, but must not outlive its buffers.
        admitted.cancel()
    return outcome
