"""Getting tensors out of a body, off a GPU, and into a reply."""

import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from app.errors import Code, Problem
from app.formats import reply as replies
from app.formats import request
from app.formats.common import Layout, Piece, Selection
from app.formats.inference.writing import ReplyHeader
from app.formats.reply import Format
from app.memory import aligned
from app.pool.buffers import Lease
from app.pool.ipc import Decode, Encode, Export, RawBody, RawInference, Unpacked, Work
from app.pool.placement import HostTensor, Resident, TensorHandle, arrays_of, refs_of
from app.pool.tasks import Completed, Task
from app.service.admission import Admission
from app.service.devices import Devices
from app.service.durable import Durable
from app.service.threads import INLINE_BYTES, in_disk_thread, in_thread
from app.settings import Limits
from app.tensors import INT64, TensorSpec

# What framing one more tensor costs, in bytes that take as long.
BYTES_FOR_A_HEADER = 4096
# What one task copies to the host, unless a single tensor is larger.
_EXPORTED_AT_ONCE = 1 << 26
# Stands in for a spec that only a worker will find out.
UNKNOWN = TensorSpec(INT64, (0,), open_axes=(0,))


class Timing(NamedTuple):
    """In seconds."""

    decode: float = 0
    queue: float = 0
    compute: float = 0
    encode: float = 0


class Reply(NamedTuple):
    """Its pieces are views, good until the request ends. With no format there is no body."""

    format: Format | None
    pieces: list[Piece]
    device: str | None = None
    timing: Timing | None = None


class Body(NamedTuple):
    lease: Lease
    outline: request.Outline
    selection: Selection
    # None if a worker has to unpack it.
    parts: dict[str, HostTensor] | None

    @property
    def raw(self) -> RawBody:
        return RawBody(self.lease.number, self.outline, self.selection)


def whole(lease: Lease) -> HostTensor:
    """For a task to hold a body by."""
    return HostTensor(UNKNOWN, 0, lease)


def parts_of(layout: Layout, lease: Lease) -> dict[str, HostTensor]:
    return {name: HostTensor(spec, offset, lease) for name, (spec, offset) in layout.items()}


def _in_portions(tensors: Mapping[str, Resident]) -> Iterator[dict[str, Resident]]:
    portion, size = dict[str, Resident](), 0
    for name, each in tensors.items():
        if portion and size + each.nbytes > _EXPORTED_AT_ONCE:
            yield portion
            portion, size = {}, 0
        portion[name] = each
        size += each.nbytes
    yield portion


class TensorIO:
    """For one request. It adds up the time that its tasks take."""

    def __init__(self, admission: Admission, devices: Devices, limits: Limits) -> None:
        self.admission, self.devices, self.limits = admission, devices, limits
        self.decode_seconds = self.queue_seconds = self.compute_seconds = self.encode_seconds = 0.0

    @property
    def timing(self) -> Timing:
        return Timing(
            self.decode_seconds, self.queue_seconds, self.compute_seconds, self.encode_seconds
        )

    async def run(
        self,
        device: str,
        work: Work,
        reply: Lease,
        reads: Iterable[TensorHandle],
        keeps: Lease | Collection[Resident] = (),
        reply_start: int = 0,
    ) -> Completed:
        task = Task(self.admission.caller, work, reply, list(reads), keeps, reply_start)
        completed = await self.devices.pool_of(device).run(task)
        self.queue_seconds = max(self.queue_seconds, completed.queue_seconds)
        if isinstance(work, Decode):
            self.decode_seconds += completed.compute_seconds
        elif isinstance(work, Encode):
            self.encode_seconds += completed.compute_seconds
        else:
            self.compute_seconds += completed.compute_seconds
        return completed

    async def outlined(self, lease: Lease, selection: Selection) -> Body:
        view, started = lease.view(), time.perf_counter()
        cost = request.outline_cost(view) if lease.size > INLINE_BYTES else 0
        outline = await in_thread(lambda: request.outline(view, selection, self.limits), cost)
        layout = outline.layout
        self.decode_seconds += time.perf_counter() - started
        return Body(lease, outline, selection, None if layout is None else parts_of(layout, lease))

    async def unpacked(self, body: Body) -> tuple[Format, dict[str, HostTensor]]:
        if body.parts is not None:
            return body.outline.format, body.parts
        unpacked, parts = await self.decode(body.raw, body.lease)
        return unpacked.format, parts

    async def decode(
        self, raw: RawBody | RawInference, lease: Lease
    ) -> tuple[Unpacked, dict[str, HostTensor]]:
        space = self.admission.lease(None)
        unpacked = (await self.run("cpu", Decode(raw), space, [whole(lease)])).outcome
        return unpacked, parts_of(unpacked.tensors, space)

    async def encode(
        self, chosen: Format | ReplyHeader, tensors: Mapping[str, TensorHandle]
    ) -> tuple[int | None, list[Piece]]:
        """With the length of an inference's JSON."""
        space, work = self.admission.lease(None), Encode(chosen, refs_of(tensors))
        place, length = (await self.run("cpu", work, space, tensors.values())).outcome
        return length, [space.view()[place]]

    async def bring_to_host(
        self, residents: Mapping[str, Resident], but: str | None = None
    ) -> None:
        """Copies those that are only on a GPU or another node, unless their device is `but`.

        Every use of a resident's elements comes through here, so files are verified here too.
        """
        away: dict[str, dict[str, Resident]] = {}
        for name, resident in residents.items():
            if resident.lease is not None:
                continue
            if isinstance(resident, Durable):
                await resident.verify(name)
            elif (device := resident.device) is None:
                raise Problem(Code.TENSOR_LOST, f"{name} was lost with its worker", name)
            elif device != but:
                away.setdefault(device, {})[name] = resident
        for device, tensors in away.items():
            for some in _in_portions(tensors):
                await self._export(device, some)

    async def _export(self, device: str, tensors: Mapping[str, Resident]) -> None:
        buffers = self.admission.account.kept_buffers
        buffers.merge(self.lease_to_keep)
        buffers.check_room_for_copies()
        space = self.lease_to_keep(sum(aligned(each.nbytes) for each in tensors.values()))
        work = Export(refs_of(tensors))
        offsets = (await self.run(device, work, space, tensors.values())).outcome
        # Another call may have copied some of them meanwhile.
        placed = {each: offsets[name] for name, each in tensors.items() if each.host is None}
        buffers.add(space, placed, with_gaps=len(placed) < len(tensors))

    def lease_to_keep(self, size: int | None) -> Lease:
        return self.admission.lease(size, tight=True)

    async def framed(self, chosen: Format, tensors: Mapping[str, TensorHandle]) -> list[Piece]:
        """For tensors that are on the host."""
        if replies.is_rendered(chosen):
            return (await self.encode(chosen, tensors))[1]

        def write() -> list[Piece]:
            return replies.write(chosen, arrays_of(tensors))

        size = sum([tensor.spec.nbytes + BYTES_FOR_A_HEADER for tensor in tensors.values()])
        in_memory, started = all(each.lease for each in tensors.values()), time.perf_counter()
        pieces = await (in_thread(write, size) if in_memory else in_disk_thread(write))
        self.encode_seconds += time.perf_counter() - started
        return pieces
