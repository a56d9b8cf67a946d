"""What passes between the front process and a worker. Tensors go as references, never as bytes.

Messages are pickled. Only our own two processes hold the sockets, and no request's bytes are ever
unpickled.
"""

import pickle
import struct
from typing import NamedTuple

from app.errors import Problem
from app.formats.reply import Format
from app.formats.request import Outline
from app.schemas.calls import Order
from app.tensors import TensorSpec

LENGTH = struct.Struct("<I")
# A worker sends this when it is ready, and again as it takes up each task.
ACKNOWLEDGED = LENGTH.pack(0)
# A worker's exit status once its GPU's context is spoiled.
DEVICE_LOST = 70


def framed(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(data)) + data


class Caller(NamedTuple):
    owner: str
    request_id: str

    def __str__(self) -> str:
        return f"request {self.request_id}" + (f" of {self.owner}" if self.owner else "")


class Task(NamedTuple):
    caller: Caller
    order: Order
    outline: Outline


class BufferRef(NamedTuple):
    number: int
    size: int
    committed: int


class Assignment(NamedTuple):
    task: Task
    threads: int
    body: BufferRef
    reply: BufferRef
    # The buffers whose descriptors come with this message, and those that no longer exist.
    new_buffers: list[int]
    discarded_buffers: list[int]


class Results(NamedTuple):
    format: Format
    specs: dict[str, TensorSpec]
    # Where each result lies in the reply buffer. Empty after a dry run.
    offsets: dict[str, int]
    # For a format that the worker writes itself: the whole reply.
    text: slice | None = None


class Report(NamedTuple):
    # None if the task was cancelled.
    outcome: Results | Problem | None
    seconds: float
    reply_size: int
    reply_committed: int
