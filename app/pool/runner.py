"""One task in a worker: unpack, check, and compute into the reply buffer."""

import time
from collections.abc import Mapping
from typing import cast

import numpy as np

from app.calls.checks import checked_plan, reply_format
from app.calls.items import is_a_batch, joined
from app.calls.options import CallOptions
from app.calls.programs import parse_program
from app.engine import Plan, execute, profiled
from app.errors import Code, Problem
from app.formats import reply as replies
from app.formats import request
from app.formats.common import Piece
from app.formats.inference import reading, writing
from app.formats.inference.header import Envelope
from app.kernels import Backend, Resources, gpu_number, open_backend, rest
from app.kernels.interface import GpuBackend
from app.memory import aligned
from app.pool.ipc import (
    INDEX_KINDS,
    ITEM_SIGNAL,
    Compute,
    Decode,
    Encode,
    Export,
    KeepTarget,
    MakePlan,
    Parse,
    RawBody,
    RawInference,
    Ref,
    Results,
    UnknownProgram,
    Unpacked,
    Work,
)
from app.pool.preemption import Preemption
from app.pool.shared_memory import SharedBuffer
from app.pool.worker_cache import WorkerCache
from app.settings import Limits
from app.tensors import Array, TensorSpec

# Items are computed one after another for this long. Then it may be someone else's turn.
_TURN_SECONDS = 0.02


class Arena:
    """Hands out consecutive parts of a buffer."""

    def __init__(self, buffer: SharedBuffer, start: int = 0) -> None:
        self.buffer = buffer
        self.size = start

    def take(self, nbytes: int) -> tuple[int, memoryview]:
        start = aligned(self.size)
        part = self.buffer.view(start + nbytes)[start:]
        self.size = start + nbytes
        return start, part

    def place(self, spec: TensorSpec) -> tuple[int, Array]:
        start, part = self.take(spec.nbytes)
        return start, np.ndarray(spec.shape, spec.dtype, part)


