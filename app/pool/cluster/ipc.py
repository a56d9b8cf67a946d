"""What the front process, the relay and the actors tell each other, beyond a pool's messages."""

from typing import NamedTuple

from app.pool.ipc import Work

# The relay lists the nodes this often, which also shows that the cluster answers.
HEARTBEAT_SECONDS = 0.5
LONGEST_REQUEST = 1 << 16


class NodeInfo(NamedTuple):
    id: str
    address: str
    cpus: int
    gpus: int


class Open(NamedTuple):
    """Asks for an actor. A worker's three descriptors come with it."""

    node: str
    gpu: bool


class Died(NamedTuple):
    """In place of a report: the actor ended on this task, though its node lives."""

    cause: str


class RemoteTask(NamedTuple):
    """A task as an actor gets it. Where `work` names a lease, it means a piece sent along."""

    number: int
    caller: str
    work: Work
    threads: int
    reply_start: int
    # The pieces that are whole bodies, which a reader may rearrange.
    bodies: list[int]
    # Of the pieces that are residents.
    names: dict[int, str]


class RemoteResult(NamedTuple):
    outcome: object
    # For the server's log.
    faults: list[str]
