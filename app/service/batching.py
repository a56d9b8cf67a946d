"""Cutting the items of a batch or a job into chunks, each of which travels to a worker at once."""

import asyncio
from collections import deque
from collections.abc import Coroutine, Iterable, Sequence
from typing import Any

from app.calls.items import Items
from app.calls.options import CallOptions
from app.pool.ipc import ComputeItems
from app.pool.placement import TensorHandle
from app.tensors import pieces

_FIRST_SIZE, _LARGEST_SIZE = 32, 256
# The event loop describes each tensor of a chunk, so their number is bounded too.
_MOST_TENSORS = 1024


def largest_of(items: Items[TensorHandle]) -> str:
    return max(items.own, key=lambda item: sum(t.spec.nbytes for t in items.own[item].values()))


class Chunks:
    """A worker does as many of a chunk as fit in its turn. The next size follows from that."""

    def __init__(self, items: Items[TensorHandle], pending: Iterable[str], lanes: int) -> None:
        self._items, self._lanes = items, lanes
        self._pending = deque(pending)
        self._size = _FIRST_SIZE

    def take(self) -> list[str]:
        count = min(self._size, pieces(len(self._pending), self._lanes))
        chunk: list[str] = []
        room = _MOST_TENSORS
        while len(chunk) < count and room > 0:
            chunk.append(self._pending.popleft())
            room -= len(self._items.own[chunk[-1]])
        return chunk

    def settle(self, chunk: Sequence[str], done: int) -> None:
        """The first `done` are finished, and the rest wait again."""
        self._size = min(2 * self._size, _LARGEST_SIZE) if done == len(chunk) else max(done, 1)
        self.put_back(chunk[done:])

    def put_back(self, items: Sequence[str]) -> None:
        self._pending.extendleft(reversed(items))

    def work(
        self, options: CallOptions, chunk: Sequence[str]
    ) -> tuple[ComputeItems, list[TensorHandle]]:
        """With all that it refers to."""
        inputs = [self._items.shared, *(self._items.own[item] for item in chunk)]
        shared, *own = ({name: tensor.ref for name, tensor in each.items()} for each in inputs)
        reads = [tensor for each in inputs for tensor in each.values()]
        return ComputeItems(options, shared, own), reads


async def run_concurrently(lanes: Iterable[Coroutine[Any, Any, None]]) -> None:
    """The first failure stops the others, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            for lane in lanes:
                group.create_task(lane)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
