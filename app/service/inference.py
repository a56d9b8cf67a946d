"""A call in the Open Inference Protocol. Only reading its body and writing its reply differ."""

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from app.calls.inference import options_of
from app.calls.options import Callee, selection_of
from app.errors import Code, Problem
from app.formats.common import Piece, item_of, listed
from app.formats.compression import Encoding
from app.formats.inference import reading, writing
from app.formats.inference.header import Envelope
from app.formats.reply import Format
from app.memory import Memory
from app.pool.buffers import Lease
from app.pool.ipc import DecodeInference, EncodeInference, Work
from app.pool.placement import HostTensor, arrays_of
from app.service.calls import CallDriver, specs_of
from app.service.residents import Residents
from app.service.tensor_io import UNKNOWN, Body, Reply, TensorIO, Timing
from app.service.threads import in_thread

# What describing one more output costs, in bytes that take as long to go through.
_BYTES_FOR_AN_OUTPUT = 4096


class Framing(NamedTuple):
    """What the request's address and headers say."""

    model_name: str
    # Of the JSON. None: it is the whole body.
    header_length: int | None
    reply_encoding: Encoding | None


class InferenceCall:
    def __init__(
        self, callee: Callee, framing: Framing, io: TensorIO, residents: Residents
    ) -> None:
        self._callee, self._framing = callee, framing
        self._io, self._residents = io, residents
        self._selection = selection_of(callee)
        self._envelope: Envelope
        self._call: CallDriver
        self._decode = self._encode = self._converting_in_workers = 0.0
        # Of the reply's JSON, if binary tensors follow it.
        self.header_length: int | None = None

    async def answer(self, lease: Lease) -> Reply:
        body = await self._read(lease)
        reply = await self._call.answer_outlined(body)
        # Even where all is kept, the client needs a reply.
        pieces = reply.pieces or await self._framed(Format.JSON, {})
        timing = Timing(
            self._decode + (reply.timing or Timing()).decode,
            self._io.queue_seconds,
            self._io.compute_seconds - self._converting_in_workers,
            self._encode,
        )
        return Reply(Format.JSON, pieces, reply.device, timing)

    async def commit(self) -> None:
        await self._call.commit()

    async def _read(self, lease: Lease) -> Body:
        length, selection = self._framing.header_length, self._selection
        view, started = lease.view(), time.perf_counter()
        envelope, layout = await in_thread(
            lambda: reading.glance(view, length, selection), lease.size
        )
        self._decode = time.perf_counter() - started
        # As early as can be, so that the deadline covers the wait for a worker to unpack.
        if envelope is not None:
            self._begin(envelope)
        if layout is None:
            self._io.devices.pool_of("cpu").check_room(self._io.admission.user.name)
            work, whole = (
                DecodeInference(lease.number, length, selection),
                HostTensor(UNKNOWN, 0, lease),
            )
            lease, (found, unpacked), seconds = await self._in_a_worker(work, [whole])
            self._decode, layout = self._decode + seconds, unpacked.tensors
            if envelope is None:
                self._begin(found)
        return Body(lease, reading.outline_of(layout), selection)

    def _begin(self, envelope: Envelope) -> None:
        options = options_of(self._callee, envelope)
        if options.timeout is not None:
            self._io.admission.deadline.move(options.timeout)
        self._envelope = envelope
        self._call = CallDriver(options, self._io, self._residents, self._framed)

    async def _in_a_worker(self, work: Work, reads: list[HostTensor]) -> tuple[Lease, Any, float]:
        """The buffer that it filled, its outcome, and how long it took."""
        space = self._io.admission.lease(None)
        completed = await self._io.run("cpu", work, space, reads)
        self._converting_in_workers += completed.compute_seconds
        return space, completed.outcome, completed.compute_seconds

    def _requested(self, results: Mapping[str, HostTensor]) -> dict[str, bool]:
        """Whether each is to be binary. In a batch, `out` asks for that of every item."""
        asked = self._envelope.outputs
        if not asked:
            return dict.fromkeys(results, self._envelope.binary_by_default)
        for name in asked:
            if item_of(name)[0] and name not in results:
                detail = f"there is no output {name}; this call gives {listed(results)}"
                raise Problem(Code.UNKNOWN_TENSOR, detail, name)
        of_all_items = {name: asked[own] for name in results if (own := item_of(name)[1]) in asked}
        return of_all_items | {name: binary for name, binary in asked.items() if name in results}

    async def _framed(self, _: Format, results: Mapping[str, HostTensor]) -> list[Piece]:
        requested, started = self._requested(results), time.perf_counter()
        tensors = {name: results[name] for name in requested}
        header = writing.ReplyHeader(
            self._framing.model_name,
            self._envelope.id or self._io.admission.caller.request_id,
            frozenset(name for name, binary in requested.items() if binary),
            self._framing.reply_encoding,
        )
        pieces: list[Piece]
        if header.needs_a_worker(specs_of(tensors)):
            work = EncodeInference(header, {name: part.ref for name, part in tensors.items()})
            space, (length, place), self._encode = await self._in_a_worker(
                work, list(tensors.values())
            )
            pieces = [space.view()[place]]
        else:
            memory = Memory(self._io.limits.max_call_bytes)
            length, pieces = await in_thread(
                lambda: writing.write(header, arrays_of(tensors), memory),
                len(tensors) * _BYTES_FOR_AN_OUTPUT,
            )
            self._encode = time.perf_counter() - started
        self.header_length = length if header.binary else None
        return pieces
