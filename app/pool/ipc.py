"""What passes between the front process and a worker. Tensors go as references, never as bytes.

Messages are pickled. Only our own two processes hold the sockets, and no request's bytes are ever
unpickled.
"""

import pickle
import struct
from collections.abc import Mapping
from itertools import repeat
from typing import Any, NamedTuple

from app.calls.options import CallOptions
from app.errors import Problem
from app.formats.common import Selection
from app.formats.inference.header import Envelope
from app.formats.inference.writing import ReplyHeader
from app.formats.reply import Format
from app.formats.request import Outline
from app.kernels.interface import Signal
from app.tensors import TensorSpec

LENGTH = struct.Struct("<I")
# A worker sends this when it is ready. It may do so as it takes up a task too, in place of setting
# `TAKEN_SIGNAL`, which wakes nobody.
ACKNOWLEDGED = LENGTH.pack(0)
# A worker's exit status once its GPU's context is spoiled.
DEVICE_LOST = 70
# A worker remembers how a resident of these dtypes sorts, so it must be told when one ends.
INDEX_KINDS = "iuSUM"
# Linux passes at most 253 at once.
DESCRIPTORS_AT_ONCE = 250
# After the kernels' signals, a worker's page holds the place of the item that it is computing.
ITEM_SIGNAL = len(Signal)
TAKEN_SIGNAL = ITEM_SIGNAL + 1
SIGNALS = TAKEN_SIGNAL + 1
# A task on a GPU runs for this long before it gives way.
TIME_SLICE_SECONDS = 0.02


def framed(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(data)) + data


class Caller(NamedTuple):
    owner: str
    request_id: str

    def __str__(self) -> str:
        return f"request {self.request_id}" + (f" of {self.owner}" if self.owner else "")


class Ref(NamedTuple):
    """A tensor at an offset in a lease or a file. With neither, it is on the worker's GPU."""

    spec: TensorSpec
    offset: int = 0
    lease: int | None = None
    file: str | None = None
    # A resident's number, under which a worker may cache what it makes of the tensor.
    resident: int | None = None

    @property
    def on_host(self) -> bool:
        return self.lease is not None or self.file is not None


class RawBody(NamedTuple):
    """A body that has to be unpacked."""

    lease: int
    outline: Outline
    selection: Selection


class RawInference(NamedTuple):
    """Such a body in the Open Inference Protocol."""

    lease: int
    header_length: int | None
    selection: Selection


class KeepTarget(NamedTuple):
    """Where a call's kept results go: one after another into a lease, or else onto the GPU."""

    lease: int | None
    # With no lease, the number of each result's resident.
    residents: dict[str, int]


class Decode(NamedTuple):
    """Gives `Unpacked`."""

    raw: RawBody | RawInference


class Compute(NamedTuple):
    """Gives `Results` or a `Problem` for each of the first items: those done in its turn."""

    options: CallOptions
    shared: dict[str, Ref]
    items: list[dict[str, Ref]]
    # The rest is for a plain call, which is also decoded and encoded in this one trip.
    body_format: Format | None = None
    keep: KeepTarget = KeepTarget(None, {})
    # If it turns out to hold a batch, the task only gives `Unpacked`.
    raw: RawBody | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Plain tuples take a fifth of the time that named ones do."""
        refs = [([*each], [*map(tuple, each.values())]) for each in (self.shared, *self.items)]
        body = self.body_format and str(self.body_format)
        return _compute, (self.options, refs, body, tuple(self.keep), self.raw)


def _compute(options: CallOptions, refs: list[Any], body: str, keep: Any, raw: Any) -> Compute:
    shared, *items = [
        dict(zip(names, map(tuple.__new__, repeat(Ref), each), strict=True)) for names, each in refs
    ]
    return Compute(options, shared, items, Format(body) if body else None, KeepTarget(*keep), raw)


class Encode(NamedTuple):
    """Gives the `slice` of the reply that holds the body, and the length of an inference's JSON."""

    format: Format | ReplyHeader
    tensors: dict[str, Ref]


class Export(NamedTuple):
    """Copies tensors from the GPU or from a node into the reply. Gives the offset of each."""

    tensors: dict[str, Ref]


class Parse(NamedTuple):
    """Checks the text of a long program. Gives the `Program`, with only its header."""

    name: str
    lease: int


class MakePlan(NamedTuple):
    """Plans a call of a long program. Gives the plan's `Outline`."""

    options: CallOptions
    specs: Mapping[str, TensorSpec]


Work = Decode | Compute | Encode | Export | Parse | MakePlan


class Unpacked(NamedTuple):
    format: Format
    # Each one's spec and its offset in the reply.
    tensors: dict[str, tuple[TensorSpec, int]]
    envelope: Envelope | None = None


class Results(NamedTuple):
    # Of those returned and those kept.
    specs: dict[str, TensorSpec]
    # Where each that is returned lies in the reply. Empty after a dry run.
    offsets: dict[str, int]
    shares_rows: bool
    format: Format | None = None
    # For a format that the worker writes itself: the whole reply.
    text: slice | None = None
    # Where each that is kept lies in the lease of `KeepTarget`.
    kept: dict[str, int] | None = None


class UnknownProgram(NamedTuple):
    """The outcome if a worker does not have the program that a task names by its digest."""


# A buffer's number, the bytes that are used of it, and those committed.
BufferRef = tuple[int, int, int]


class Assignment(NamedTuple):
    # For the log.
    caller: str
    work: Work
    threads: int
    # By the number of its lease.
    buffers: dict[int, BufferRef]
    reply: int
    # The bytes of the reply that earlier tasks have filled.
    reply_start: int
    # The buffers whose descriptors follow this message, and those to unmap.
    new_buffers: list[int]
    dropped_buffers: list[int]


class Evict(NamedTuple):
    """These residents no longer exist. It has no answer."""

    residents: list[int]


class Paused(NamedTuple):
    """The task has given way, and the worker takes others. Sending this back resumes it."""

    number: int


class Failure(NamedTuple):
    # None if the task was cancelled.
    problem: Problem | None


class Report(NamedTuple):
    outcome: object
    seconds: float
    # For each lease that was written to: the bytes used, and those committed.
    written: dict[int, tuple[int, int]]
    # The part of `seconds` that came before it was last resumed.
    seconds_before_a_pause: float = 0
