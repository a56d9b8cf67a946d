"""A call in the Open Inference Protocol. Only reading its body and writing its reply differ."""

import time
from collections.abc import Mapping
from typing import NamedTuple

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
from app.pool.ipc import RawInference
from app.pool.placement import HostTensor, arrays_of, specs_of
from app.service.calls import CallRun
from app.service.residents import Residents
from app.service.tensor_io import BYTES_FOR_A_HEADER, Reply, TensorIO, parts_of
from app.service.threads import in_thread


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
        self._envelope: Envelope
        self.call: CallRun
        # Of the reply's JSON, if binary tensors follow it.
        self.header_length: int | None = None

    async def answer(self, lease: Lease) -> Reply:
        parts = await self._read(lease)
        reply = await self.call.answer_with(Format.NPZ, parts)
        # Even where all is kept, the client needs a reply.
        pieces = reply.pieces or await self._framed(Format.JSON, {})
        return Reply(Format.JSON, pieces, reply.device, self._io.timing)

    async def _read(self, lease: Lease) -> dict[str, HostTensor]:
        io, length, selection = self._io, self._framing.header_length, selection_of(self._callee)
        view, started = lease.view(), time.perf_counter()
        envelope, layout = await in_thread(
            lambda: reading.glance(view, length, selection), lease.size
        )
        io.decode_seconds += time.perf_counter() - started
        # As early as can be, so that the deadline covers the wait for a worker to unpack.
        if envelope is not None:
            self._begin(envelope)
        if layout is not None:
            return parts_of(layout, lease)
        io.devices.pool_of("cpu").check_room(io.admission.user.name)
        unpacked, parts = await io.decode(RawInference(lease.number, length, selection), lease)
        if envelope is None and unpacked.envelope is not None:
            self._begin(unpacked.envelope)
        return parts

    def _begin(self, envelope: Envelope) -> None:
        options = options_of(self._callee, envelope)
        if options.timeout is not None:
            self._io.admission.deadline.move(options.timeout)
        self._envelope = envelope
        self.call = CallRun(options, self._io, self._residents, self._framed)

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
        if header.needs_a_worker(specs_of(tensors)):
            length, pieces = await self._io.encode(header, tensors)
        else:
            memory = Memory(self._io.limits.max_call_bytes)
            length, pieces = await in_thread(
                lambda: writing.write(header, arrays_of(tensors), memory),
                len(tensors) * BYTES_FOR_A_HEADER,
            )
            self._io.encode_seconds += time.perf_counter() - started
        self.header_length = length if header.binary else None
        return pieces
