"""The workers of one device on a cluster: all its CPUs, or one of its GPUs."""

from collections import Counter

from app.errors import Code, Problem
from app.pool.cluster.worker import ClusterWorker, Node
from app.pool.handle import Home
from app.pool.placement import Resident
from app.pool.pool import Pool
from app.pool.tasks import Task


class ClusterPool(Pool[Node, ClusterWorker]):
    """A node stands in its slots once for each worker."""

    def add(self, node: Node, workers: int) -> None:
        if workers and not self._slots:
            self._refuse(
                Problem(Code.STARTING, f"the cluster's {self.device} workers are starting")
            )
        for _ in range(workers):
            self._slots.append(node)
            self._fill(node)

    def keep_a_spare(self) -> None:
        """One serves the whole cluster."""
        if self._slots and not self._spares:
            self._add_spare(self._slots[0])

    def keep_living_nodes(self, otherwise: str) -> None:
        """With none left, calls are refused for that reason."""
        self._slots = [node for node in self._slots if not node.ended]
        self._spares = [node for node in self._spares if not node.ended]
        self._idle = [worker for worker in self._idle if not worker.node.ended]
        if not self._slots:
            self.broken = True
            self._refuse(Problem(Code.STARTING, otherwise))

    def _new_worker(self, slot: Node) -> ClusterWorker:
        return ClusterWorker(self.device, slot)

    def _place(self, task: Task) -> tuple[ClusterWorker, int]:
        """Tensors computed on a node count most, then its load, then the copies that it has."""
        at_home, copied = Counter[Home | None](), Counter[Home]()
        for resident in {each for each in task.reads if isinstance(each, Resident)}:
            at_home[resident.home] += resident.spec.nbytes + 1
            for home in {worker.home for worker in resident.seen_by}:
                copied[home] += resident.spec.nbytes
        busy = Counter(worker.node for worker in self._running)

        def cost(worker: ClusterWorker) -> tuple[float, ...]:
            load = busy[worker.node] / max(worker.node.info.cpus, 1)
            return -at_home[worker.home], load, -copied[worker.home]

        chosen = min(reversed(self._idle), key=cost)
        neighbours = sum(worker.node is chosen.node for worker in self._idle) - 1
        neighbours = max(neighbours - self._spares.count(chosen.node), 0)
        together = busy[chosen.node] + 1 + min(self.waiting, neighbours)
        return chosen, max(chosen.node.info.cpus // together, 1)
