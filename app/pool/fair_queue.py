"""A queue that shares compute time evenly between users, and then between a user's streams.

Each flow has a clock: the seconds that its tasks have taken. The waiting flow whose clock is
furthest behind goes next. One that was idle joins at the others' time, so it can save up no credit,
and waits only for what is running.
"""

import time
from collections import deque
from collections.abc import Container, Iterator, Sequence
from itertools import pairwise
from typing import Generic, TypeVar

Task = TypeVar("Task")


class _Flow(Generic[Task]):
    def __init__(self) -> None:
        self.clock = 0.0
        # The clock at which one of `flows` joins.
        self.floor = 0.0
        self.flows: dict[str, _Flow[Task]] = {}
        self.tasks: deque[Task] = deque()
        self.waiting = 0
        self.started: dict[Task, float] = {}

    @property
    def idle(self) -> bool:
        return not self.waiting and not self.started

    def reading(self, now: float) -> float:
        """What runs counts before it ends, or one flow could take every worker."""
        return self.clock + sum(now - start for start in self.started.values())


class FairQueue(Generic[Task]):
    """A task's path is its user and its stream. All paths have one length."""

    def __init__(self) -> None:
        self._root: _Flow[Task] = _Flow()
        self._paths: dict[Task, list[_Flow[Task]]] = {}

    def __len__(self) -> int:
        return self._root.waiting

    def __iter__(self) -> Iterator[Task]:
        return iter([task for task in self._paths if task not in self._root.started])

    def push(self, task: Task, path: Sequence[str]) -> None:
        flows = [self._root]
        for key in path:
            parent = flows[-1]
            flow = parent.flows.get(key) or parent.flows.setdefault(key, _Flow())
            if flow.idle:
                flow.clock = max(flow.clock, parent.floor)
            flows.append(flow)
        for flow in flows:
            flow.waiting += 1
        flows[-1].tasks.append(task)
        self._paths[task] = flows

    @property
    def users(self) -> list[str]:
        """Those who have a task waiting."""
        return [user for user, flow in self._root.flows.items() if flow.waiting]

    def pop(self, users: Container[str] | None = None) -> Task:
        """The next task, of one of `users` if given. It counts as running until `finish`."""
        now, parent = time.perf_counter(), self._root
        while not parent.tasks:
            chosen, *others = [
                flow
                for key, flow in parent.flows.items()
                if flow.waiting and (users is None or parent is not self._root or key in users)
            ]
            if others:
                chosen = min(chosen, *others, key=lambda flow: flow.reading(now))
            parent.floor = max(parent.floor, chosen.clock)
            parent = chosen
        task = parent.tasks.popleft()
        for flow in self._paths[task]:
            flow.waiting -= 1
            flow.started[task] = now
        return task

    def remove(self, task: Task) -> None:
        """One that is waiting."""
        flows = self._paths.pop(task)
        flows[-1].tasks.remove(task)
        for flow in flows:
            flow.waiting -= 1
        self._settle(flows)

    def put_back(self, task: Task, seconds: float) -> None:
        """A task that has run for a while waits again, at the head of its stream."""
        for flow in self._paths[task]:
            del flow.started[task]
            flow.clock += seconds
            flow.waiting += 1
        self._paths[task][-1].tasks.appendleft(task)

    def finish(self, task: Task, seconds: float) -> None:
        flows = self._paths.pop(task)
        for flow in flows:
            del flow.started[task]
            flow.clock += seconds
        self._settle(flows)

    @staticmethod
    def _settle(flows: list[_Flow[Task]]) -> None:
        for parent, flow in pairwise(flows):
            alone = len(parent.flows) == 1
            # Time that nobody else wanted is no debt.
            if alone or all(other is flow or other.idle for other in parent.flows.values()):
                parent.floor = max(parent.floor, flow.clock)
            if not alone:
                flows_left = parent.flows.items()
                parent.flows = {k: f for k, f in flows_left if not f.idle or f.clock > parent.floor}