class TaskRunner:
    def __init__(
        self,
        device: str,
        cache: WorkerCache,
        resources: Resources,
        limits: Limits,
        inputs: Mapping[int, memoryview],
        reply: Arena,
        keeps: Mapping[int, Arena],
        preemption: Preemption | None = None,
    ) -> None:
        """`inputs` and `keeps` are by the number of their lease."""
        self._device, self._cache, self._limits = device, cache, limits
        self._resources, self._memory = resources, resources.memory
        self._inputs, self._reply, self._keeps = inputs, reply, keeps
        self._preemption = preemption
        self._result_bytes = 0
        # Unpacking counts its memory step by step, and so can stop at each.
        self._memory.stop_if_cancelled = resources.stop_if_cancelled

    def run(self, work: Work) -> object:
        if isinstance(work, Compute | MakePlan) and not work.options.is_of_an_op:
            if (options := work.options.completed(self._cache.programs)) is None:
                return UnknownProgram()
            work = work._replace(options=options)
        match work:
            case Compute():
                return self._items(work)
            case Parse(name, lease):
                program = parse_program(name, bytes(self._inputs[lease]))
                self._cache.programs.put(program.digest, program.shed_steps(), len(program.text))
                return program
            case MakePlan(options, specs):
                return checked_plan(options, specs, self._limits, self._resources.give_way).outline
            case Decode(RawInference(lease, length, selection)):
                envelope, tensors = reading.unpack(
                    self._inputs[lease], length, selection, self._limits, self._memory
                )
                return self._copied_out(replies.Format.NPZ, tensors, envelope)
            case Decode(RawBody() as raw):
                return self._copied_out(*self._unpack(raw))
            case Encode(chosen, refs):
                tensors = self._cache.on_host(refs, self._inputs)
                if isinstance(chosen, replies.Format):
                    return self._append(replies.render(chosen, tensors, {}, self._memory)), None
                length, pieces = writing.write(chosen, tensors, self._memory)
                return self._append(*pieces), length
        assert isinstance(work, Export)
        return self._export(work.tensors)

    def _unpack(self, raw: RawBody) -> request.Unpacked:
        body = self._inputs[raw.lease]
        return request.unpack(body, raw.outline, raw.selection, self._limits, self._memory)

    def _copied_out(
        self, found: replies.Format, tensors: Mapping[str, Array], envelope: Envelope | None = None
    ) -> Unpacked:
        """Not counted as a result: the limit on unpacking bounds it."""
        placed = {}
        for name, array in tensors.items():
            offset, copy = self._reply.place(TensorSpec.of(array))
            self._resources.stop_if_cancelled()
            copy[...] = array
            placed[name] = (TensorSpec.of(array), offset)
        return Unpacked(found, placed, envelope)

    def _append(self, *pieces: Piece) -> slice:
        start, part = self._reply.take(sum(map(len, pieces)))
        for piece in pieces:
            part[: len(piece)], part = piece, part[len(piece) :]
        return slice(start, self._reply.size)

    def _export(self, refs: Mapping[str, Ref]) -> dict[str, int]:
        backend, offsets = open_backend(self._device, self._resources), {}
        arrays = self._resolved(refs, backend)
        with backend.session():
            for name, ref in refs.items():
                offsets[name], copy = self._reply.place(ref.spec)
                if gpu_number(self._device) is None:
                    copy[...] = arrays[name]
                else:
                    backend.download(arrays[name], copy)
        return offsets

    def _items(self, work: Compute) -> list[Results | Problem] | Unpacked:
        options = work.options
        body_format, unpacked = work.body_format, dict[str, Array]()
        if work.raw is not None:
            body_format, unpacked = self._unpack(work.raw)
            if is_a_batch(unpacked):
                return self._copied_out(body_format, unpacked)
        outcomes: list[Results | Problem] = []
        end = time.perf_counter() + _TURN_SECONDS
        for place, own in enumerate(work.items):
            self._resources.signals[ITEM_SIGNAL] = place
            refs, sizes = work.shared | own, self._sizes()
            try:
                outcomes.append(self._item(options, refs, unpacked, body_format, work.keep))
            except Problem as problem:
                # A copy, whose traceback holds no tensors.
                outcomes.append(Problem(*problem.args))
                self._rewind(sizes)
            if time.perf_counter() > end:
                break
        return outcomes

    def _sizes(self) -> dict[Arena, int]:
        return {space: space.size for space in (self._reply, *self._keeps.values())}

    @staticmethod
    def _rewind(sizes: Mapping[Arena, int]) -> None:
        for space, size in sizes.items():
            space.size = size

    def _item(
        self,
        options: CallOptions,
        refs: Mapping[str, Ref],
        unpacked: dict[str, Array],
        body_format: replies.Format | None,
        keep: KeepTarget,
    ) -> Results:
        specs = joined(
            {name: TensorSpec.of(array) for name, array in unpacked.items()},
            {name: ref.spec for name, ref in refs.items()},
        )
        plan = checked_plan(options, specs, self._limits, self._resources.give_way)
        chosen = reply_format(options, body_format, plan) if body_format else None
        if options.dry_run:
            return Results(plan.results, {}, plan.shares_rows)
        self._resources.stop_if_cancelled()
        sizes = self._sizes()
        try:
            results, returned = self._compute(options, plan, refs, unpacked, keep)
        except Problem as problem:
            if problem.code is not Code.DEVICE_MEMORY_FULL:
                raise
            results = None
        # Outside the handler, whose traceback holds the first attempt's memory.
        if results is None:
            if self._preemption is not None:
                self._preemption.let_others_finish(self._resources.stop_if_cancelled)
            self._cache.make_room_on_gpu(spared=refs.values())
            rest(self._device)
            self._rewind(sizes)
            results, returned = self._compute(options, plan, refs, unpacked, keep)
        if chosen is None or not replies.is_rendered(chosen):
            return results._replace(format=chosen)
        on_host = {name: ref for name, ref in refs.items() if ref.on_host}
        inputs = unpacked | self._cache.on_host(on_host, self._inputs)
        text = self._append(replies.render(chosen, returned, inputs, self._memory))
        return results._replace(format=chosen, text=text)

    def _compute(
        self,
        options: CallOptions,
        plan: Plan,
        refs: Mapping[str, Ref],
        unpacked: Mapping[str, Array],
        keep: KeepTarget,
    ) -> tuple[Results, dict[str, Array]]:
        """With the results that are returned."""
        # Each item, and each attempt, has the whole limit.
        self._memory.refund(self._result_bytes)
        self._result_bytes = 0
        backend = open_backend(options.device, self._resources)
        tensors = {**unpacked, **self._resolved(refs, backend)}
        offsets: dict[str, int] = {}
        kept: dict[str, int] = {}
        # Equal specs share one object, which is then pickled once.
        specs: dict[TensorSpec, TensorSpec] = {}
        spec_of: dict[str, TensorSpec] = {}

        def place(name: str, spec: TensorSpec) -> Array:
            spec_of[name] = specs.setdefault(spec, spec)
            if name in plan.returned:
                space, places = self._reply, offsets
            elif keep.lease is not None:
                space, places = self._keeps[keep.lease], kept
            else:
                return cast(GpuBackend, backend).lasting(spec.shape, spec.dtype)
            self._result_bytes += self._memory.charge(spec.shape, spec.dtype, name)
            places[name], array = space.place(spec)
            return array

        run = profiled if options.call.debug == "profile" else execute
        results = run(plan, tensors, backend, place)
        if keep.lease is None:
            for name, resident in keep.residents.items():
                self._cache.keep_on_gpu(resident, results[name])
        returned = {name: results[name] for name in plan.returned}
        offsets = {name: offsets[name] for name in returned}
        spec_of = {name: spec_of[name] for name in results}
        return Results(spec_of, offsets, plan.shares_rows, kept=kept), returned

    def _resolved(self, refs: Mapping[str, Ref], backend: Backend) -> dict[str, Array]:
        if gpu_number(self._device) is None:
            arrays = self._cache.on_host(refs, self._inputs)
        else:
            with backend.session():
                arrays = self._cache.for_gpu(refs, self._inputs, backend)
        for name, ref in refs.items():
            if ref.resident is not None and ref.spec.dtype.kind in INDEX_KINDS:
                self._cache.memos.watch(ref.resident, arrays[name])
        return arrays
