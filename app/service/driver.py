"""The loop that has items computed, for plain calls, batches and jobs alike.

A plain call is a batch of one item. A job is a batch whose inputs and results are files.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import NamedTuple

from app.calls.items import Items
from app.calls.options import CallOptions
from app.pool.ipc import Compute
from app.pool.placement import TensorHandle, refs_of
from app.tensors import pieces

_FIRST_SIZE, _LARGEST_SIZE = 32, 256
# The event loop describes each tensor of a chunk, so their number is bounded too.
_MOST_TENSORS = 1024


class Chunk(NamedTuple):
    """The items that travel to a worker in one task."""

    items: list[str]
    # The chunks of one lane run one after another.
    lane: int
    work: Compute
    # All that `work` refers to.
    reads: list[TensorHandle]


async def drive(
    options: CallOptions,
    items: Items[TensorHandle],
    pending: Iterable[str],
    devices: Sequence[str],
    compute: Callable[[Chunk], Awaitable[int]],
    go_on: Callable[[], bool] = lambda: True,
) -> None:
    """Runs a lane of chunks on each of `devices`. The first failure stops all, and is raised.

    `compute` gives the number of a chunk's items, from the front, that it has finished. A worker
    does as many as fit in its turn, so the size of the next chunk follows from that number.
    """
    waiting, size = deque(pending), _FIRST_SIZE

    def take(lane: int) -> Chunk:
        count = min(size, pieces(len(waiting), len(devices)))
        taken: list[str] = []
        own, reads = [], [*items.shared.values()]
        while len(taken) < count and len(reads) - len(items.shared) < _MOST_TENSORS:
            taken.append(item := waiting.popleft())
            own.append(refs_of(items.own[item]))
            reads += items.own[item].values()
        work = Compute(options.on(devices[lane]), refs_of(items.shared), own)
        return Chunk(taken, lane, work, reads)

    async def run(lane: int) -> None:
        nonlocal size
        while waiting and go_on():
            done = await compute(chunk := take(lane))
            size = min(2 * size, _LARGEST_SIZE) if done == len(chunk.items) else max(done, 1)
            waiting.extendleft(reversed(chunk.items[done:]))

    if len(devices) == 1:
        return await run(0)
    try:
        async with asyncio.TaskGroup() as group:
            for lane in range(len(devices)):
                group.create_task(run(lane))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
